"""Whether the engine can still serve, for `/health`."""

import logging

import torch

from headrace.errors import HeadraceError, ModelError
from headrace.kv_cache.store import StateStore
from headrace.runner.model_runner import ModelRunner

_log = logging.getLogger(__name__)

# These name no path, because `/health` asks for no key. The log has the details.
FILE_CHANGED = "the model's file was changed while in use; restart the server"
FILE_UNREADABLE = "the model's file cannot be read"
GPU_FAILED = "the GPU has failed; restart the server"
WORKER_LOST = "a worker that computes some layers is not connected"


class Health:
    """The engine's thread updates it. Any thread may read `fault`."""

    def __init__(self, runner: ModelRunner, store: StateStore) -> None:
        self._runner, self._store = runner, store
        self._faults: set[str] = set()

    @property
    def fault(self) -> str | None:
        """Why every request would fail."""
        if not self._store.reachable:
            return WORKER_LOST
        return next(
            (each for each in (GPU_FAILED, FILE_CHANGED, FILE_UNREADABLE) if each in self._faults), None
        )

    def check_files(self) -> bool:
        """Whether the model's files are as they were loaded."""
        try:
            self._runner.streamer.check_files(idle=False)
        except HeadraceError as error:
            self._note(FILE_CHANGED, error)
            return False
        self._faults.discard(FILE_CHANGED)
        return True

    def failed(self, error: Exception) -> None:
        """Finds out whether a request's failure will be every request's."""
        if self.check_files() and isinstance(error, ModelError):
            self._note(FILE_UNREADABLE, error)
        try:
            if torch.cuda.is_initialized():
                for device in (own.backend.device for own in self._runner.local_runners):
                    if device.type == "cuda":
                        torch.cuda.synchronize(device)  # after a sticky error, every call on that GPU fails
        except RuntimeError as sticky:
            self._note(GPU_FAILED, sticky)

    def succeeded(self) -> None:
        """After a whole pass."""
        self._faults.clear()

    def _note(self, fault: str, error: Exception) -> None:
        if fault not in self._faults:
            _log.error("The engine cannot serve: %s", error)
            self._faults.add(fault)
