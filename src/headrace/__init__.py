"""Headrace runs GGUF mixture-of-experts models that do not fit on the card."""
