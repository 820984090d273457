"""A thread pool that runs in native code, and hands out tasks without system calls or the GIL.

Its threads spin while work may come, since waking one takes longer than a layer's experts. Then they sleep.
"""

import platform
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from llvmlite import ir

from headrace.kernels.cpu.jit.builder import I32, Builder, Word, jit

# Words of the pool's control block. Those that change at different times have separate cache lines.
DONE, TASK, ARGUMENT, COUNT, SIZE = 0, 16, 17, 18, 19
AWAKE, CLOSING, URGENT, URGENT_ARGUMENT = 32, 33, 34, 35
LEFT, LEFT_STRIDE = 48, 16  # for each thread, the tasks of its share that are not yet claimed
SPINS_TO_SLEEP = 1 << 19  # 10 to 30 ms
SPINS_TO_YIELD = 1 << 12

Routine = tuple[int, int]
"""The address of a JIT function `f(pool, argument)` and its argument. It returns nonzero if it found work."""


class ThreadPool:
    """`size` threads, of which one dispatches the tasks: the caller, or a thread that polls `routine`.

    Between tasks every thread also calls `urgent`, with its argument alone. `memory` owns whatever the
    routines access, and is kept alive until the threads have ended.
    """

    def __init__(
        self, size: int, routine: Routine | None = None, memory: object = None, urgent: Routine | None = None
    ) -> None:
        self.size, self._control = size, torch.zeros(LEFT + size * LEFT_STRIDE, dtype=torch.int64).numpy()
        self.address: int = self._control.ctypes.data
        self._control[[SIZE, URGENT, URGENT_ARGUMENT]] = size, *(urgent or (0, 0))
        self._wake, control = threading.Event(), self._control
        wake = self._wake  # a reference to `self` from the threads would keep the pool alive forever

        def main(routine: Routine) -> None:
            while wake.wait() and not control[CLOSING]:
                poll(control.ctypes.data, *routine)

        def shut_down(_: object) -> None:
            control[CLOSING] = True
            wake.set()
            for thread in set(threads) - {threading.current_thread()}:
                thread.join()

        routines = [*map(worker_routine, range(1, size)), *([routine] if routine else [])]
        threads = [threading.Thread(None, main, "headrace-pool", [own], daemon=True) for own in routines]
        poll = _poll().call
        for thread in threads:
            thread.start()
        self.close = weakref.finalize(self, shut_down, memory)

    @contextmanager
    def awake(self) -> Iterator[None]:
        """Keep the threads spinning. One that is slow to wake only misses some tasks."""
        before = self._control[AWAKE]
        try:
            self._control[AWAKE] = True
            self._wake.set()
            yield
        finally:
            if not before:
                self._wake.clear()
                self._control[AWAKE] = False


def worker_routine(thread: int = 0) -> Routine:
    """The routine of a thread that only runs tasks."""
    return _work().address, thread


def parallel_for(
    code: Builder,
    pool: Word,
    task: Word | int,
    argument: Word,
    count: Word,
    worth_sharing: Word | None = None,
) -> None:
    """Emit `task(argument, index)` for each index below `count`, and wait for all of them.

    Each thread begins with an equal share of adjacent tasks, so that it reads memory in one long stream.
    """
    with code.if_else((worth_sharing or count > 1).value) as (shared, serial):
        with shared:
            code.call_at(_dispatch().address, pool, task, argument, count)
        with serial, code.loop(count) as index:
            code.call_at(task, argument, index)


@jit
def _dispatch(code: Builder, pool: Word, task: Word, argument: Word, count: Word) -> None:
    pool[TASK], pool[ARGUMENT], pool[COUNT], pool[DONE] = task, argument, count, 0
    with code.loop(pool[SIZE]) as thread:
        _left(pool, thread).release(0, _share_start(pool, thread + 1) - _share_start(pool, thread))
    code.call_at(_run_tasks().address, pool, 0)
    spins = code.stack_words(1)
    with code.while_(lambda: pool.acquire(DONE) < count):
        _spin(code, spins)


@jit
def _work(code: Builder, pool: Word, thread: Word) -> Word:
    left = _left(pool, thread).acquire(0)
    with code.when(left > 0):
        code.call_at(_run_tasks().address, pool, thread)
    return left


@jit
def _run_tasks(code: Builder, pool: Word, thread: Word) -> None:
    """Run the thread's share, and then steal what is left of the others, until it is given a new one.

    The task and its argument may be read only after a claim: until that is reported done, they cannot change.
    """
    own = _left(pool, thread)
    with code.loop(pool[SIZE]) as turn:
        owner, done = (thread + turn) % pool[SIZE], code.stack_words(1)
        share = _left(pool, owner)
        with code.while_(lambda: (share.acquire(0) > 0) & ((turn < 1) | (own.acquire(0) < 1))):
            with code.when((left := share.fetch_add(0, -1)) > 0):
                code.call_at(pool[TASK], pool[ARGUMENT], _share_start(pool, owner + 1) - left)
                done[0] += 1
            _run_urgent(code, pool)
        with code.when(done[0] > 0):
            pool.fetch_add(DONE, done[0])


def _left(pool: Word, thread: Word) -> Word:
    return pool + (thread * LEFT_STRIDE + LEFT) * 8


def _share_start(pool: Word, thread: Word) -> Word:
    """Rounding up gives the first task to the dispatcher."""
    return (pool[COUNT] * thread).ceil_div(pool[SIZE])


@jit
def _poll(code: Builder, pool: Word, routine: Word, argument: Word) -> None:
    spins = code.stack_words(1)

    def keeps_polling() -> Word:
        return ((spins[0] < SPINS_TO_SLEEP) | (pool.acquire(AWAKE) > 0)) & (pool.acquire(CLOSING) < 1)

    with code.while_(keeps_polling):
        _run_urgent(code, pool)
        with code.when(code.call_at(routine, pool, argument) > 0):
            spins[0] = 0
        _spin(code, spins)


def _run_urgent(code: Builder, pool: Word) -> None:
    with code.when(pool[URGENT] > 0):
        code.call_at(pool[URGENT], pool[URGENT_ARGUMENT])


def _spin(code: Builder, spins: Word) -> None:
    spins[0] += 1
    if platform.machine() == "x86_64":
        code.extern("llvm.x86.sse2.pause", ir.VoidType())
    with code.when(spins[0] % SPINS_TO_YIELD < 1):
        code.extern("sched_yield", I32)
