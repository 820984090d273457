"""The native thread pool's sharing of tasks."""

from contextlib import nullcontext

import numpy as np
import pytest

from headrace.kernels.cpu.jit.builder import jit
from headrace.kernels.cpu.thread_pool import ThreadPool, parallel_for

TASKS = 300


@jit
def count_call(code, calls, index):
    calls.fetch_add(index, 1)


@jit
def every_count(code, pool, calls, rounds):
    with code.loop(rounds), code.loop(code.word(TASKS + 1)) as count:
        parallel_for(code, pool, count_call().address, calls, count)


@pytest.mark.parametrize(("size", "awake"), [(1, True), (2, True), (5, True), (5, False)])
def test_each_task_runs_once_whichever_threads_come(size, awake):
    pool, calls, rounds = ThreadPool(size), np.zeros(TASKS + 1, np.int64), 20
    with pool.awake() if awake else nullcontext():
        every_count().call(pool.address, calls.ctypes.data, rounds)
    pool.close()
    assert calls.tolist() == [rounds * (TASKS - index) for index in range(TASKS + 1)]
