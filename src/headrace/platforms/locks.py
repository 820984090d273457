"""File locks between processes."""

from contextlib import AbstractContextManager
from pathlib import Path

from filelock import FileLock, Timeout

from headrace.progress import Progress

LOCK_POLL_SECONDS = 0.2


def wait_for_lock(path: Path, progress: Progress, stage: str) -> AbstractContextManager[object]:
    """Reports `stage` for as long as another process holds the lock, so that the wait can be cancelled."""
    while True:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            return FileLock(path).acquire(LOCK_POLL_SECONDS)
        except Timeout:
            progress(stage, 0, 1)
