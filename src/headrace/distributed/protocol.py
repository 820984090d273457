"""What a server asks of a worker, and how settings and batches are written as arrays."""

import hashlib
import os
from collections.abc import Iterable, Sequence
from enum import IntEnum, auto
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from pydantic import TypeAdapter, ValidationError
from torch import Tensor

from headrace.errors import WorkerError
from headrace.formats.gguf import GgufFile
from headrace.kv_cache.manager import Sequence as KVSequence
from headrace.kv_cache.recurrent_state import RecurrentState
from headrace.kv_cache.store import Arrays
from headrace.layers.ops import MropePositions
from headrace.layers.weights import State
from headrace.runner.batch import BatchEntry
from headrace.runner.batch_images import BatchImages
from headrace.sizes import MIB
from headrace.version import VERSION, full_commit

PROTOCOL = 1
SMALL_BYTES = 4 * MIB  # the most in any message that holds no hidden states, KV entries or recurrent state
KV_BYTES = 64 * MIB  # of KV entries in one message
SAMPLE_BYTES = 4096

_Value = TypeVar("_Value")


class Kind(IntEnum):
    """A request, with its arrays and those of its reply. A name in capitals is JSON."""

    HELLO = auto()  # Identity -> Identity, and Device if they are equal
    PING = auto()  # anything -> nothing
    PLAN = auto()  # Assignment -> Capacity
    START = auto()  # nothing -> StoreSizes
    LAYERS = auto()  # the block, hidden states, `batch_arrays` -> hidden states
    EXPERTS = auto()  # the layer, inputs, experts, weights -> outputs
    REARRANGE = auto()  # the rows, moves
    READ_KV = auto()  # start and stop -> entries
    WRITE_KV = auto()  # start and stop, entries
    COPY_KV = auto()  # a move
    READ_STATE = auto()  # its index -> a state
    WRITE_STATE = auto()  # its index, a state
    GOODBYE = auto()
    # The replies. BUSY comes each second before one of the others.
    DONE = auto()
    BUSY = auto()
    FAILED = auto()  # a string


class Identity(NamedTuple):
    version: str
    model: str

    @staticmethod
    def of(file: GgufFile) -> "Identity":
        """Hashes the hyperparameters, and three samples of each tensor: all of them would take minutes."""
        digest, prefix = hashlib.sha256(), file.metadata.text("general.architecture")
        for key in sorted(key for key in file.metadata if key.startswith(f"{prefix}.")):
            digest.update(repr((key, np.asarray(file.metadata.raw(key)).tolist())).encode())
        for name, tensor in sorted(file.tensors.items()):
            digest.update(repr((name, int(tensor.type), tensor.shape)).encode())
            size = min(SAMPLE_BYTES, tensor.nbytes)
            for start in (0, (tensor.nbytes - size) // 2, tensor.nbytes - size):
                digest.update(os.pread(tensor.shard.descriptor, size, tensor.offset + start))
        return Identity(f"{VERSION} ({full_commit()[:7]}, protocol {PROTOCOL})", digest.hexdigest()[:16])

    def check(self, other: "Identity") -> None:
        if other.version != self.version:
            raise WorkerError(f"runs Headrace {other.version}, and this is {self.version}")
        if other.model != self.model:
            raise WorkerError("has another model, or another quant of it")


def to_json(value: object) -> Tensor:
    text = TypeAdapter(type(value)).dump_json(value, by_alias=True)
    return torch.frombuffer(bytearray(text), dtype=torch.uint8)[None]


def from_json(kind: type[_Value], array: Tensor) -> _Value:
    try:
        return TypeAdapter(kind).validate_json(array.numpy().tobytes())
    except ValidationError:
        raise WorkerError(f"sent a malformed {kind.__name__}") from None


def integers(rows: Iterable[Sequence[int]], columns: int) -> Tensor:
    return torch.from_numpy(np.array(list(rows), np.int64).reshape(-1, columns))


def numbers(*values: int) -> Tensor:
    return integers([values], len(values))


def pack(states: Sequence[State], arrays: Arrays, rows: int) -> Tensor:
    """uint8 [rows, bytes], with each state's part of a row in turn. Any that is not given is zeros."""
    out = torch.zeros(rows, sum(state.nbytes for state in states), dtype=torch.uint8)
    for state, place in zip(states, out.split([state.nbytes for state in states], 1), strict=True):
        if state in arrays:
            place.copy_(arrays[state].reshape(rows, -1).view(torch.uint8))
    return out


def unpack(states: Sequence[State], data: Tensor) -> Arrays:
    """Each is [rows, *state.shape]."""
    parts = zip(states, data.split([state.nbytes for state in states], 1), strict=True)
    return {own: part.flatten().clone().view(own.dtype).view(len(data), *own.shape) for own, part in parts}


def batch_arrays(entries: Sequence[BatchEntry], images: BatchImages | None) -> list[Tensor]:
    """All that layers need to know of a batch: its sequences, their states, the tokens, and any images."""
    sequences, states = [], []
    for number, entry in enumerate(entries):
        own, past = entry.sequence, entry.positions.start
        sequences.append((own.kv_start, past, own.position_delta, len(entry.tokens), entry.num_drafts))
        touched = {past: own.recurrent_states[past], **entry.recurrent_states}
        states += [(number, length, state.state_index or 0) for length, state in touched.items()]
    columns = [torch.tensor([token for entry in entries for token in entry.tokens])]
    if images and (extra := images.mrope.columns if images.mrope else images.last_visible) is not None:
        columns.append(extra)
    arrays = [integers(sequences, 5), integers(states, 3), torch.stack(columns)]
    if images:
        arrays.append(integers(((rows.start, rows.stop) for rows in images.unbroken), 2))
        arrays += [images.mrope.table] if images.mrope else []
    return arrays


def read_batch(arrays: Sequence[Tensor]) -> tuple[list[BatchEntry], BatchImages | None]:
    """The inverse of `batch_arrays`. The earlier tokens of a sequence are zeros."""
    sequences, states, (tokens, *extra), *of_images = arrays
    entries, own_tokens = [], tokens.split(sequences[:, 3].tolist())
    for (kv_start, past, delta, _, drafts), ids in zip(sequences.tolist(), own_tokens, strict=True):
        own = KVSequence()
        own.kv_start, own.tokens, own.position_delta = kv_start, [0] * past, delta
        entries.append(BatchEntry(own, ids.tolist(), num_drafts=drafts))
    for number, length, index in states.tolist():
        entry = entries[number]
        by_length = (
            entry.sequence.recurrent_states if length == entry.positions.start else entry.recurrent_states
        )
        by_length[length] = RecurrentState(state_index=index)
    if not of_images:
        return entries, None
    unbroken, *table = of_images
    mrope = MropePositions(table[0], extra[0]) if table else None
    last_visible = extra[0] if extra and not table else None
    return entries, BatchImages([slice(*rows) for rows in unbroken.tolist()], last_visible, mrope)
