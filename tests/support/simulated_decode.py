"""Decodes through the real `Proposer`, on a machine whose clock is simulated."""

import math
import random
from dataclasses import dataclass
from types import SimpleNamespace
from unittest.mock import patch

from headrace.config import SpeculativeConfig
from headrace.runner.batch import BatchEntry
from headrace.spec_decode import drafter, proposer
from headrace.spec_decode.draft_state import DraftState

UPKEEP = 0.015  # of any pass: the head's dozen kernels among a thousand, which run whether or not it drafts
STALL = 500  # the first call of the head, and the first step with drafts, compile kernels


@dataclass(frozen=True)
class Machine:
    """Times are in plain steps of one sequence."""

    first: float  # what a step's second token adds to it
    later: float  # and each one after
    head: float  # one call of the head
    noise: float  # the standard deviation of a step's log time
    cold: float = 0  # how much longer a reply's first step takes, while the expert cache refills

    def step(self, tokens, age=math.inf):
        warm = 1 + self.first * (tokens > 1) + self.later * max(0, tokens - 2)
        return warm * (1 + self.cold * math.exp(-age / 4))


class Simulation:
    """The model counts. The head is right with the chance `accuracy`, and sure of it unless it `knows`."""

    def __init__(self, machine, accuracy, *, knows=False, seed=0):
        self.machine, self.accuracy, self._knows, self._random = machine, accuracy, knows, random.Random(seed)
        self._proposer = proposer.Proposer(SpeculativeConfig.parse("draft-mtp", 7, None), 8, self)
        self._now = self._plain = 0.0  # the second is the time that the same tokens take without a head
        self._stalls = {"head": STALL, "step": STALL}
        self._stalled = 0

    def speedup(self, replies, length=100, clients=1):
        """Over decode without a head. The stalls disturb the policy, but are not counted."""
        began, self._plain = self._now, 0.0
        clock = SimpleNamespace(perf_counter=lambda: self._now + self._stalled)
        with patch.object(proposer, "time", clock), patch.object(drafter, "time", clock):
            for _ in range(replies):
                self._reply({DraftState(1 + length): self._sequence() for _ in range(clients)})
        return self._plain / (self._now - began)

    def drafts(self, state, sequence, token):
        while True:
            self._now += self.machine.head
            self._stalled += self._stalls.pop("head", 0)
            right = self._random.random() < self.accuracy
            token = token + 1 if right else -1_000_000
            yield token, 0.1 if self._knows and not right else 0.99

    def _reply(self, sequences):
        machine, age = self.machine, 0.0
        while live := {state: own for state, own in sequences.items() if len(own.tokens) < state.max_length}:
            step = {state: BatchEntry(own, [len(own.tokens)]) for state, own in live.items()}
            entries = self._proposer.propose(step)
            tokens = sum(len(entry.tokens) for entry in entries)
            noise = self._random.lognormvariate(0, machine.noise)
            self._now += (machine.step(tokens, age) + UPKEEP) * noise
            self._stalled += self._stalls.pop("step", 0) if tokens > len(live) else 0
            self._proposer.end_step()
            steps = sum(map(self._accept, entries)) / len(live)
            self._plain += steps * machine.step(len(live), age) * noise
            age += steps

    @staticmethod
    def _sequence():
        return SimpleNamespace(tokens=[0], capacity=math.inf)

    @staticmethod
    def _accept(entry):
        right = [token for at, token in zip(entry.positions, entry.tokens, strict=True) if token == at]
        entry.sequence.tokens += right
        return len(right)
