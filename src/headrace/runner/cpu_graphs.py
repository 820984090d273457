"""A CPU's counterpart of graphs: the calls of a short pass, recorded as it runs and made again for the next.

The blocks' Python takes longer than their kernels. A pass's addresses follow from its shape, and its
positions and lengths are in tensors.
"""

from collections.abc import Generator, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, cast

from headrace.kernels.backend import Backend
from headrace.kernels.cpu.crew import Call, make
from headrace.kernels.cpu.launch import CpuKernels
from headrace.kernels.operands import FEW_TOKENS
from headrace.kernels.reference import Kernels
from headrace.runner.batch import Manifest

Tape = list[list[Call]]  # those of each layer, and then those that finish the last


class Tapes:
    """There are none on a card, or if the host has experts to send."""

    def __init__(self, backend: Backend, *, streams: bool) -> None:
        kernels = backend.kernels
        self._backend = backend
        self._recorder = _Recorder(kernels) if isinstance(kernels, CpuKernels) and not streams else None
        self._by_shape: dict[tuple[object, ...], Tape] = {}

    def backend_for(self, tokens: int) -> Backend:
        """What a pass must run on, to be recorded."""
        if self._recorder and tokens <= FEW_TOKENS:
            return replace(self._backend, kernels=cast(Kernels, self._recorder))
        return self._backend

    def through(self, manifest: Manifest, layers: Iterator[int]) -> Iterator[int]:
        """The pass's own `layers`, or a tape's in their place."""
        if not self._recorder or manifest.rows > FEW_TOKENS:
            yield from layers
        elif tape := self._by_shape.get(manifest.shape):
            for done, calls in enumerate(tape[:-1], 1):
                make(calls)
                yield done
            make(tape[-1])
        else:
            self._by_shape[manifest.shape] = yield from self._recorder.record(layers)


class _Recorder:
    """Stands for the kernels."""

    def __init__(self, kernels: CpuKernels) -> None:
        self._kernels, self._tape = kernels, Tape()

    def record(self, layers: Iterator[int]) -> Generator[int, None, Tape]:
        try:
            self._tape = [[]]
            for done in layers:
                yield done
                self._tape.append([])
            return self._tape
        finally:
            self._tape = []

    def __getattr__(self, kernel: str) -> Any:
        return partial(self._note, kernel) if self._tape else getattr(self._kernels, kernel)

    def _note(self, kernel: str, *arguments: Any, **keywords: Any) -> None:
        make(calls := self._kernels.calls_for(kernel, *arguments, **keywords))
        self._tape[-1] += calls
