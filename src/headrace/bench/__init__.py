"""Benchmarks, perplexity, plan reports, kernel checks and synthetic models."""
