"""Prefill measurements, one JSON line for each run and prompt length."""
