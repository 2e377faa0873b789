"""The replay that Python drives, with one small executable for each kind of operation.

A step with 24 equal layers compiles the operations of one layer, and the replay holds only the arrays that
are still needed. A loop of a million iterations runs compiled up to the first bad one (`skipping.py`).
"""
