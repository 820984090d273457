"""Conversations on disk. Each is a NumPy archive, a zip file whose members carry checksums."""

import hashlib
import logging
import os
import secrets
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from headrace.formats.atomic import FileKind, atomic_file, remove_abandoned, starts_with
from headrace.formats.gguf import GgufFile
from headrace.kv_cache.entry import CacheEntry, common_prefix_length
from headrace.kv_cache.host_state import HostState
from headrace.kv_cache.recurrent_state import RecurrentState
from headrace.layers.weights import State

_log = logging.getLogger(__name__)

FORMAT = 1
SUFFIX = ".conversation"
CONVERSATION = FileKind("a conversation file", starts_with(b"PK"), private=True)
SALT = "0.1.0"  # of format 1's names, in every release: another would orphan the files that users have
SAMPLE_BYTES = 4096
MEMBER_BYTES = 512  # a generous bound on what the archive adds to an array

Members = Mapping[str, np.ndarray]
_NAMES = f"{'[0-9a-f]' * 16}-*{SUFFIX}"
_Parsed = TypeVar("_Parsed")


def model_fingerprint(file: GgufFile, states: Sequence[State], experts_used: int | None) -> str:
    """Hashing all the weights would take minutes, so a file's size and time vouch for most of them."""
    layout = [(state.per, state.shape, state.dtype) for state in states]
    digest = hashlib.sha256(repr((SALT, layout, experts_used)).encode())
    for key in file.metadata:
        value = file.metadata.raw(key)
        digest.update(repr((key, value.tobytes() if isinstance(value, np.ndarray) else value)).encode())
    for tensor in file.tensors.values():
        status = os.fstat(tensor.shard.descriptor)
        digest.update(repr((tensor.name, status.st_size, status.st_mtime_ns)).encode())
        digest.update(os.pread(tensor.shard.descriptor, min(SAMPLE_BYTES, tensor.nbytes), tensor.offset))
    return digest.hexdigest()[:16]


class DiskCache:
    """Several models may share the folder, and its `limit`. A file's time is that of its last use.

    A file is deleted only to keep the limit or for a later turn's, never because it could not be read.
    """

    def __init__(self, folder: Path, limit: float, identity: str, states: Sequence[State]) -> None:
        self._folder, self._limit, self._identity, self._states = folder, limit, identity, states
        self._stamp = f"{FORMAT} {identity}"
        self._writer = ThreadPoolExecutor(1, "archive")
        self._writing: Future[None] | None = None
        self.files: dict[CacheEntry, Path] = {}
        self._make_room(0, float("inf"))
        self._unindexed = list(folder.glob(f"{identity}-*{SUFFIX}"))
        self._unreadable: set[Path] = set()  # for a reason that may pass, such as too many open files
        self.index()

    def index(self) -> None:
        """Adds the files found at the start to `files`. One that cannot be read waits for the next call."""
        for path in self._unindexed:
            if outline := self._parsed(path, partial(_outline, path)):
                self.files[outline] = path
        self._unindexed = [path for path in self._unindexed if path in self._unreadable]

    def read(self, outline: CacheEntry) -> HostState | None:
        """None if the file is bad, or cannot be read now."""
        self.wait()
        if not (path := self.files.get(outline)):
            return None
        if frozen := self._parsed(path, partial(self._frozen, outline)):
            with suppress(OSError):
                os.utime(path)
        elif path not in self._unreadable:
            del self.files[outline]
        return frozen

    def write(self, outline: CacheEntry, frozen: HostState) -> None:
        """In the background, once the one before has been written."""
        self.wait()
        self.files[outline] = self._folder / f"{self._identity}-{secrets.token_hex(8)}{SUFFIX}"
        self._writing = self._writer.submit(self._write, outline, frozen)

    def wait(self) -> None:
        if self._writing:
            self._writing.result()

    def _write(self, outline: CacheEntry, frozen: HostState) -> None:
        try:
            members, path = self._members(outline, frozen), self.files[outline]
            size = sum(array.nbytes + MEMBER_BYTES for array in members.values())
            self._folder.mkdir(0o700, parents=True, exist_ok=True)  # it may have been cleared away
            if self._make_room(size, outline.used):
                with atomic_file(path, size, kind=CONVERSATION) as temporary, temporary.open("wb") as file:
                    np.savez(file, **members)
                os.utime(path, (outline.used, outline.used))
                for old, its_path in list(self.files.items()):
                    if (
                        old.used < outline.used
                        and common_prefix_length(old.tokens, outline.tokens) >= old.settled
                    ):
                        its_path.unlink(missing_ok=True)  # an earlier turn of the same conversation
        except Exception as error:  # it costs a later turn some reading, and must cost no more
            _log.warning("A conversation was not saved: %s", error)
        for known, its_path in list(self.files.items()):
            if not os.access(its_path, os.F_OK):
                del self.files[known]

    def _members(self, outline: CacheEntry, frozen: HostState) -> dict[str, Any]:
        members = {
            "stamp": np.array(self._stamp),
            "tokens": outline.tokens,
            "reaches": np.array(list(outline.reaches.items())),
            "settled": np.array(outline.settled),
        }
        groups = {
            f"carry{position}": carry.host_arrays for position, carry in frozen.recurrent_states.items()
        }
        for name, arrays in (groups | {"cells": frozen.kv}).items():
            for state, array in arrays.items():
                members[f"{name}.{self._states.index(state)}"] = array.view(torch.uint8).numpy()
        return members

    def _make_room(self, size: int, used: float) -> bool:
        """By deleting older files, and the temporary files of killed servers."""
        remove_abandoned(self._folder, _NAMES)
        files = []
        for path in self._folder.glob(_NAMES):
            with suppress(OSError):  # another server may have deleted it
                files.append((path.stat().st_mtime, path.stat().st_size, path))
        room = self._limit - size - sum(nbytes for time, nbytes, _ in files if time > used)
        if room < 0:
            return False
        for _, nbytes, path in sorted((file for file in files if file[0] <= used), reverse=True):
            if (room := room - nbytes) < 0:
                path.unlink(missing_ok=True)
        return True

    def _parsed(self, path: Path, parse: Callable[[Members], _Parsed]) -> _Parsed | None:
        known = path in self._unreadable
        self._unreadable.discard(path)
        try:
            with path.open("rb") as file, np.load(file) as members:
                if members["stamp"] != self._stamp:
                    raise ValueError("it is of another format or model")
                return parse(members)
        except FileNotFoundError:
            pass
        except (OSError, MemoryError) as error:
            self._unreadable.add(path)
            if not known:
                _log.warning("Cannot read %s now, and will try again: %s", path, error)
        except Exception as error:  # damage can surface anywhere in the zip and array readers
            _log.warning("Ignoring %s: %s", path, error)
        return None

    def _frozen(self, outline: CacheEntry, members: Members) -> HostState:
        def arrays(name: str, per: str, *count: int) -> dict[State, Tensor]:
            own = {state: f"{name}.{number}" for number, state in enumerate(self._states) if state.per == per}
            return {
                state: torch.from_numpy(members[member]).view(state.dtype).view(*count, *state.shape)
                for state, member in own.items()
            }

        if not np.array_equal(members["tokens"], outline.tokens):
            raise ValueError("it was replaced by another conversation's")
        recurrent_states = {
            position: RecurrentState(min_length, host_arrays=arrays(f"carry{position}", "sequence"))
            for position, min_length in outline.reaches.items()
        }
        return HostState(
            outline.tokens.tolist(), arrays("cells", "token", len(outline.tokens)), recurrent_states
        )


def _outline(path: Path, members: Members) -> CacheEntry:
    reaches = dict(members["reaches"].tolist())
    return CacheEntry(members["tokens"], reaches, int(members["settled"]), path.stat().st_mtime)
