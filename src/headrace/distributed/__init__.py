"""Runs a model on several devices: this machine's, and those of workers on other machines."""
