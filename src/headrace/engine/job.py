"""A request on its way through the scheduler."""

from collections.abc import Callable
from dataclasses import dataclass, field

from headrace.engine.output import Writer
from headrace.engine.request import Event, Finished, Reading, Request

Deliver = Callable[[Event | Exception], None]
"""Takes a request's events on the engine's thread, so it must neither block nor raise. The last is
`Finished` or an exception, unless the request is cancelled."""


@dataclass(eq=False)
class Job:
    request: Request
    writer: Writer
    deliver: Deliver
    cancelled: bool = False
    slot: int = 0
    reading: Reading | None = None  # the latest
    snapshots: list[int] = field(default_factory=list)  # to be taken, the most useful first

    def send(self, event: Event | Exception) -> None:
        if not self.cancelled:
            self.deliver(event)


@dataclass
class Totals:
    """Of the requests that have finished."""

    cached: int = 0
    read: int = 0
    written: int = 0
    read_seconds: float = 0.0
    write_seconds: float = 0.0
    drafted: int = 0
    accepted: int = 0
    checks: int = 0

    def add(self, end: Finished) -> None:
        for name, total in list(vars(self).items()):
            setattr(self, name, total + getattr(end, name))
