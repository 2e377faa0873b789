"""`stablenum check`, which tries the library's promises on the user's own devices, against known values.

Our tests run on CPUs, and another backend may round, fuse or flush differently. For example,
`checker.overflows` casts a large number to float16 and back, a pair of casts that a GPU's compiler may drop.
Its row passes only if `guard` agrees with what the device really computed. `table.py` lists the checks.
"""
