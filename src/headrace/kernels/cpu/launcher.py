"""Calls of native code whose arguments are worked out once, and the threads and memory that they share."""

import ctypes
from array import array
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial

import torch
from torch import Tensor

from headrace.kernels.cpu.jit.builder import Builder, JitFunction, Word, jit
from headrace.kernels.cpu.thread_pool import ThreadPool, share_out

Call = Callable[[], object]
"""It reads its tensors when it is made, so it may be made again once they hold other values."""


class Arguments:
    """Arguments as native code takes them. What they point to lives as long as they do."""

    def __init__(self, arguments: Iterable["Argument"]) -> None:
        self._arguments = tuple(arguments)
        self.values = array("q", map(_word, self._arguments))
        self.address = self.values.buffer_info()[0]


Argument = int | float | Tensor | JitFunction | Arguments | None


class Launcher:
    """Its team has as many threads as PyTorch is allowed."""

    def __init__(self) -> None:
        self._team: ThreadPool | None = (
            None  # making the first compiles its code, which planning has no use for
        )
        self._rooms: dict[str, Tensor] = {}
        self.in_step = False

    @property
    def pool(self) -> ThreadPool:
        if not self._team or not (self.in_step or self._team.size == torch.get_num_threads()):
            self._team = ThreadPool(torch.get_num_threads())
        return self._team

    @contextmanager
    def decode_step(self) -> Iterator[None]:
        """The team stays awake. PyTorch's threads would fight it for its cores, over a few values each."""
        threads, before = torch.get_num_threads(), self.in_step
        with self.pool.awake():
            try:
                self.in_step = True
                torch.set_num_threads(1)
                yield
            finally:
                self.in_step = before
                torch.set_num_threads(threads)

    def room(self, purpose: str, nbytes: int) -> Tensor:
        """Memory for the length of one kernel. The next that has this purpose gets it too."""
        if purpose not in self._rooms or self._rooms[purpose].nbytes < nbytes:
            self._rooms[purpose] = torch.empty(nbytes, dtype=torch.uint8)
        return self._rooms[purpose]

    def alone(self, function: JitFunction, *arguments: Argument) -> Call:
        """On the caller's thread."""
        words = Arguments(arguments)
        return lambda: function.call(*words.values)

    def together(self, task: JitFunction, record: Arguments, count: int) -> Call:
        """task(record, index) for each index below `count`, shared out among the team."""
        return partial(self._share, task, record, count)

    def _share(self, task: JitFunction, record: Arguments, count: int) -> None:
        pool = self.pool
        with nullcontext() if self.in_step else pool.awake():
            _share_out().call(pool.address, task.address, record.address, count)


@jit
def _share_out(code: Builder, pool: Word, task: Word, record: Word, count: Word) -> None:
    share_out(code, pool, task, record, count)


def run_calls(calls: Iterable[Call]) -> None:
    for call in calls:
        call()


def are_rows(*tensors: Tensor | None) -> bool:
    """Whether each is float32, with the values of its last axis side by side."""
    return all(x is None or (x.dtype == torch.float32 and x.stride(-1) == 1) for x in tensors)


def pitch(x: Tensor, axis: int = 0) -> int:
    """In bytes."""
    return x.stride(axis) * x.itemsize


def _word(argument: Argument) -> int:
    if isinstance(argument, int):
        return argument
    if isinstance(argument, Tensor):
        return argument.data_ptr()
    if isinstance(argument, float):
        return ctypes.c_uint32.from_buffer(ctypes.c_float(argument)).value
    return 0 if argument is None else argument.address
