"""Speculative decoding: drafts the next tokens, so that one decode step can verify several."""
