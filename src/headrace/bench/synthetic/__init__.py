"""Synthetic models: GGUF files with a real model's shapes and quant types, and seeded random weights.

Speed depends on shapes, types and routing, not on what the weights mean, so a synthetic model is as fast as
the real one, here and in llama.cpp. Its text is noise and its vocabulary is filler.
"""
