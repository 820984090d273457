"""The FLOPs that a model cannot do without. A multiply-add counts as two."""

import numpy as np

from headrace.kernels.backend import Backend
from headrace.models.model import Model
from headrace.planner.dry_run import DryRun, KernelCall

# For each recurrent kernel: the index of its state argument, and the FLOPs per state value and token.
RECURRENT_KERNELS = {"delta_rule": (4, 6), "channel_delta_rule": (3, 6), "scan": (3, 4)}


class FlopCounter:
    def __init__(self, model: Model, backend: Backend) -> None:
        dry_run, experts = DryRun(model, backend), [layer.experts for layer in model.layers]
        self._calls = [call for layer in model.layers for call in dry_run.calls(layer)]
        self._per_token = _linear_flops(self._calls)
        self._per_token += sum(2 * e.top_k * len(e.matrices) * e.width * e.hidden for e in experts)
        self._per_output = _linear_flops(dry_run.calls(None))

    def gemm_flops(self, tokens: int, outputs: int) -> int:
        """FLOPs of all multiplications by weights, with `outputs` rows of logits."""
        return tokens * self._per_token + outputs * self._per_output

    def mixer_flops(self, positions: range) -> int:
        """FLOPs of attention and recurrent updates."""
        return sum(mixer_flops(call, positions) for call in self._calls)


def mixer_flops(call: KernelCall, positions: range) -> int:
    """FLOPs of an attention or recurrent kernel over these positions; 0 for any other kernel."""
    name, arguments = call
    if name in RECURRENT_KERNELS:
        state, flops = RECURRENT_KERNELS[name]
        return int(flops * arguments[state].numel() * len(positions))
    if name == "select_blocks":
        return int(2 * arguments[0].numel() // arguments[2].block * keys_seen(call, positions))
    if name.startswith("attend"):
        q, out = arguments[0], arguments[0 if name == "attend_compressed" else -1]
        return int(2 * (q.numel() + out.numel()) * keys_seen(call, positions))
    return 0


def keys_seen(call: KernelCall, positions: range) -> int:
    """Count the keys that an attention or indexer kernel reads, over all queries at these positions."""
    (name, arguments), earlier = call, np.arange(positions.start, positions.stop)

    def within(window: int, chunked: bool = False) -> int:
        seen = earlier if not window else earlier % window if chunked else np.minimum(earlier, window - 1)
        return int(np.sum(seen + 1))

    if name == "select_blocks":
        return within(0)
    if name == "attend_sparse":
        return within(arguments[3].shape[-1])
    if name == "attend_compressed":
        entries, selected, _, params = arguments[3:7]
        limit = None if selected is None else selected.shape[1]
        compressed = int(((earlier + 1) // entries.block).clip(0, limit).sum()) if entries else 0
        return within(params.window) + compressed
    return within(arguments[-2].window, arguments[-2].chunked)


def _linear_flops(calls: list[KernelCall]) -> int:
    return sum(2 * args[0].shape[-1] * args[2].numel() for name, args in calls if name == "linear")
