"""What the chat APIs share: one conversation type, its prompt, and the base of their responses."""
