"""Timing the lane on the model's own experts, and the link beside it. It takes a moment of each load."""

import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle, islice

import numpy as np
import torch
from torch import Tensor

from headrace.formats.types import Type
from headrace.kernels import mailbox as words
from headrace.kernels.cpu.experts import attend
from headrace.kernels.cpu.native import multiply
from headrace.kernels.cpu.records import TILE
from headrace.kernels.cpu.rounding import Rounding
from headrace.kernels.cpu.team import Team
from headrace.kernels.operands import Layout
from headrace.offload.desk import Desk
from headrace.planner.prices import LaneRates

LETTERS = 25  # for each rate
SECONDS = 0.25  # after which fewer will do
WAKING_SECONDS, PROBE_SECONDS, FREE_SHARE = 0.005, 0.03, 0.6
MANY = 8  # tokens for each expert, when the rate of further ones is timed


def measure_lane(desk: Desk, team: Team, target: Tensor, link_limit: int | None) -> LaneRates:
    """Between passes. `target` is memory on the device that may be overwritten."""
    with team.at_work():
        link = min(_link_rate(desk.box.answers.view(torch.uint8), target), link_limit or np.inf)
        many, one = (_seconds_for_a_byte(desk, team, tokens) for tokens in (MANY, 1))
    return LaneRates(link, *_rates(one, many))


def cores_are_free(team: Team) -> bool:
    """Idle threads yield to whoever else wants their cores, so the time that they get shows what is free."""
    with team.at_work():
        time.sleep(WAKING_SECONDS)
        began, used = time.monotonic(), time.process_time()
        time.sleep(PROBE_SECONDS)
        return time.process_time() - used > FREE_SHARE * team.size * (time.monotonic() - began)


def try_lane(threads: int) -> tuple[float, float]:
    """Its first and further rates, without a model: each thread multiplies a matrix of its own."""
    layout, rounding = Layout(Type.Q4_K, 16384, 2048), Rounding.of(2048, 1)
    matrices = np.full((threads, layout.nbytes), 0x21, np.uint8)
    x, out = np.zeros(rounding.nbytes(layout.width), np.uint8), np.zeros((threads, layout.rows), np.float32)

    def seconds_for_a_byte(tokens: int) -> float:
        product, times = multiply(layout.type, rounding, tokens).call, []

        def work(own: int) -> None:
            places = np.array([[x.ctypes.data] * tokens, [out[own].ctypes.data] * tokens])
            product(
                matrices[own].ctypes.data, layout.rows, layout.width, *(row.ctypes.data for row in places)
            )

        for _ in range(9):
            start = time.perf_counter()
            list(pool.map(work, range(threads)))
            times.append(time.perf_counter() - start)
        return statistics.median(times) / matrices.nbytes

    with ThreadPoolExecutor(threads) as pool:
        return _rates(seconds_for_a_byte(1), seconds_for_a_byte(TILE) * MANY / TILE)


def _rates(one: float, many: float) -> tuple[float, float]:
    return 1 / one, (MANY - 1) / max(many - one, one)


def _link_rate(source: Tensor, target: Tensor) -> float:
    nbytes, times = min(len(source), len(target)), []
    for _ in range(LETTERS):
        start = time.perf_counter()
        target[:nbytes].copy_(source[:nbytes])  # which returns once they have arrived
        times.append(time.perf_counter() - start)
    return nbytes / statistics.median(times)


def _seconds_for_a_byte(desk: Desk, team: Team, tokens: int) -> float:
    """This thread answers letters of its own, with the team. The experts are any, and so in no cache."""
    random, times, header = np.random.default_rng(), list[float](), np.zeros(words.HEADER_WORDS, np.int64)
    address, deadline = desk.address_for(header), time.perf_counter() + SECONDS
    for number, (layer, experts) in enumerate(islice(cycle(desk.layers.items()), LETTERS), 1):
        chosen = random.choice(range(desk.first_in_ram[layer], experts.count), experts.chosen, replace=False)
        desk.box.experts.numpy()[: tokens * experts.chosen] = np.tile(chosen, tokens)
        header[[words.POSTED, words.LAYER, words.TOKENS]] = number, layer, tokens
        start = time.perf_counter()
        attend().call(team.address, address)
        nbytes = experts.chosen * sum(weight.layout.nbytes for weight in experts.matrices)
        times.append((time.perf_counter() - start) / nbytes)
        if start > deadline:
            break
    return statistics.median(times)
