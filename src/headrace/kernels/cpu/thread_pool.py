"""Threads that live in native code, where they share out tasks with no system call and no lock of Python's.

They spin while work may come, since waking one takes longer than a layer's experts, and then they sleep.
"""

import platform
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from llvmlite import ir

from headrace.kernels.cpu.jit.builder import I32, Builder, Word, jit

# The words of a team's board. Those that change at different times have cache lines of their own.
LEFT, DONE, TASK, ARGUMENT, COUNT, SIZE = 0, 8, 16, 17, 18, 19
WANTED, LEAVING, URGENT, URGENT_ARGUMENT, WORDS = 24, 25, 26, 27, 32
PATIENCE = 1 << 19  # spins before a thread that is not wanted goes to sleep: 10 to 30 ms
MANNERS = 1 << 12  # spins before it offers its core to whoever else is waiting for one

Duty = tuple[int, int]
"""A native function of the team and of an argument, and that argument. It tells whether it found work."""


class ThreadPool:
    """One thread hands out the tasks and works beside the rest: the caller, or one that has that `duty`.

    Every thread also calls the `urgent` function, of its argument alone, whenever it is between tasks.
    Whatever owns their `memory` is kept until the threads have ended.
    """

    def __init__(
        self, size: int, duty: Duty | None = None, memory: object = None, urgent: Duty | None = None
    ) -> None:
        self.size, self._board = size, torch.zeros(WORDS, dtype=torch.int64).numpy()
        self.address: int = self._board.ctypes.data
        self._board[[SIZE, URGENT, URGENT_ARGUMENT]] = size, *(urgent or (0, 0))
        self._called, board = threading.Event(), self._board
        called = self._called  # threads that held on to the team would keep it from ever ending

        def live(duty: Duty) -> None:
            while called.wait() and not board[LEAVING]:
                stay(board.ctypes.data, *duty)

        def disband(_: object) -> None:
            board[LEAVING] = True
            called.set()
            for thread in set(threads) - {threading.current_thread()}:
                thread.join()

        duties = [worker_routine()] * (size - 1) + ([duty] if duty else [])
        threads = [threading.Thread(None, live, "headrace-pool", [own], daemon=True) for own in duties]
        stay = _stay().call
        for thread in threads:
            thread.start()
        self.close = weakref.finalize(self, disband, memory)

    @contextmanager
    def awake(self) -> Iterator[None]:
        """Nobody sleeps meanwhile. A thread that is slow to wake only misses some tasks."""
        before = self._board[WANTED]
        try:
            self._board[WANTED] = True
            self._called.set()
            yield
        finally:
            if not before:
                self._called.clear()
                self._board[WANTED] = False


def worker_routine() -> Duty:
    """The duty of a thread that only takes tasks."""
    return _help().address, 0


def share_out(code: Builder, pool: Word, task: Word | int, argument: Word, count: Word) -> None:
    """task(argument, index) for each index below `count`. They are all done when it ends."""
    with code.if_else((count > 1).value) as (shared, alone):
        with shared:
            pool[TASK], pool[ARGUMENT], pool[COUNT], pool[DONE] = task, argument, count, 0
            pool.release(LEFT, count)
            code.run(_help().address, pool, 0)
            spins = code.stack_words(1)
            with code.while_(lambda: pool.acquire(DONE) < count):
                _spin(code, spins)
        with alone, code.loop(count) as index:
            code.run(task, argument, index)


@jit
def _help(code: Builder, pool: Word, _: Word) -> Word:
    """Take runs of tasks, shorter ones as fewer are left, and give the number done.

    What a task is may be read only once one has been taken: until that is reported done, it cannot change.
    """
    done = code.stack_words(1)
    with code.while_(lambda: pool.acquire(LEFT) > 0):
        wish = pool.acquire(LEFT).at_least(0) // (pool[SIZE] * 2) + 1
        left = pool.increase(LEFT, wish * -1)
        with code.loop(left.at_most(wish)) as number:
            code.run(pool[TASK], pool[ARGUMENT], pool[COUNT] - left + number)
            done[0] += 1
            _run_urgent(code, pool)
    with code.when(done[0] > 0):
        pool.increase(DONE, done[0])
    return done[0]


@jit
def _stay(code: Builder, pool: Word, duty: Word, argument: Word) -> None:
    spins = code.stack_words(1)

    def stays() -> Word:
        return ((spins[0] < PATIENCE) | (pool.acquire(WANTED) > 0)) & (pool.acquire(LEAVING) < 1)

    with code.while_(stays):
        _run_urgent(code, pool)
        with code.when(code.run(duty, pool, argument) > 0):
            spins[0] = 0
        _spin(code, spins)


def _run_urgent(code: Builder, pool: Word) -> None:
    with code.when(pool[URGENT] > 0):
        code.run(pool[URGENT], pool[URGENT_ARGUMENT])


def _spin(code: Builder, spins: Word) -> None:
    spins[0] += 1
    if platform.machine() == "x86_64":
        code.extern("llvm.x86.sse2.pause", ir.VoidType())
    with code.when(spins[0] % MANNERS < 1):
        code.extern("sched_yield", I32)
