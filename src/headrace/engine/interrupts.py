"""Delays Ctrl-C to where a session's state is consistent."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def deferred_interrupt() -> Iterator[Callable[[], None]]:
    """Holds SIGINT until the block ends or calls the function that is yielded. A second one is not held.

    A KeyboardInterrupt between a forward pass and its bookkeeping would repeat a token or leak a buffer.
    """
    handler = signal.getsignal(signal.SIGINT)
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield lambda: None
        return
    pending = False

    def deliver() -> None:
        nonlocal pending
        if pending:
            pending = False
            handler(signal.SIGINT, None)

    def hold(*_: object) -> None:
        nonlocal pending
        if pending:
            deliver()
            signal.raise_signal(signal.SIGINT)
        else:
            pending = True

    signal.signal(signal.SIGINT, hold)
    try:
        yield deliver
    finally:
        if signal.getsignal(signal.SIGINT) is hold:  # else the handler has put another in its place
            signal.signal(signal.SIGINT, handler)
        deliver()
