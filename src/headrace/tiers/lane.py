"""The CPU lane: threads that compute some absent experts in RAM, while the card fetches the others."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor

from headrace.blocks.router import Routing
from headrace.errors import HeadraceError
from headrace.kernels import mailbox as words
from headrace.kernels.cpu.experts import attend
from headrace.kernels.cpu.team import Team
from headrace.kernels.reference import Kernels
from headrace.plan.prices import IDLE, Prices
from headrace.tiers.desk import Desk

PATIENCE = 5.0  # seconds that a reply may take


class Lane:
    """`owners` are those of each layer's slots, on the device. It takes nothing until it has `prices`."""

    def __init__(self, desk: Desk, owners: Tensor, threads: int) -> None:
        self.desk, self._box, self._header = desk, desk.box, desk.box.header.numpy()
        self._owners, self._passes, self._waited = owners, 0, 0
        self.team = self._team_of(threads)
        self.set_prices(IDLE)

    @property
    def computed(self) -> int:
        """Experts, since loading."""
        return int(self._header[words.ANSWERED])

    def set_prices(self, prices: Prices) -> None:
        """Graphs read them from the device, so they need no recording again."""
        self._box.notes[words.FIRST_PRICE], self._box.notes[words.NEXT_PRICE] = prices

    def set_threads(self, threads: int) -> None:
        self.team.close()
        self.team = self._team_of(threads)

    @contextmanager
    def attending(self) -> Iterator[None]:
        """For the length of a pass, which may have another inside it."""
        with self.team.at_work():
            self._await_leftovers()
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
        turn = self.desk.turns[layer : layer + 1]
        kernels.apportion(counts, self._owners[layer], self.desk.first_in_ram[layer], turn, self._box)
        kernels.post(layer, routing.inputs, routing.experts, self._box)

    def collect(self, kernels: Kernels, routing: Routing, out: Tensor) -> None:
        kernels.await_reply(self._box, PATIENCE)
        kernels.add_reply(routing.weights, self._box, out)

    def check(self) -> float:
        """Before a pass commits. Gives the seconds that the device has waited since the last call."""
        notes, before = self._box.notes.tolist(), self._waited
        self._waited = notes[words.WAITED]
        if notes[words.LATE]:
            raise _too_slow()
        return float(self._waited - before) / 1e9

    def _await_leftovers(self) -> None:
        """A cancelled pass may have left a letter, which must not be overwritten while it is read."""
        deadline = time.monotonic() + PATIENCE
        while self._header[words.REPLIED] < self._header[words.POSTED]:
            if time.monotonic() > deadline:
                raise _too_slow()
            time.sleep(0)

    def _team_of(self, threads: int) -> Team:
        return Team(threads, (attend().address, self.desk.address_for(self._header)), self.desk)


def _too_slow() -> HeadraceError:
    return HeadraceError(
        f"the CPU took over {PATIENCE:g} s for one layer's experts; if it is busy with other work, "
        "lower --threads, or use --cpu-share 0"
    )
