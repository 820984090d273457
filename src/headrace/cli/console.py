"""Progress, logs and messages on standard error. Text is printed as it is, never as Rich markup."""

import logging
import sys
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, ClassVar, Self

from typer import Option

from headrace.errors import HeadraceError

SECONDS_BETWEEN_FRAMES = 0.1
SECONDS_BETWEEN_LINES = 10.0


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


class LogHandler(logging.Handler):
    """Looks up `sys.stderr` for each record, since Rich redirects it while a progress bar is drawn."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = f"{record.levelname.capitalize()}: " if record.levelno >= logging.WARNING else ""
        with suppress(OSError):  # the terminal has closed, and the server still has its cache to save
            say(prefix + self.format(record))


@dataclass(frozen=True)
class LogOptions:
    heading: ClassVar = "Log"

    log_file: Annotated[Path | None, Option(metavar="FILE", help="Add the log to this file too.")] = None
    log_disable: Annotated[bool, Option("--log-disable", help="Log only errors.")] = False

    def start(self) -> None:
        logger = logging.getLogger("headrace")
        if self.log_disable:
            logger.setLevel(logging.ERROR)
        if self.log_file:
            try:
                handler = logging.FileHandler(self.log_file, encoding="utf-8")
            except OSError as error:
                raise HeadraceError(f"--log-file: cannot write {self.log_file}: {error.strerror}") from error
            handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
            logger.addHandler(handler)


class Display:
    """A `Progress` that shows the current stage: as a bar on a terminal, otherwise as a few plain lines.

    It draws only when called. A thread that animated it would take time from whatever is being timed.
    """

    def __init__(self) -> None:
        import rich.progress
        from rich.console import Console

        self._bar = rich.progress.Progress(
            rich.progress.TextColumn("{task.description}", markup=False),
            rich.progress.BarColumn(),
            rich.progress.TaskProgressColumn(),
            rich.progress.TimeRemainingColumn(),
            console=Console(stderr=True),
            auto_refresh=False,
            transient=True,
            redirect_stdout=False,
        )
        self._task = self._bar.add_task("")
        self._stage: str | None = None
        self._shown_at = 0.0

    def __call__(self, stage: str, done: int, total: int) -> None:
        begins, self._stage = stage != self._stage, stage
        if self._bar.console.is_interactive:
            if begins:
                self._bar.reset(self._task, description=stage)
            self._bar.update(self._task, completed=done, total=max(total, 1))
            self._bar.start()
            if self._is_due(0 if begins else SECONDS_BETWEEN_FRAMES):
                self._bar.refresh()
        elif self._is_due(0 if begins else SECONDS_BETWEEN_LINES):
            say(f"{stage}: {done / total:.0%}" if total and not begins else f"{stage}...")

    def clear(self) -> None:
        """Hides the bar until the next call, so that results can share its terminal."""
        if self._bar.live.is_started:
            self._bar.stop()

    def print_results(self, lines: Iterable[str]) -> None:
        """Prints each line on standard output as it comes."""
        for line in lines:
            self.clear()
            print(line, flush=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.clear()

    def _is_due(self, seconds: float) -> bool:
        now = time.monotonic()
        if now - self._shown_at < seconds:
            return False
        self._shown_at = now
        return True
