"""The arithmetic: Triton kernels, and plain PyTorch references with the same signatures."""
