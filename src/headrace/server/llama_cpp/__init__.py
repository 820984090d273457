"""llama-server's native routes."""
