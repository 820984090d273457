"""The operations that a model cannot do without, a multiplication and an addition counting as two."""

from collections import Counter

import numpy as np

from headrace.kernels.backend import Backend
from headrace.models.model import Model
from headrace.planner.dry_run import Calls, DryRun


class FlopCounter:
    def __init__(self, model: Model, backend: Backend) -> None:
        rehearsal = DryRun(model, backend)
        calls = [call for layer in model.layers for call in rehearsal.calls(layer)]
        experts = [layer.experts for layer in model.layers]
        self._per_token = _products(calls) + sum(
            2 * e.top_k * len(e.matrices) * e.width * e.hidden for e in experts
        )
        self._per_output = _products(rehearsal.calls(None))
        self._per_step = 0
        self._per_key: Counter[tuple[int, bool]] = Counter()  # by the window, and whether it is chunked
        self._per_entry: Counter[tuple[int, int | None]] = (
            Counter()
        )  # by the block, and the most that are seen
        for name, arguments in calls:
            if name in ("attend", "attend_sliding_window"):
                q, *_, sight, out = arguments
                self._per_key[sight.window, sight.chunked] += 2 * (q.numel() + out.numel())
            elif name == "select_blocks":
                self._per_key[0, False] += 2 * arguments[0].numel() // arguments[2].block
            elif name == "attend_compressed":
                q, _, _, entries, chosen, _, sight, *_ = arguments
                self._per_key[sight.window, False] += 4 * q.numel()
                if entries:
                    self._per_entry[entries.block, None if chosen is None else chosen.shape[1]] += (
                        4 * q.numel()
                    )
            elif name == "attend_sparse":  # as many keys as a window has
                self._per_key[arguments[3].shape[1], False] += 2 * (
                    arguments[0].numel() + arguments[-1].numel()
                )
            elif name == "delta_rule":  # the state is read twice and written once
                self._per_step += 6 * arguments[4].numel()
            elif name == "channel_delta_rule":
                self._per_step += 6 * arguments[3].numel()
            elif name == "scan":
                self._per_step += 4 * arguments[3].numel()

    def gemm_flops(self, tokens: int, outputs: int) -> int:
        """With weights."""
        return tokens * self._per_token + outputs * self._per_output

    def mixer_flops(self, positions: range) -> int:
        """With the state that earlier tokens left."""
        attention = (per_key * keys_seen(positions, *sight) for sight, per_key in self._per_key.items())
        history = (per_entry * entries_seen(positions, *kind) for kind, per_entry in self._per_entry.items())
        return len(positions) * self._per_step + sum(attention) + sum(history)


def keys_seen(positions: range, window: int, chunked: bool) -> int:
    """By the queries at these positions, in all."""
    earlier = np.arange(positions.start, positions.stop)
    seen = earlier if not window else earlier % window if chunked else np.minimum(earlier, window - 1)
    return int(np.sum(seen + 1))


def entries_seen(positions: range, block: int, most: int | None) -> int:
    return int((np.arange(positions.start + 1, positions.stop + 1) // block).clip(0, most).sum())


def _products(calls: Calls) -> int:
    return sum(
        2 * arguments[0].shape[-1] * arguments[2].numel() for name, arguments in calls if name == "linear"
    )
