"""Weights as their files store them, and the layers that multiply by them without keeping a copy."""

import math
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from headrace.errors import ModelError
from headrace.formats.gguf import GgufFile
from headrace.formats.types import Type
from headrace.kernels.operands import FLOAT_DTYPES, Layout, Matrix
from headrace.kernels.quant import WEIGHT_TYPES
from headrace.kernels.reference import Kernels


@dataclass(frozen=True, eq=False)
class HostWeight:
    data: np.ndarray  # uint8, flat: a view of the file's mapping, where possible
    shape: tuple[int, ...]
    type: Type | torch.dtype

    @classmethod
    def of(cls, values: Tensor) -> Self:
        data = values.detach().contiguous().view(-1).view(torch.uint8).numpy()
        return cls(data, tuple(values.shape), values.dtype)

    @property
    def tensor(self) -> Tensor:
        with warnings.catch_warnings(action="ignore"):  # that the mapping is read-only
            return torch.from_numpy(self.data)

    def rows(self, rows: slice | list[int]) -> "HostWeight":
        data = self.data.reshape(self.shape[0], -1)[rows]
        return replace(self, data=data.ravel(), shape=(len(data), *self.shape[1:]))

    def expand(self, data: Tensor, dtype: torch.dtype, kernels: Kernels) -> Tensor:
        """Its values, from a copy of its bytes on any device."""
        if isinstance(self.type, torch.dtype):
            return data.view(self.type).view(self.shape).to(dtype)
        layout = Layout(self.type, math.prod(self.shape[:-1]), self.shape[-1])
        kernels.dequantize(
            Matrix(layout, data), out := data.new_empty(layout.rows, layout.width, dtype=dtype)
        )
        return out.view(self.shape)

    def values(self, dtype: torch.dtype) -> Tensor:
        return self.expand(self.tensor, dtype, Kernels())


class StreamedLinear(nn.Module):
    """Its matrix stays on the host. Whoever brings it to the device sets `multiply`."""

    multiply: Callable[["StreamedLinear", Tensor], Tensor]

    def __init__(self, stored: HostWeight, bias: Tensor | None, dtype: torch.dtype) -> None:
        super().__init__()
        if stored.type == torch.float32 != dtype:  # half as much to move in each step
            stored = HostWeight.of(stored.values(dtype))
        self.stored, (self.out_features, self.in_features) = stored, stored.shape
        self.weight = torch.empty(0, dtype=dtype)  # models ask for its dtype
        self.bias = None if bias is None else nn.Parameter(bias, requires_grad=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.multiply(self, x)


def read_weights(path: Path) -> dict[str, HostWeight]:
    """Of a GGUF or a safetensors file."""
    if path.suffix != ".gguf":
        try:
            return {name: HostWeight.of(values) for name, values in safetensors.torch.load_file(path).items()}
        except (OSError, safetensors.SafetensorError) as error:
            raise ModelError(f"cannot read {path} as safetensors: {error}") from error
    with GgufFile(path) as file:
        tensors = file.tensors.values()
        for tensor in (tensor for tensor in tensors if tensor.type not in WEIGHT_TYPES):
            raise ModelError(
                f"{path}: tensor {tensor.name} has type {tensor.type.name}, which is not supported"
            )
        return {t.name: HostWeight(t.bytes, t.shape, FLOAT_DTYPES.get(t.type, t.type)) for t in tensors}


def assign(module: nn.Module, weights: Mapping[str, HostWeight], dtype: torch.dtype, path: Path) -> None:
    """Fills a module that was built without weights. The file must have just its parameters."""
    parameters = dict(module.named_parameters())
    for name in sorted(parameters.keys() ^ weights.keys()):
        problem = "is missing" if name in parameters else "belongs to a feature that is not implemented"
        raise ModelError(f"{path}: tensor {name} {problem}")
    for name, parameter in parameters.items():
        found, wanted = ([size for size in own.shape if size != 1] for own in (weights[name], parameter))
        if found != wanted:
            raise ModelError(f"{path}: tensor {name} has shape {found}, but should have {wanted}")
    matrices = {f"{name}.weight" for name, own in module.named_modules() if isinstance(own, nn.Linear)}
    others = {
        name: weights[name].values(dtype).view(own.shape)
        for name, own in parameters.items()
        if name not in matrices
    }
    module.load_state_dict(others, strict=False, assign=True)
    stream_linears(module, dtype, weights)


def stream_linears(
    module: nn.Module, dtype: torch.dtype, weights: Mapping[str, HostWeight] | None = None
) -> None:
    """Replaces each linear layer. Its matrix is that in `weights`, or else its own."""
    for name, linear in list(module.named_modules()):
        if isinstance(linear, nn.Linear):
            stored = weights[f"{name}.weight"] if weights else HostWeight.of(linear.weight)
            module.set_submodule(name, StreamedLinear(stored, linear.bias, dtype))
