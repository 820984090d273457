"""How slow work reports on itself."""

from collections.abc import Callable

Progress = Callable[[str, int, int], None]
"""Called with a stage's name, the work done and the work in all. Raising from it cancels the work."""


def silent(stage: str, done: int, total: int) -> None:
    """The `Progress` of a caller who does not watch."""
