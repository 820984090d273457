"""Launches Triton kernels without Triton's dispatch, and finds or compiles their binaries.

A prefill of a few thousand tokens makes as many launches, and the GPU would otherwise wait for the host.
"""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cached_property, partial
from operator import itemgetter
from typing import Any, NamedTuple

import triton
from torch import Tensor
from triton.language import constexpr
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from triton.language.target_info import current_target

from headrace.kernels.gpu import binaries
from headrace.kernels.gpu.binaries import Binary
from headrace.kernels.gpu.compile_pool import STAGE, compile_in_processes
from headrace.platforms.cuda_function import CudaFunction
from headrace.progress import Progress

POOL_FROM = 4  # fewer kernels compile sooner than other processes start
INTERPRETED = constexpr(triton.knobs.runtime.interpret)  # if so, kernels avoid inline PTX

Key = tuple[object, ...]  # everything about a call that Triton specializes a binary on
Launch = Callable[[Sequence[int], list[object]], None]  # takes the grid, and the flattened arguments
_deferred: ContextVar[dict[tuple["Kernel", Key], "Job"] | None] = ContextVar("deferred", default=None)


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


class Job(NamedTuple):
    """A binary to compile, in any process."""

    kernel: "Kernel"
    arguments: Sequence[object]
    options: dict[str, object]
    cache_key: str

    def compile(self) -> Binary:
        binary = Binary.of(self.kernel.jit.warmup(*self.arguments, grid=(1,), **self.options))
        binaries.write(self.cache_key, binary)
        return binary


class Kernel:
    """Supports `kernel[grid](*arguments)` as in Triton."""

    def __init__(
        self, function: Callable[..., None], varying: Sequence[str], unaligned: Sequence[str], uses_pdl: bool
    ) -> None:
        self._function, self._varying, self._unaligned = function, varying, unaligned
        self.__module__ = function.__module__
        parameters = inspect.signature(function).parameters.values()
        self._constant = [parameter.annotation is constexpr for parameter in parameters]
        self._generic = [parameter.name in (*varying, *unaligned) for parameter in parameters]
        self._uses_pdl = uses_pdl or pdl_wait.__name__ in function.__code__.co_names
        self._loaded: dict[Key, Launch] = {}

    def __getitem__(self, grid: tuple[int, ...]) -> Callable[..., None]:
        return partial(self._launch, (*grid, 1, 1)[:3])

    def __reduce__(self) -> str:
        """It is pickled by name, as a function is."""
        return self._function.__qualname__

    @cached_property
    def jit(self) -> Any:
        """Making it reads the source, which a kernel whose binaries are cached does not need."""
        return triton.jit(
            self._function, do_not_specialize=self._varying, do_not_specialize_on_alignment=self._unaligned
        )

    def options(self, warps: int = 4, stages: int = 3, registers: int | None = None) -> dict[str, object]:
        """As Triton takes them."""
        return {
            "num_warps": warps,
            "num_stages": stages,
            "maxnreg": registers,
            "enable_fp_fusion": True,
            "launch_pdl": self._uses_pdl and sm_major() >= 9,
        }

    def _launch(
        self,
        grid: tuple[int, ...],
        *arguments: Any,
        warps: int = 4,
        stages: int = 3,
        registers: int | None = None,
    ) -> None:
        traits: list[object] = [warps, stages, registers]
        values: list[object] = []
        for value, constant, generic in zip(arguments, self._constant, self._generic, strict=True):
            if constant or value is None:
                traits.append(value)
            elif type(value) is Tensor:
                traits += value.dtype, value.get_device()
                value = value.data_ptr()
                traits.append(generic or value % 16 == 0)
            elif type(value) is int:
                traits.append((generic or value == 1, generic or value % 16 == 0, value.bit_length() > 31))
            elif isinstance(value, tuple):
                traits.append(_unpack(value, values))
                continue
            else:
                traits.append(type(value))
            values.append(value)
        launch, deferred = self._loaded.get(key := tuple(traits)), _deferred.get()
        if launch is None:
            options = self.options(warps, stages, registers)
            if INTERPRETED:
                self.jit[grid](*arguments, **options)
            elif deferred is None:
                job = self._job(key, arguments, options)
                self.load(key, binaries.read(job.cache_key) or job.compile())(grid, values)
            elif (self, key) not in deferred:
                deferred[self, key] = self._job(key, arguments, options)
        elif deferred is None:
            launch(grid, values)

    def load(self, key: Key, binary: Binary) -> Launch:
        """Loads it on the current GPU, to serve the calls of that key."""
        driver = triton.runtime.driver.active
        device, stream = driver.get_current_device(), driver.get_current_stream
        name, places, formats, threads, shared, pdl, cubin = binary
        launch = CudaFunction(device, cubin, name, formats, threads, shared, pdl=pdl).launch
        pick = itemgetter(*places) if len(places) > 1 else lambda values: [values[at] for at in places]
        self._loaded[key] = lambda grid, values: launch(grid, stream(device), pick(values))
        return self._loaded[key]

    def _job(self, key: Key, arguments: Sequence[object], options: dict[str, object]) -> Job:
        code = self._function.__code__
        cache_key = binaries.cache_key(code.co_filename, code.co_qualname, current_target(), key)
        return Job(self, arguments, options, cache_key)


def kernel(
    *, varying: Sequence[str] = (), unaligned: Sequence[str] = (), uses_pdl: bool = False
) -> Callable[..., Kernel]:
    """Replaces `triton.jit`. Binaries are not specialized on `varying` integers or `unaligned` pointers.

    A direct call of `pdl_wait` is detected. Set `uses_pdl` if the kernel calls it through another function.
    """
    return partial(Kernel, varying=varying, unaligned=unaligned, uses_pdl=uses_pdl)


def pack_args(*values: object) -> tuple[object, ...]:
    """Packs several kernel arguments into one. All but tensors become constants."""
    if INTERPRETED:  # which does not unwrap constants as the compiler does
        return tuple(constexpr(value) if isinstance(value, int) else value for value in values)
    bare = Tensor | triton.KernelInterface  # Triton hashes only bare functions
    return tuple(value if isinstance(value, bare) else constexpr(value) for value in values)


def _unpack(packed: tuple[object, ...], values: list[object]) -> Key:
    """Appends packed arguments to `values`, and returns their key."""
    traits: list[object] = []
    for value in packed:
        if isinstance(value, tuple):
            traits.append(_unpack(value, values))
            continue
        if type(value) is Tensor:
            traits += value.dtype, value.get_device()
            value = value.data_ptr()
            traits.append(value % 16 == 0)
        else:
            traits.append(value.value if isinstance(value, constexpr) else value)
        values.append(value)
    return tuple(traits)


@contextmanager
def compile_only(progress: Progress) -> Iterator[None]:
    """Within this context, launches do not run. On exit their kernels compile in parallel, and load."""
    jobs: dict[tuple[Kernel, Key], Job] = {}
    token = _deferred.set(jobs)
    try:
        yield
    finally:
        _deferred.reset(token)
    cached = {job.cache_key: binaries.read(job.cache_key) for job in jobs.values()}
    if len(missing := [job for job in jobs.values() if not cached[job.cache_key]]) >= POOL_FROM:
        compile_in_processes(missing, progress)
        cached |= {job.cache_key: binaries.read(job.cache_key) for job in missing}
    missing = [job for job in missing if not cached[job.cache_key]]
    for done, job in enumerate(missing, 1):
        cached[job.cache_key] = job.compile()
        progress(STAGE, done, len(missing))
    for (own, key), binary in zip(jobs, cached.values(), strict=True):
        assert binary
        own.load(key, binary)


def cdiv(count: int, block: int) -> int:
    return -(-count // block)


def next_pow2(count: int) -> int:
    return 1 << (count - 1).bit_length()
