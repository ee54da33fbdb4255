"""From files to passages.

`finding` lists the files, `readers` turn each into blocks, `splitting` cuts those into parts,
`documents` makes passages of them, and `sync` writes the ones that have changed.
"""
