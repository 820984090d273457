"""Disaggregated prefill: moves a sequence's state to and from a llama-server, in its slot files."""
