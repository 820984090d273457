"""Passes recorded as CUDA graphs, for a model whose experts are all on the card.

With no link to wait for, a short pass takes the card less time than the host needs to launch it. Its size is
one of a few, its addresses follow from its size, and its positions and lengths are on the card.
"""

import torch

from headrace.engine.one_pass import Pass
from headrace.kernels.gpu import prefix


class Graphs:
    def __init__(self) -> None:
        self._by_tokens: dict[int, torch.cuda.CUDAGraph] = {}

    def record(self, current: Pass, layers: range) -> None:
        """Nothing is computed. The pass's table of addresses must be filled already."""
        graph, other = torch.cuda.CUDAGraph(), next(iter(self._by_tokens.values()), None)
        with torch.cuda.stream(torch.cuda.Stream()):
            graph.capture_begin(other.pool() if other else None, "thread_local")
            try:
                current.send_ahead(layers)
                for _ in current.layers(layers):
                    pass
            finally:
                graph.capture_end()
        self._by_tokens[current.plan.tokens] = graph

    def find(self, current: Pass) -> torch.cuda.CUDAGraph | None:
        """One sequence with no snapshot has one, unless the host must hand its past to cuDNN."""
        legs = current.pieces[0].batch.legs
        if len(current.pieces) > 1 or not legs.sole or any(prefix.key_blocks(legs.sole)):
            return None
        return self._by_tokens.get(current.plan.tokens)
