"""KV entries and recurrent states: their allocation, and their reuse from the GPU, RAM and disk."""
