"""Standard error, where progress, logs and messages go. Text is printed as it is, never as markup."""

import logging
import sys
import time
from typing import Self

import rich.progress
from rich.console import Console

SECONDS_BETWEEN_LINES = 10.0


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


class LogHandler(logging.Handler):
    """Looks up standard error for each record: while a bar is drawn, Rich redirects it above the bar."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
        say(prefix + self.format(record))


class Display:
    """A `Progress` that shows the current stage: as a bar on a terminal, otherwise as a few plain lines."""

    def __init__(self) -> None:
        self._console = Console(stderr=True)
        self._bar: rich.progress.Progress | None = None
        self._stage: str | None = None
        self._last_line = 0.0

    def __call__(self, stage: str, done: int, total: int) -> None:
        if stage != self._stage:
            self.clear()
            self._begin(stage)
        if self._bar:
            self._bar.update(self._bar.task_ids[0], completed=done, total=total or None)
        elif total and time.monotonic() - self._last_line >= SECONDS_BETWEEN_LINES:
            self._line(f"{stage}: {done / total:.0%}")

    def clear(self) -> None:
        """Take the bar away. Call this before printing results, which may share its terminal."""
        if self._bar:
            self._bar.stop()
        self._bar = self._stage = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.clear()

    def _begin(self, stage: str) -> None:
        self._stage = stage
        if not self._console.is_interactive:
            self._line(f"{stage}...")
            return
        self._bar = rich.progress.Progress(
            rich.progress.TextColumn("{task.description}", markup=False),
            rich.progress.BarColumn(),
            rich.progress.TaskProgressColumn(),
            rich.progress.TimeRemainingColumn(),
            console=self._console,
            transient=True,
            redirect_stdout=False,
        )
        self._bar.add_task(stage, total=None)
        self._bar.start()

    def _line(self, text: str) -> None:
        say(text)
        self._last_line = time.monotonic()
