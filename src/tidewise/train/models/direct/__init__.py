"""`fm`, `deepfm` and `dssm` with their gradients written out, on NumPy's BLAS and a few kernels.

On a CPU that is faster than PyTorch, and starts seconds sooner. Each has a twin in PyTorch, for hardware that only
PyTorch can use. Twins have the same state, so either goes on from the other's checkpoint.
"""
