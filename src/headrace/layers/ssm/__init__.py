"""State-space and linear-attention layers, which keep a recurrent state of fixed size."""
