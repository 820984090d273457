"""File formats: GGUF, Hugging Face checkpoints and repositories, and llama.cpp's slot and KL files."""
