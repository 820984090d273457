"""One file per family: which blocks, which tensors, and their names in a checkpoint."""
