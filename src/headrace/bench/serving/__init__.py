"""Benchmarks of any server over HTTP: A/B comparisons and soak tests."""
