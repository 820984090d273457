"""Launching a Triton kernel in about half the usual time, and compiling many side by side.

A prompt of a few thousand tokens makes as many launches, and the card would wait for them.
"""

import inspect
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from triton.language.target_info import current_target

from headrace.progress import Progress

MOST_COMPILERS = 8  # part of their work holds Python's lock, so more would gain nothing
INTERPRETED = constexpr(triton.knobs.runtime.interpret)  # then PTX gives way to a plain twin

Kind = tuple[object, ...]  # of a call: all that Triton specialises a binary on
Load = Callable[[], None]  # of a compiled binary and its launcher
_wanted: ContextVar[Callable[[object, Callable[[], Load]], None] | None] = ContextVar("wanted", default=None)


@triton.constexpr_function
def generation() -> int:
    """The major compute capability of the card that is being compiled for."""
    return 0 if INTERPRETED else int(current_target().arch) // 10


@triton.jit
def take_turn() -> None:
    """Wait for the kernel before, and let the next one start up.

    From Hopper on, a kernel that calls this is launched while the one before still runs, which hides most of
    a small kernel's time. Before the call it must not return, nor touch memory that any kernel writes.
    """
    if generation() >= 9:
        gdc_wait()
        gdc_launch_dependents()


class Kernel:
    """`kernel[grid](*arguments)`, as in Triton, which is asked only for a kind of call not seen before."""

    def __init__(
        self,
        function: Callable[..., None],
        varying: Sequence[str],
        unaligned: Sequence[str],
        takes_turns: bool,
    ) -> None:
        self._compiler = triton.jit(
            function, do_not_specialize=varying, do_not_specialize_on_alignment=unaligned
        )
        parameters = inspect.signature(function).parameters.values()
        self._constant = [parameter.annotation is constexpr for parameter in parameters]
        self._general = [parameter.name in (*varying, *unaligned) for parameter in parameters]
        self._takes_turns = takes_turns or take_turn.__name__ in function.__code__.co_names
        self._binaries: dict[Kind, Any] = {}

    def __getitem__(self, grid: tuple[int, ...]) -> Callable[..., None]:
        return partial(self._launch, (*grid, 1, 1)[:3])

    def _launch(self, grid: tuple[int, ...], *arguments: Any, warps: int = 4, stages: int = 3) -> None:
        traits: list[object] = [warps, stages]
        values = []
        for value, constant, general in zip(arguments, self._constant, self._general, strict=True):
            if constant or value is None:
                traits.append(value)
            elif type(value) is Tensor:
                traits += value.dtype, value.get_device()
                value = value.data_ptr()
                traits.append(general or value % 16 == 0)
            elif type(value) is int:
                traits.append((general or value == 1, general or value % 16 == 0, value.bit_length() > 31))
            elif type(value) is tuple:
                traits.append(_kind_of(value))
            values.append(value)
        binary, wanted = self._binaries.get(kind := tuple(traits)), _wanted.get()
        if binary is None:  # the interpreter has no binaries, and always comes here
            options = {"num_warps": warps, "num_stages": stages, "enable_fp_fusion": True}
            options["launch_pdl"] = self._takes_turns and generation() >= 9
            if wanted is None:
                self._binaries[kind] = self._compiler[grid](*arguments, **options)
            else:
                wanted((self, kind), partial(self._compile, kind, grid, arguments, options))
        elif wanted is None:
            binary[grid](*values)

    def _compile(self, kind: Kind, grid: tuple[int, ...], arguments: Sequence[Any], options: Any) -> Load:
        """On any thread. Launchers are C modules of one name, which threads that load them would mix up."""
        binary = self._compiler.warmup(*arguments, grid=grid, **options)
        triton.runtime.driver.active.launcher_cls(binary.src, binary.metadata)  # builds it, into the cache

        def load() -> None:
            binary[grid]
            self._binaries[kind] = binary

        return load


def kernel(
    *, varying: Sequence[str] = (), unaligned: Sequence[str] = (), takes_turns: bool = False
) -> Callable[..., Kernel]:
    """No binary is compiled specially for the values of `varying` integers or `unaligned` pointers.

    `takes_turns` is for a kernel that leaves the call of `take_turn` to a function of its own.
    """
    return partial(Kernel, varying=varying, unaligned=unaligned, takes_turns=takes_turns)


def bundle(*values: object) -> tuple[object, ...]:
    """Several arguments as one. Whatever is not a tensor is a constant."""
    wrapped = int if INTERPRETED else int | tl.dtype | None  # a function's source counts only if it is bare
    return tuple(constexpr(value) if isinstance(value, wrapped) else value for value in values)


def _kind_of(value: object) -> object:
    """Of a `bundle`, or several."""
    if type(value) is tuple:
        return tuple(map(_kind_of, value))
    if type(value) is Tensor:
        return value.dtype, value.get_device(), value.data_ptr() % 16 == 0
    return value.value if isinstance(value, constexpr) else value


@contextmanager
def compile_only(on_thread: Callable[[], None], progress: Progress) -> Iterator[None]:
    """Within, no kernel runs. Each that would have is compiled on other threads, and is ready at the end."""
    threads = ThreadPoolExecutor(min(MOST_COMPILERS, os.cpu_count() or 1), "headrace-compiler", on_thread)
    jobs: dict[object, Future[Load]] = {}

    def want(key: object, job: Callable[[], Load]) -> None:
        if key not in jobs:
            jobs[key] = threads.submit(job)

    token = _wanted.set(want)
    try:
        yield
        for done, job in enumerate(as_completed(jobs.values()), 1):
            job.result()
            progress("Compiling kernels", done, len(jobs))
        for job in jobs.values():  # only now that no other thread loads a launcher
            job.result()()
    finally:
        _wanted.reset(token)
        threads.shutdown(cancel_futures=True)


def blocks(count: int, block: int) -> int:
    return -(-count // block)


def lanes(count: int) -> int:
    """Triton's ranges are powers of two."""
    return 1 << (count - 1).bit_length()
