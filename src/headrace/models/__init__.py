"""One file per model family, and the code that finds, converts and builds a model."""
