"""Converts between a layer's state arrays and a slot file's rows, in any cache type and rotation."""

import math
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from headrace.formats.slot_file import Rows
from headrace.formats.types import Type
from headrace.kernels.operands import FLOAT_DTYPES, FLOAT_TYPES, KV_DTYPES, KV_QUANT_BLOCK
from headrace.kernels.reference.attention import dequantize_kv, quantize_kv
from headrace.kv_cache.recurrent_state import host_zeros
from headrace.layers.attention.kv_cache import hadamard
from headrace.layers.weights import SlotRecord, State

QUANTIZED = (Type.Q8_0, Type.Q4_0)
SCALE_BYTES = 2  # before each block of such a row
CHUNK_ROWS = 512  # few enough to stay in the CPU's cache


def native_type(record: SlotRecord) -> Type:
    return (FLOAT_TYPES | {KV_DTYPES[type]: type for type in QUANTIZED})[record.state.dtype]


def head_size(record: SlotRecord) -> int:
    return record.scales.shape[-1] * KV_QUANT_BLOCK if record.scales else record.state.shape[-1]


def width(record: SlotRecord) -> int:
    """The number of values in a row. A sliding-window cache is a per-sequence state of many rows."""
    if record.scales:
        return math.prod(record.scales.shape) * KV_QUANT_BLOCK
    return record.size or math.prod(record.state.shape[1:] if record.state.slack else record.state.shape)


def row_bytes(record: SlotRecord, type: Type) -> int:
    return width(record) // type.block_values * type.block_bytes


def gather(record: SlotRecord, arrays: Mapping[State, Tensor], positions: range) -> Rows:
    """Returns a row for each position, or the one row of a recurrent state."""

    def to_bytes(state: State) -> np.ndarray:
        array = arrays[state].numpy()
        if record.role == "entries":
            array = _compressed_entries(array, record)[: len(positions)]
        elif state.per == "token":
            array = array[positions.start : positions.stop]
        elif state.slack:
            array = array.take(positions, axis=0, mode="wrap")
        elif record.role == "history":
            array = np.moveaxis(array, 0, -1)  # a channel's taps are contiguous
        return np.ravel(array).view(np.uint8).reshape(len(positions), -1)

    if not positions:
        return Rows(native_type(record), np.empty((0, row_bytes(record, native_type(record))), np.uint8))
    if not record.scales:
        return Rows(native_type(record), to_bytes(record.state))
    scales = to_bytes(record.scales).reshape(-1, SCALE_BYTES)
    codes = to_bytes(record.state).reshape(len(scales), -1)
    return Rows(native_type(record), np.hstack([scales, codes]).reshape(len(positions), -1))


def scatter(record: SlotRecord, rows: Rows, tokens: int) -> dict[State, Tensor]:
    """Makes the record's arrays from native rows, which end at `tokens`. Earlier positions get zeros."""

    def to_tensor(state: State, data: np.ndarray) -> Tensor:
        array = host_zeros((tokens, *state.shape) if state.per == "token" else state.shape, state.dtype)
        target = array.numpy()
        values = np.ravel(data).view(target.dtype)
        if record.role == "entries":
            _compressed_entries(target, record)[:] = values.reshape(-1, record.size)
        elif state.per == "token":
            target[tokens - len(rows.data) :] = values.reshape(-1, *state.shape)
        elif state.slack:
            kept = values.reshape(-1, *state.shape[1:])[-len(target) :]
            target[np.arange(tokens - len(kept), tokens) % len(target)] = kept
        else:
            target = np.moveaxis(target, 0, -1) if record.role == "history" else target
            target[:] = values.reshape(target.shape)
        return array

    if not record.scales:
        return {record.state: to_tensor(record.state, rows.data)}
    scales, codes = np.hsplit(rows.data.reshape(-1, rows.type.block_bytes), [SCALE_BYTES])
    return {record.scales: to_tensor(record.scales, scales), record.state: to_tensor(record.state, codes)}


def _compressed_entries(kv: np.ndarray, record: SlotRecord) -> np.ndarray:
    assert record.compression
    block = record.compression.block
    return kv[: len(kv) // block * block].reshape(-1, block * kv.shape[1])[:, : record.size]


def add_biases(record: SlotRecord, rows: Rows, tokens: int, sign: int) -> Rows:
    """Adds the record's biases, times `sign`, to the logits in float32 rows that end at `tokens`."""
    if record.biases is None:
        return rows
    values = rows.data.view(np.float32).copy()
    biases = record.biases.read().reshape(-1, values.shape[1] // 2)
    values[:, biases.shape[1] :] += sign * biases[np.arange(tokens - len(values), tokens) % len(biases)]
    return Rows(rows.type, values.view(np.uint8))


def convert(rows: Rows, rotation: int, type: Type, new_rotation: int) -> Rows:
    """Changes the rows' type and Hadamard rotation. A rotation is given by its size, and 0 is none."""
    if (rows.type, rotation) == (type, new_rotation):
        return rows
    if not len(rows.data):
        blocks = rows.data.shape[1] // rows.type.block_bytes * rows.type.block_values // type.block_values
        return Rows(type, np.empty((0, blocks * type.block_bytes), np.uint8))
    matrices, parts = [torch.from_numpy(hadamard(size)) for size in (rotation, new_rotation) if size], []
    for first in range(0, len(rows.data), CHUNK_ROWS):
        values = dequantize(Rows(rows.type, rows.data[first : first + CHUNK_ROWS]))
        for matrix in matrices:
            values = (values.view(-1, len(matrix)) @ matrix).view_as(values)
        parts.append(_quantize(values, type))
    return Rows(type, torch.cat(parts).numpy())


def dequantize(rows: Rows) -> Tensor:
    """Returns float32 [rows, width]. The `gguf` package would take seconds over a long prompt."""
    data = torch.from_numpy(rows.data.copy())
    if rows.type not in QUANTIZED:
        return data.view(FLOAT_DTYPES[rows.type]).float()
    scales, codes = data.view(len(data), -1, rows.type.block_bytes).tensor_split([SCALE_BYTES], -1)
    return dequantize_kv(codes.view(KV_DTYPES[rows.type]), scales.view(torch.float16).float()).flatten(1)


def _quantize(values: Tensor, type: Type) -> Tensor:
    if type not in QUANTIZED:
        return values.to(FLOAT_DTYPES[type]).view(torch.uint8)
    codes, scales = quantize_kv(values.view(len(values), -1, KV_QUANT_BLOCK), KV_DTYPES[type])
    return torch.cat([scales.view(torch.uint8), codes.view(torch.uint8)], -1).flatten(1)
