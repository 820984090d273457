"""The layer walk, and the sessions and requests that drive it."""
