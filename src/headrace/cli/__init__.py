"""The `headrace` command: flags and printing."""
