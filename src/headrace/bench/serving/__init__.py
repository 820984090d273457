"""Measuring any server over HTTP: A/B comparisons and soaks."""
