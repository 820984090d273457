"""`serve --decode-on`: prefills here, and forwards each request to a llama-server that decodes."""
