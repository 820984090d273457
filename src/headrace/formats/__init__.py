"""Bytes to values and back: GGUF, Hugging Face checkpoints, KL base files."""
