"""Failures that a user can mend. Each message stands alone: the CLI prints it and nothing else."""


class HeadraceError(Exception):
    """Bad input or an unsuitable machine, as opposed to a bug."""


class ModelError(HeadraceError):
    """A model that is missing, damaged, or needs something not implemented."""


class BudgetError(HeadraceError):
    """A memory budget too small for the model and context."""


class WorkerError(HeadraceError):
    """A worker cannot be reached, or cannot do what it was asked."""


class ContextError(HeadraceError):
    """More tokens than the context holds."""

    def __init__(self, tokens: int, context: int) -> None:
        super().__init__(
            f"the request ({tokens} tokens) exceeds the available context size "
            f"({context} tokens); shorten it or raise the context (-c)"
        )
        self.tokens = tokens
        self.context = context
