"""The decoder's row loop, which Numba compiles. Only `layout` can be imported without Numba.

Nothing here allocates or checks an index. `decoder.tables` builds every table that the loops read, and
`decoder.compiled` every other array. An index that is computed from a value is clipped with `clip_index`.
"""
