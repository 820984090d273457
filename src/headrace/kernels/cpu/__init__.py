"""Native CPU kernels, compiled by LLVM at first use. They share their dequantizers with the GPU."""
