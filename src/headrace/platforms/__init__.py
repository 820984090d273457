"""The operating system, the CPU and the CUDA driver."""
