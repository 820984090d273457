"""Runs a model's forward passes on one device."""
