"""The prefix cache's disk tier. Each conversation is a NumPy archive: a zip file with checksums.

Its members, whose names are part of the format, are `stamp`, `tokens`, `reaches` (an entry's `min_lengths`),
`settled` (its `stable_length`), `cells.N` (the KV entries of the model's state N) and `carryP.N` (recurrent
state N at sequence length P).
"""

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
SALT = "0.1.0"  # of format 1's file names, in every release: changing it would orphan users' files
SAMPLE_BYTES = 4096  # of each tensor, that are hashed
MEMBER_OVERHEAD = 512  # bytes; a generous bound on what the archive adds to an array

_FILE_PATTERN = f"{'[0-9a-f]' * 16}-*{SUFFIX}"
_Fingerprint = Callable[[Sequence[State]], str]
_Members = Mapping[str, np.ndarray]
_Parsed = TypeVar("_Parsed")


def model_fingerprint(file: GgufFile, states: Sequence[State], experts_used: int | None) -> str:
    """Hashes the metadata, the files' sizes and times, and samples of the weights: all would take minutes."""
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
    """A folder of conversations, in LRU order by mtime. Several models may share it and its byte `limit`.

    A file written without an MTP head can be read with one.
    A file is deleted only to keep the limit or when a later turn replaces it, never for being unreadable.
    """

    def __init__(
        self, folder: Path, limit: float, fingerprint: _Fingerprint, states: Sequence[State]
    ) -> None:
        self._folder, self._limit, self._states = folder, limit, states
        self._fingerprint = fingerprint(states)
        self._layouts = {self._fingerprint: states}  # of the files that can be read, by their fingerprint
        if (own := [state for state in states if not state.of_mtp_head]) != states:
            self._layouts[fingerprint(own)] = own
        self._writer = ThreadPoolExecutor(1, "disk-cache")
        self._writing: Future[None] | None = None
        self.files: dict[CacheEntry, Path] = {}
        self._make_room(0, float("inf"))
        self._unindexed = [path for name in self._layouts for path in folder.glob(f"{name}-*{SUFFIX}")]
        self._unreadable: set[Path] = set()  # for a reason that may pass, such as too many open files
        self.index()

    def index(self) -> None:
        """Adds the files found at startup to `files`. One that is unreadable is retried on the next call."""
        for path in self._unindexed:
            if entry := self._load(path, partial(_parse_entry, path)):
                self.files[entry] = path
        self._unindexed = [path for path in self._unindexed if path in self._unreadable]

    def read(self, entry: CacheEntry) -> HostState | None:
        """The entry's state, or None if its file is damaged or cannot be read now."""
        self.wait()
        if not (path := self.files.get(entry)):
            return None
        if state := self._load(path, partial(_parse_state, entry, self._layouts[_fingerprint_of(path)])):
            with suppress(OSError):
                os.utime(path)
        elif path not in self._unreadable:
            del self.files[entry]
        return state

    def write(self, entry: CacheEntry, state: HostState) -> None:
        """Waits for the previous write, and starts this one in the background."""
        self.wait()
        self.files[entry] = self._folder / f"{self._fingerprint}-{secrets.token_hex(8)}{SUFFIX}"
        self._writing = self._writer.submit(self._write, entry, state)

    def wait(self) -> None:
        if self._writing:
            self._writing.result()

    def _write(self, entry: CacheEntry, state: HostState) -> None:
        try:
            members, path = self._members(entry, state), self.files[entry]
            size = sum(array.nbytes + MEMBER_OVERHEAD for array in members.values())
            self._folder.mkdir(0o700, parents=True, exist_ok=True)  # it may have been deleted
            if self._make_room(size, entry.last_used):
                with atomic_file(path, size, kind=CONVERSATION) as temporary, temporary.open("wb") as file:
                    np.savez(file, **members)
                os.utime(path, (entry.last_used, entry.last_used))
                for old, old_path in list(self.files.items()):
                    earlier = old.last_used < entry.last_used
                    if earlier and common_prefix_length(old.tokens, entry.tokens) >= old.stable_length:
                        old_path.unlink(missing_ok=True)  # a previous turn of the same conversation
        except Exception as error:  # it costs a later turn some prefill, and must not fail a request
            _log.warning("A conversation was not saved: %s", error)
        for known, known_path in list(self.files.items()):
            if not os.access(known_path, os.F_OK):
                del self.files[known]

    def _members(self, entry: CacheEntry, state: HostState) -> dict[str, Any]:
        members = {
            "stamp": np.array(f"{FORMAT} {self._fingerprint}"),
            "tokens": entry.tokens,
            "reaches": np.array(list(entry.min_lengths.items())),
            "settled": np.array(entry.stable_length),
        }
        groups = {f"carry{at}": recurrent.host_arrays for at, recurrent in state.recurrent_states.items()}
        for name, arrays in (groups | {"cells": state.kv}).items():
            for spec, array in arrays.items():
                members[f"{name}.{self._states.index(spec)}"] = array.view(torch.uint8).numpy()
        return members

    def _make_room(self, size: int, last_used: float) -> bool:
        """Frees `size` bytes by deleting files older than `last_used`, and killed servers' temporaries."""
        remove_abandoned(self._folder, _FILE_PATTERN)
        files = []
        for path in self._folder.glob(_FILE_PATTERN):
            with suppress(OSError):  # another server may have deleted it
                files.append((path.stat().st_mtime, path.stat().st_size, path))
        room = self._limit - size - sum(nbytes for time, nbytes, _ in files if time > last_used)
        if room < 0:
            return False
        for _, nbytes, path in sorted((file for file in files if file[0] <= last_used), reverse=True):
            if (room := room - nbytes) < 0:
                path.unlink(missing_ok=True)
        return True

    def _load(self, path: Path, parse: Callable[[_Members], _Parsed]) -> _Parsed | None:
        warned = path in self._unreadable
        self._unreadable.discard(path)
        try:
            with path.open("rb") as file, np.load(file) as members:
                if members["stamp"] != f"{FORMAT} {_fingerprint_of(path)}":
                    raise ValueError("it is of another format or model")
                return parse(members)
        except FileNotFoundError:
            pass
        except (OSError, MemoryError) as error:
            self._unreadable.add(path)
            if not warned:
                _log.warning("Cannot read %s now, and will try again: %s", path, error)
        except Exception as error:  # damage can surface anywhere in the zip and array readers
            _log.warning("Ignoring %s: %s", path, error)
        return None


def _fingerprint_of(path: Path) -> str:
    return path.name.partition("-")[0]


def _parse_state(entry: CacheEntry, layout: Sequence[State], members: _Members) -> HostState:
    def arrays(name: str, per: str, *count: int) -> dict[State, Tensor]:
        return {
            spec: torch.from_numpy(members[f"{name}.{number}"]).view(spec.dtype).view(*count, *spec.shape)
            for number, spec in enumerate(layout)
            if spec.per == per
        }

    if not np.array_equal(members["tokens"], entry.tokens):
        raise ValueError("it was replaced by another conversation's")
    states = {
        position: RecurrentState(min_length, host_arrays=arrays(f"carry{position}", "sequence"))
        for position, min_length in entry.min_lengths.items()
    }
    return HostState(entry.tokens.tolist(), arrays("cells", "token", len(entry.tokens)), states)


def _parse_entry(path: Path, members: _Members) -> CacheEntry:
    min_lengths = dict(members["reaches"].tolist())
    return CacheEntry(members["tokens"], min_lengths, int(members["settled"]), path.stat().st_mtime)
