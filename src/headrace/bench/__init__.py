"""Benchmarks, perplexity, kernel checks and stand-in models."""
