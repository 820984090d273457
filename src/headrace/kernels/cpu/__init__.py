"""Quantised products on a CPU, compiled at first use by LLVM from the same decoders as the GPU's."""
