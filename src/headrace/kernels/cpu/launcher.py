"""Prepared calls of JIT functions, with the thread pool and scratch memory that they share."""

import ctypes
from array import array
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from itertools import groupby

import torch
from torch import Tensor

from headrace.kernels.cpu.jit.builder import Builder, JitFunction, Word, jit
from headrace.kernels.cpu.thread_pool import ThreadPool, parallel_for

Call = Callable[[], object]
"""A kernel bound to its addresses. It can be replayed once the tensors hold new values."""


class Arguments:
    """Arguments packed as 64-bit words. Keeps alive whatever they point to."""

    def __init__(self, arguments: Iterable["Argument"]) -> None:
        self._arguments = tuple(arguments)
        self.values = array("q", map(_word, self._arguments))
        self.address = self.values.buffer_info()[0]


Argument = int | float | Tensor | JitFunction | Arguments | None


MAX_ARGUMENTS = 16  # of a function in a `joined` call


@dataclass(frozen=True)
class NativeCall:
    """A function that runs `on_pool` takes the pool before its arguments."""

    function: JitFunction
    arguments: Arguments
    on_pool: "Launcher | None" = None

    def __call__(self) -> None:
        if not (launcher := self.on_pool):
            self.function.call(*self.arguments.values)
            return
        pool = launcher.pool
        with nullcontext() if launcher.decoding else pool.awake():
            self.function.call(pool.address, *self.arguments.values)


class Launcher:
    """Prepares calls. Its pool has as many threads as `torch.get_num_threads()`."""

    def __init__(self, digits: int) -> None:
        self.digits = digits  # of the inputs to quantized weights
        self._pool: ThreadPool | None = None  # lazy: making one compiles code that planning does not need
        self._scratch: dict[str, Tensor] = {}
        self.decoding = False

    @property
    def pool(self) -> ThreadPool:
        if not self._pool or not (self.decoding or self._pool.size == torch.get_num_threads()):
            self._pool = ThreadPool(torch.get_num_threads())
        return self._pool

    @contextmanager
    def decode_step(self) -> Iterator[None]:
        """Keep the pool awake, and PyTorch on one thread: its own would only compete for the cores."""
        threads, before = torch.get_num_threads(), self.decoding
        with self.pool.awake():
            try:
                self.decoding = True
                torch.set_num_threads(1)
                yield
            finally:
                self.decoding = before
                torch.set_num_threads(threads)

    def scratch(self, purpose: str, nbytes: int) -> Tensor:
        """At least `nbytes` for the length of one kernel. Calls with the same `purpose` share them."""
        if purpose not in self._scratch or self._scratch[purpose].nbytes < nbytes:
            self._scratch[purpose] = torch.empty(nbytes, dtype=torch.uint8)
        return self._scratch[purpose]

    def serial(self, function: JitFunction, *arguments: Argument) -> Call:
        """A call on the caller's thread."""
        return NativeCall(function, Arguments(arguments))

    def parallel(self, task: JitFunction, record: Arguments, count: int) -> Call:
        """A call of `task(record, index)` on the pool, for each index below `count`."""
        return self.on_pool(_parallel_for(), task, record, count)

    def on_pool(self, function: JitFunction, *arguments: Argument) -> Call:
        """A call of `function(pool, *arguments)`, which hands out tasks itself."""
        return NativeCall(function, Arguments(arguments), self)

    def joined(self, calls: Iterable[Call]) -> list[Call]:
        """Make one call of each run of native ones. Python takes longer over a small one than it does."""
        result = list[Call]()
        for is_native, run in groupby(calls, lambda call: isinstance(call, NativeCall)):
            if is_native:
                records = [_record(call) for call in run if isinstance(call, NativeCall)]
                result.append(self.on_pool(_call_each(), Arguments(records), len(records)))
            else:
                result += run
        return result


def _record(call: NativeCall) -> Arguments:
    """The function, whether it takes the pool, and its arguments. The last word only keeps those alive."""
    values = [0] * bool(call.on_pool) + list(call.arguments.values)
    assert len(values) <= MAX_ARGUMENTS
    padding = [0] * (MAX_ARGUMENTS - len(values))
    return Arguments([call.function, bool(call.on_pool), *values, *padding, call.arguments])


@jit
def _call_each(code: Builder, pool: Word, records: Word, count: Word) -> None:
    """The C calling convention lets a function ignore the arguments that it has no use for."""
    with code.loop(count) as number:
        record = records[number]
        first, *rest = (record[2 + index] for index in range(MAX_ARGUMENTS))
        code.call_at(record[0], (record[1] > 0).select(pool, first), *rest)


@jit
def _parallel_for(code: Builder, pool: Word, task: Word, record: Word, count: Word) -> None:
    parallel_for(code, pool, task, record, count)


def run_calls(calls: Iterable[Call]) -> None:
    for call in calls:
        call()


def are_f32_rows(*tensors: Tensor | None) -> bool:
    """Whether each tensor is float32 and contiguous along its last axis."""
    return all(x is None or (x.dtype == torch.float32 and x.stride(-1) == 1) for x in tensors)


def pitch(x: Tensor, axis: int = 0) -> int:
    """The stride in bytes."""
    return x.stride(axis) * x.itemsize


def _word(argument: Argument) -> int:
    if isinstance(argument, int):
        return argument
    if isinstance(argument, Tensor):
        return argument.data_ptr()
    if isinstance(argument, float):
        return ctypes.c_uint32.from_buffer(ctypes.c_float(argument)).value
    return 0 if argument is None else argument.address
