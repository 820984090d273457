"""One array of a slot file, in the type and rotation that the other side wants."""

import math
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from headrace.formats.slot_file import Rows
from headrace.formats.types import Type
from headrace.kernels.operands import FLOAT_DTYPES, FLOAT_TYPES, KV_QUANT_BLOCK
from headrace.kv_cache.recurrent_state import host_zeros
from headrace.layers.attention.kv_cache import hadamard
from headrace.layers.weights import SlotRecord, State

SCALE_BYTES = 2  # before each run of a Q8_0 row
ROWS_AT_ONCE = 512  # few enough to stay in the processor's cache


def own_type(record: SlotRecord) -> Type:
    return Type.Q8_0 if record.scales else FLOAT_TYPES[record.state.dtype]


def width(record: SlotRecord) -> int:
    """The values in a row. A ring is a carry of many rows."""
    return record.size or math.prod(record.state.shape[1:] if record.state.slack else record.state.shape)


def row_bytes(record: SlotRecord, type: Type) -> int:
    return width(record) // type.block_values * type.block_bytes


def gather(record: SlotRecord, arrays: Mapping[State, Tensor], positions: range) -> Rows:
    """A row for each of these positions, or the one row of a recurrent state."""

    def bytes_of(state: State) -> np.ndarray:
        array = arrays[state].numpy()
        if record.role == "entries":
            array = _entries_in(array, record)[: len(positions)]
        elif state.per == "token":
            array = array[positions.start : positions.stop]
        elif state.slack:
            array = array.take(positions, axis=0, mode="wrap")
        elif record.role == "history":
            array = np.moveaxis(array, 0, -1)  # a channel's taps lie together
        return np.ravel(array).view(np.uint8).reshape(len(positions), -1)

    if not positions:
        return Rows(own_type(record), np.empty((0, row_bytes(record, own_type(record))), np.uint8))
    if not record.scales:
        return Rows(own_type(record), bytes_of(record.state))
    runs = (
        bytes_of(record.scales).reshape(-1, SCALE_BYTES),
        bytes_of(record.state).reshape(-1, KV_QUANT_BLOCK),
    )
    return Rows(Type.Q8_0, np.hstack(runs).reshape(len(positions), -1))


def scatter(record: SlotRecord, rows: Rows, tokens: int) -> dict[State, Tensor]:
    """The record's arrays, from rows of its own type for the last of `tokens`. Earlier places get zeros."""

    def array_of(state: State, data: np.ndarray) -> Tensor:
        array = host_zeros((tokens, *state.shape) if state.per == "token" else state.shape, state.dtype)
        places = array.numpy()
        values = np.ravel(data).view(places.dtype)
        if record.role == "entries":
            _entries_in(places, record)[:] = values.reshape(-1, record.size)
        elif state.per == "token":
            places[tokens - len(rows.data) :] = values.reshape(-1, *state.shape)
        elif state.slack:
            held = values.reshape(-1, *state.shape[1:])[-len(places) :]
            places[np.arange(tokens - len(held), tokens) % len(places)] = held
        else:
            places = np.moveaxis(places, 0, -1) if record.role == "history" else places
            places[:] = values.reshape(places.shape)
        return array

    if not record.scales:
        return {record.state: array_of(record.state, rows.data)}
    scales, codes = np.hsplit(rows.data.reshape(-1, Type.Q8_0.block_bytes), [SCALE_BYTES])
    return {record.scales: array_of(record.scales, scales), record.state: array_of(record.state, codes)}


def _entries_in(cells: np.ndarray, record: SlotRecord) -> np.ndarray:
    assert record.compression
    block = record.compression.block
    return cells[: len(cells) // block * block].reshape(-1, block * cells.shape[1])[:, : record.size]


def biased(record: SlotRecord, rows: Rows, tokens: int, sign: int) -> Rows:
    """Float32 rows of the last tokens, with the record's biases added to their logits or taken off."""
    if record.biases is None:
        return rows
    values = rows.data.view(np.float32).copy()
    biases = record.biases.read().reshape(-1, values.shape[1] // 2)
    values[:, biases.shape[1] :] += sign * biases[np.arange(tokens - len(values), tokens) % len(biases)]
    return Rows(rows.type, values.view(np.uint8))


def recoded(rows: Rows, rotation: int, type: Type, new_rotation: int) -> Rows:
    if (rows.type, rotation) == (type, new_rotation):
        return rows
    if not len(rows.data):
        blocks = rows.data.shape[1] // rows.type.block_bytes * rows.type.block_values // type.block_values
        return Rows(type, np.empty((0, blocks * type.block_bytes), np.uint8))
    turns, parts = [torch.from_numpy(hadamard(size)) for size in (rotation, new_rotation) if size], []
    for first in range(0, len(rows.data), ROWS_AT_ONCE):
        values = values_of(Rows(rows.type, rows.data[first : first + ROWS_AT_ONCE]))
        for turn in turns:
            values = (values.view(-1, len(turn)) @ turn).view_as(values)
        parts.append(_bytes_of(values, type))
    return Rows(type, torch.cat(parts).numpy())


def values_of(rows: Rows) -> Tensor:
    """float32 [rows, width]. The `gguf` package would take seconds over a long prompt."""
    data = torch.from_numpy(rows.data.copy())
    if rows.type is not Type.Q8_0:
        return data.view(FLOAT_DTYPES[rows.type]).float()
    scales, codes = data.view(len(data), -1, rows.type.block_bytes).split([SCALE_BYTES, KV_QUANT_BLOCK], -1)
    return torch.flatten(scales.view(torch.float16).float() * codes.view(torch.int8), 1)


def _bytes_of(values: Tensor, type: Type) -> Tensor:
    if type is not Type.Q8_0:
        return values.to(FLOAT_DTYPES[type]).view(torch.uint8)
    runs = values.view(len(values), -1, KV_QUANT_BLOCK)
    scales = runs.abs().amax(-1, keepdim=True) / 127
    codes = (runs / scales.clamp(min=1e-30)).round_().to(torch.int8)
    return torch.cat([scales.half().view(torch.uint8), codes.view(torch.uint8)], -1).flatten(1)
