"""Attention kernels, and those that write the KV cache."""
