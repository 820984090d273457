"""Image input: from a file to the embeddings that take the place of tokens' in a prompt."""
