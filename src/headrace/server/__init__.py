"""HTTP routes over the engine's one request type."""
