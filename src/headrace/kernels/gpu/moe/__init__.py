"""Mixture-of-experts kernels: routing, grouped GEMM, the expert cache and CPU experts."""
