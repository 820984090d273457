"""Attention layers and their KV caches."""
