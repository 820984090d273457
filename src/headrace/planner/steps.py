"""What each layer of a pass asks of the device and the host, wherever its experts come from."""

import math
from functools import lru_cache

from headrace.formats.types import Type
from headrace.kernels.backend import Backend
from headrace.kernels.operands import FLOAT_TYPES
from headrace.models.model import Model
from headrace.planner.footprint import Bank
from headrace.planner.machine import Machine
from headrace.planner.passes import PIECE_TOKENS, PassPlan, expands, most_tiles, tile_rows
from headrace.planner.rehearsal import Calls, Rehearsal
from headrace.planner.tally import Tally


def routed_share(bank: Bank, tokens: float) -> float:
    """Of a layer's experts, how many some token chooses.

    Routing is uneven. Taking an expert's chance with each token to follow Beta(1, b), about an exponential,
    is exact for one token and for a dense layer.
    """
    chance = bank.chosen / bank.count
    return tokens * chance / (tokens * chance + 1 - chance)


def busy_tiles(bank: Bank, tokens: int) -> float:
    """How many tiles the layer's pairs can be expected to take, with the same unevenness."""
    rows, mean = tile_rows(bank, tokens), tokens * bank.chosen / bank.count
    if bank.chosen == bank.count:
        return bank.count * math.ceil(tokens / rows)
    return bank.count * min(mean, routed_share(bank, tokens) / (1 - (mean / (1 + mean)) ** rows))


class Steps:
    def __init__(self, model: Model, backend: Backend, machine: Machine) -> None:
        rehearsal = Rehearsal(model, backend)
        self.likes = rehearsal.likes
        self.model, self.backend, self._machine = model, backend, machine
        self._calls = {index: rehearsal.calls(model.layers[index]) for index in rehearsal.distinct_layers}
        self.mixer = lru_cache(maxsize=256)(self._mixer)
        self.head = self._tally(rehearsal.calls(None), range(1))

    def _mixer(self, layer: int, positions: range) -> Tally:
        """All of the layer but its routed experts."""
        return self._tally(self._calls[layer], positions)

    def experts(self, layer: int, bank: Bank, plan: PassPlan, groups: float) -> Tally:
        """The routed experts, in so many groups."""
        tally, experts = Tally(self._machine, self.backend), self.model.layers[layer].experts
        tokens, layouts = plan.tokens, [weight.layout for weight in experts.matrices]
        pairs, used = tokens * bank.chosen, bank.count * routed_share(bank, tokens)
        tiles, rows = busy_tiles(bank, tokens), tile_rows(bank, tokens)
        tally.sort(pairs, bank.count)
        if expands(bank, tokens):
            for layout in layouts:
                tally.expand(layout, used, groups)
            plain = Type.I8 if bank.rounded_bytes else FLOAT_TYPES[self.backend.dtype]
            layouts = [layout._replace(type=plain) for layout in layouts]

        # The host launches windows for the worst routing, and most of them find nothing to do.
        window = plan.window_tiles(bank)
        busy = max(groups, tiles / window + groups / 2 * (tiles > window))
        worst = groups * max(1, most_tiles(bank, tokens, math.ceil(bank.count / groups)) / window)
        tally.launch(3 * max(0, worst - busy))
        if layouts[0].type is Type.I8:  # inputs and hidden values are rounded
            tally.launch(1 + max(worst, busy), 3 * (tokens * experts.width + tiles * rows * experts.hidden))
        tally.experts(layouts, used, (tokens, bank.chosen), tiles, rows, busy)
        tally.combine(experts.width, tokens, pairs, busy)
        return tally

    def _tally(self, calls: Calls, positions: range) -> Tally:
        tally = Tally(self._machine, self.backend)
        for first in range(0, len(positions), PIECE_TOKENS):
            piece = positions[first : first + PIECE_TOKENS]
            for name, arguments in calls:
                tally.call(name, arguments, piece)
        return tally
