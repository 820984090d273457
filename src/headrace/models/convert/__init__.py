"""Converts Hugging Face checkpoints to GGUF files, which llama.cpp can read too."""
