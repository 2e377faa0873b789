"""`stablenum check`: the library's promises, tried on the present backend against known values."""
