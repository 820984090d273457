"""Launches Triton kernels with about half the usual host overhead, and compiles many in parallel.

A prefill of a few thousand tokens makes as many launches, and the GPU would otherwise wait for the host.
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

MAX_THREADS = 8  # compiling holds the GIL part of the time, so more would gain nothing
INTERPRETED = constexpr(triton.knobs.runtime.interpret)  # if so, kernels avoid inline PTX

Key = tuple[object, ...]  # everything about a call that Triton specializes a binary on
Load = Callable[[], None]  # loads a compiled binary and its launcher
_submit: ContextVar[Callable[[object, Callable[[], Load]], None] | None] = ContextVar("submit", default=None)


@triton.constexpr_function
def sm_major() -> int:
    """The major compute capability of the compilation target."""
    return 0 if INTERPRETED else int(current_target().arch) // 10


@triton.jit
def pdl_wait() -> None:
    """Programmatic dependent launch: waits for the previous kernel, and lets the next one launch.

    From Hopper on, a kernel that calls this is launched while the previous one still runs, which hides most
    of a small kernel's time. Before the call it must not return, nor touch what the previous kernel
    writes. All earlier ones have ended.
    """
    if sm_major() >= 9:
        gdc_wait()
        gdc_launch_dependents()


class Kernel:
    """Supports `kernel[grid](*arguments)` as in Triton, but bypasses Triton's dispatch for a known binary."""

    def __init__(
        self, function: Callable[..., None], varying: Sequence[str], unaligned: Sequence[str], uses_pdl: bool
    ) -> None:
        self._compiler = triton.jit(
            function, do_not_specialize=varying, do_not_specialize_on_alignment=unaligned
        )
        parameters = inspect.signature(function).parameters.values()
        self._constant = [parameter.annotation is constexpr for parameter in parameters]
        self._generic = [parameter.name in (*varying, *unaligned) for parameter in parameters]
        self._uses_pdl = uses_pdl or pdl_wait.__name__ in function.__code__.co_names
        self._binaries: dict[Key, Any] = {}

    def __getitem__(self, grid: tuple[int, ...]) -> Callable[..., None]:
        return partial(self._launch, (*grid, 1, 1)[:3])

    def _launch(
        self,
        grid: tuple[int, ...],
        *arguments: Any,
        warps: int = 4,
        stages: int = 3,
        registers: int | None = None,
    ) -> None:
        traits: list[object] = [warps, stages, registers]
        values = []
        for value, constant, generic in zip(arguments, self._constant, self._generic, strict=True):
            if constant or value is None:
                traits.append(value)
            elif type(value) is Tensor:
                traits += value.dtype, value.get_device()
                value = value.data_ptr()
                traits.append(generic or value % 16 == 0)
            elif type(value) is int:
                traits.append((generic or value == 1, generic or value % 16 == 0, value.bit_length() > 31))
            elif type(value) is tuple:
                traits.append(_key_of(value))
            values.append(value)
        binary, submit = self._binaries.get(key := tuple(traits)), _submit.get()
        if binary is None:  # always, in the interpreter
            options = {
                "num_warps": warps,
                "num_stages": stages,
                "maxnreg": registers,
                "enable_fp_fusion": True,
            }
            options["launch_pdl"] = self._uses_pdl and sm_major() >= 9
            if submit is None:
                self._binaries[key] = self._compiler[grid](*arguments, **options)
            else:
                submit((self, key), partial(self._compile, key, grid, arguments, options))
        elif submit is None:
            binary[grid](*values)

    def _compile(self, key: Key, grid: tuple[int, ...], arguments: Sequence[Any], options: Any) -> Load:
        """Runs on any thread, but defers loading: launchers are C modules of one name, and get mixed up."""
        binary = self._compiler.warmup(*arguments, grid=grid, **options)
        triton.runtime.driver.active.launcher_cls(binary.src, binary.metadata)  # builds it, into the cache

        def load() -> None:
            binary[grid]
            self._binaries[key] = binary

        return load


def kernel(
    *, varying: Sequence[str] = (), unaligned: Sequence[str] = (), uses_pdl: bool = False
) -> Callable[..., Kernel]:
    """Replaces `triton.jit`. Binaries are not specialized on `varying` integers or `unaligned` pointers.

    A direct call of `pdl_wait` is detected. Set `uses_pdl` if the kernel calls it through another function.
    """
    return partial(Kernel, varying=varying, unaligned=unaligned, uses_pdl=uses_pdl)


def pack_args(*values: object) -> tuple[object, ...]:
    """Packs several kernel arguments into one. All but tensors become constants."""
    wrapped = int if INTERPRETED else int | tl.dtype | None  # Triton hashes only unwrapped functions
    return tuple(constexpr(value) if isinstance(value, wrapped) else value for value in values)


def _key_of(value: object) -> object:
    """The specialization key of packed arguments."""
    if type(value) is tuple:
        return tuple(map(_key_of, value))
    if type(value) is Tensor:
        return value.dtype, value.get_device(), value.data_ptr() % 16 == 0
    return value.value if isinstance(value, constexpr) else value


@contextmanager
def compile_only(init_thread: Callable[[], None], progress: Progress) -> Iterator[None]:
    """Within this context, launches do not run; their kernels compile in parallel, and are loaded on exit."""
    threads = ThreadPoolExecutor(min(MAX_THREADS, os.cpu_count() or 1), "headrace-compiler", init_thread)
    jobs: dict[object, Future[Load]] = {}

    def submit(key: object, job: Callable[[], Load]) -> None:
        if key not in jobs:
            jobs[key] = threads.submit(job)

    token = _submit.set(submit)
    try:
        yield
        for done, job in enumerate(as_completed(jobs.values()), 1):
            job.result()
            progress("Compiling kernels", done, len(jobs))
        for job in jobs.values():  # only now that no other thread loads a launcher
            job.result()()
    finally:
        _submit.reset(token)
        threads.shutdown(cancel_futures=True)


def cdiv(count: int, block: int) -> int:
    return -(-count // block)


def next_pow2(count: int) -> int:
    return 1 << (count - 1).bit_length()
