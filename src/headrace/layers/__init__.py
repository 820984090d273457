"""The layers that models are built from. Each declares its own weights and state."""
