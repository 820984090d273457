"""Compute kernels: the `Kernels` interface, its operands, and its PyTorch, Triton and CPU implementations."""
