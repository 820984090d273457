"""Kernels with recurrent state: causal convolution, delta rules and Mamba-2."""
