"""The drawing kit: colours, sizes and a user's choices (`look`), grids of `panels`, and HTML `pages`.

It draws arrays and tables, and knows nothing of models or runs, so each result's figure can lie beside that result.
"""
