"""The CPU lane: threads that compute some absent experts in RAM, while the card fetches the others."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from headrace.kernels import mailbox as words
from headrace.kernels.cpu.experts import attend
from headrace.kernels.mailbox import MOST_CREDIT
from headrace.kernels.reference import Kernels
from headrace.layers.router import Routing
from headrace.offload.desk import Desk
from headrace.planner.prices import IDLE, Prices

TRIAL_CREDIT = MOST_CREDIT // 3  # enough for its threads to wake


class Lane:
    """`owners` are those of each layer's slots, on the device. It takes nothing until it has `prices`.

    The device waits up to `timeout` seconds for a reply.
    """

    def __init__(self, desk: Desk, owners: Tensor, timeout: float) -> None:
        self.desk, self._box, self._header = desk, desk.box, desk.box.header.numpy()
        self.duty, self.timeout = (attend().address, desk.address_for(self._header)), timeout
        self.staged: set[int] = set()  # the layers whose experts the link must have staged first
        self.late = self.out_of_credit = False  # as of `checked_at`
        self.checked_at = -math.inf
        self._owners, self._passes, self._waited = owners, 0, 0
        self.set_prices(IDLE)

    @property
    def computed(self) -> int:
        """Experts, since loading."""
        return int(self._header[words.ANSWERED])

    def set_prices(self, prices: Prices, seconds_saved: float = 1e3) -> None:
        """Graphs read them from the device, so they need no recording again.

        Each expert that the lane takes earns it `seconds_saved` of credit: by default more than it can lose.
        """
        notes = torch.tensor([*prices, round(1e9 * seconds_saved), MOST_CREDIT])
        self._box.notes[words.FIRST_PRICE : words.CREDIT + 1], self.out_of_credit = notes, False

    def set_credit(self, nanoseconds: int) -> None:
        self._box.notes[words.CREDIT], self.out_of_credit = nanoseconds, nanoseconds <= 0

    @contextmanager
    def attending(self) -> Iterator[None]:
        """For the length of a pass, which may have another inside it."""
        try:
            self._passes += 1
            yield
        except BaseException:
            if self._passes == 1 and self._box.notes[words.LATE]:  # reading it waits for the device
                self._box.notes[words.LATE] = 0
            raise
        finally:
            self._passes -= 1

    def delegate(self, kernels: Kernels, layer: int, routing: Routing, counts: Tensor) -> None:
        """Strike the lane's share from the routing, and set it to work."""
        turn, first_in_ram = self.desk.turns[layer : layer + 1], self.desk.first_in_ram[layer]
        kernels.apportion(counts, self._owners[layer], first_in_ram, layer in self.staged, turn, self._box)
        kernels.post(layer, routing.inputs, routing.experts, self._box)

    def collect(self, kernels: Kernels, routing: Routing, out: Tensor) -> None:
        kernels.await_reply(self._box, self.timeout)
        kernels.add_reply(routing.weights, self._box, out)

    def check(self) -> float:
        """Reads the device's notes. Gives the seconds that it has waited since the last call."""
        notes, before = self._box.notes.tolist(), self._waited
        self._waited, self.checked_at = notes[words.WAITED], time.monotonic()
        self.late, self.out_of_credit = bool(notes[words.LATE]), notes[words.CREDIT] <= 0
        return float(self._waited - before) / 1e9

    def await_leftovers(self) -> bool:
        """A cancelled pass may have left a letter, which must not be overwritten while it is read."""
        deadline = time.monotonic() + self.timeout
        while self._header[words.REPLIED] < self._header[words.POSTED]:
            if time.monotonic() > deadline:
                self.out_of_credit, self.checked_at = True, time.monotonic()
                return False
            time.sleep(0)
        return True
