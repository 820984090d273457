"""The Triton kernels and their launchers. Only `tiles` and `attention.prefix` can be imported without Triton.

A kernel's docstring gives its launch grid. Triton's ranges are powers of two, so a size is often padded:
`LANES` is the padded length of a range, and a `lane` an index into it.
"""
