"""Dumps: the report and the inputs of a failing call, in a folder that another process can open.

Take a failure of `step({"w": w}, 0.5)`. `tree_json.py` describes the arguments as JSON: a tuple that holds a
dictionary and a float. The array `w` becomes the entry `{"kind": "array", "dtype": "float32", "shape": [2],
"key": "a0"}` (`arrays.py`), and its values go into `arrays/` under that key (`storage.py`). `write.py` adds
`manifest.json` last, with that description and a checksum of each file. When the search for the origin ends,
it adds `report.json` and replaces the manifest.

`load_dump` goes the other way, and treats the folder as data from outside. A checksum only shows that a copy
is whole, since anyone can compute it. So `schema.py` gives the type of each field, `storage.py` compares the
sizes of the arrays with those of the files before it reads them, and `tree_json.py` imports nothing and
builds only pytrees that JAX already knows.
"""
