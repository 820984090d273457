"""The HTTP server. Every API turns its request body into the engine's one `Request`."""
