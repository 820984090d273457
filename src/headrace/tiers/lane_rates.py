"""Timing the lane on the model's own experts, and the link beside it. It takes a moment of each load."""

import statistics
import time
from itertools import cycle, islice

import numpy as np
import torch
from torch import Tensor

from headrace.kernels import mailbox as words
from headrace.kernels.cpu.experts import attend
from headrace.kernels.cpu.team import Team
from headrace.plan.prices import LaneRates
from headrace.tiers.desk import Desk

LETTERS = 25  # for each rate
SECONDS = 0.25  # after which fewer will do
MANY = 8  # tokens for each expert, when the rate of further ones is timed


def measure_lane(desk: Desk, team: Team, target: Tensor, link_limit: int | None) -> LaneRates:
    """Between passes. `target` is memory on the device that may be overwritten."""
    with team.at_work():
        link = min(_link_rate(desk.box.answers.view(torch.uint8), target), link_limit or np.inf)
        many, one = (_seconds_for_a_byte(desk, team, tokens) for tokens in (MANY, 1))
    return LaneRates(link, 1 / one, (MANY - 1) / max(many - one, one))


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
