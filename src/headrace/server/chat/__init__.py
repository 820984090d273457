"""What the dialects share: one chat request, its prompt, and one stream of parts."""
