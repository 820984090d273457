"""Routing by a table of each token's experts. Only their weights depend on the text."""

import numpy as np
from torch import Tensor

from headrace.formats.types import Type
from headrace.kernels.operands import Gating
from headrace.layers.basic import Linear
from headrace.layers.blueprint import Blueprint
from headrace.layers.experts import Experts
from headrace.layers.ops import Batch, Ops
from headrace.layers.router import Routing
from headrace.layers.weights import Vector


class HashRouter:
    def __init__(self, source: Blueprint, experts: Experts, gating: Gating, words: int) -> None:
        chosen = experts.chosen
        stored = source.tensor("ffn_gate_tid2eid.weight", words, chosen, types=(Type.I32,))

        def table() -> np.ndarray:
            listed = np.sort(stored.bytes.view(np.int32).reshape(words, chosen))
            if listed.min() < 0 or listed.max() >= experts.count:
                source.refuse(f"tensor {stored.name} names an expert that is not among the {experts.count}")
            rows = np.stack([listed, np.ones_like(listed)], 1)
            for word in np.flatnonzero((listed[:, 1:] == listed[:, :-1]).any(1)):
                rows[word] = _without_repeats(listed[word])
            return rows.ravel().astype(np.float32)

        self.gating, self.table = gating, source.computed(Vector(2 * words * chosen, table))
        self.logits = Linear.load(source, "ffn_gate_inp", experts.count, experts.width)

    def __call__(self, ops: Ops, x: Tensor, batch: Batch, out: Routing) -> None:
        table = ops[self.table].view(-1, 2, out.experts.shape[1])
        ops.kernels.route_by_id(self.logits(ops, x), self.gating, table, batch.ids, out.experts, out.weights)


def _without_repeats(listed: np.ndarray) -> np.ndarray:
    """Distinct experts, as the engine needs, and how often each counts. A pruned model may list one twice."""
    counts = np.bincount(listed, minlength=len(listed))
    experts = np.sort(np.argsort(counts == 0, kind="stable")[: len(listed)])
    return np.stack([experts, counts[experts]])
