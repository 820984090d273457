"""MoE routing: top-k selection, sorting tokens by expert, and summing the experts' outputs."""

import torch
import torch.nn.functional as F
from torch import Tensor

from headrace.kernels.operands import MIN_WEIGHT_SUM, NO_EXPERT, NO_INDEX, ExpertTiling, Gating, TileWindow
from headrace.kernels.reference.elementwise import precise, sigmoid, softplus


class MoEKernels:
    def route(
        self, logits: Tensor, gating: Gating, bias: Tensor | None, experts: Tensor, weights: Tensor
    ) -> None:
        """Writes each token's top-k experts, ascending, and their weights. `bias` affects only the selection.

        Ties go to the lower expert. NaN logits still select valid experts, with NaN weights.
        """
        logits = precise(logits, weights)
        scores = _scores(logits, gating)
        # Rank by logits where possible, since scores saturate.
        ranks = scores + bias if bias is not None else scores if gating.groups > 1 else logits
        ranks = ranks.nan_to_num(torch.finfo(ranks.dtype).min)
        if gating.groups > 1:
            by_group = ranks.view(len(ranks), gating.groups, -1)
            dropped = _ranked(by_group.topk(2).values.sum(-1))[:, gating.kept_groups :]
            by_group[torch.arange(len(ranks))[:, None], dropped] = -torch.inf
        best = _ranked(ranks)[:, : experts.shape[1]].sort().values
        experts.copy_(best)
        weights.copy_(_weights(scores.gather(1, best), gating))

    def route_by_id(
        self, logits: Tensor, gating: Gating, table: Tensor, ids: Tensor, experts: Tensor, weights: Tensor
    ) -> None:
        """Hash routing. `table` [vocabulary, 2, top_k] has each id's experts, ascending, and their counts."""
        listed, counts = table[ids].unbind(1)
        experts.copy_(listed)
        scores = _scores(precise(logits, weights), gating)
        weights.copy_(_weights(scores.gather(1, listed.long()) * counts, gating))

    def mask_padding(self, experts: Tensor, kv_indices: Tensor) -> None:
        """Routes the padding rows to no expert."""
        experts.masked_fill_(kv_indices[:, None] == NO_INDEX, NO_EXPERT)

    def sort(self, experts: Tensor, out: ExpertTiling) -> None:
        """Sorts the (token, expert) pairs of `experts` [tokens, top_k] into tiles, stably."""
        ordered, pairs = experts.flatten().sort(stable=True)
        ordered, pairs = ordered[ordered != NO_EXPERT], pairs[ordered != NO_EXPERT]
        counts = ordered.bincount(minlength=len(out.counts))
        tiles = -(-counts // out.tile_rows)
        out.counts.copy_(counts)
        out.first_tile.copy_(F.pad(tiles.cumsum(0), (1, 0)))
        out.expert_of_tile[: int(tiles.sum())] = torch.repeat_interleave(tiles)
        rank = torch.arange(len(pairs), device=pairs.device) - (counts.cumsum(0) - counts)[ordered]
        rows = out.first_tile[ordered] * out.tile_rows + rank
        out.token_of_row.fill_(-1)[rows] = (pairs // experts.shape[1]).int()
        out.row_of_pair.fill_(NO_INDEX).view(-1)[pairs] = rows.int()

    def combine(self, x: Tensor, weights: Tensor, window: TileWindow, out: Tensor) -> None:
        """Adds each row of the window, weighted, to its token in `out`. The first window zeroes `out`.

        A token's experts are added one by one in ascending order, so the sum does not depend on how the
        experts are divided into groups and windows.
        """
        if window.experts.start == window.skip == 0:
            out.zero_()
        tiles = tile_range(window)
        rows = window.tiling.row_of_pair - tiles.start * window.tiling.tile_rows
        inside = (rows >= 0) & (rows < len(tiles) * window.tiling.tile_rows)
        tokens, choices = inside.nonzero(as_tuple=True)
        out.index_add_(0, tokens, precise(x[rows[tokens, choices]], out) * weights[tokens, choices, None])


def tile_range(window: TileWindow) -> range:
    """The tiles that the window actually has."""
    first_tile = window.tiling.first_tile
    start = int(first_tile[window.experts.start]) + window.skip
    return range(start, min(start + window.tiles, int(first_tile[window.experts.stop])))


def _scores(logits: Tensor, gating: Gating) -> Tensor:
    if gating.scoring == "softmax":
        return logits.softmax(-1)
    return sigmoid(logits) if gating.scoring == "sigmoid" else softplus(logits).sqrt()


def _weights(scores: Tensor, gating: Gating) -> Tensor:
    total = scores.sum(-1, keepdim=True).clamp(min=MIN_WEIGHT_SUM) if gating.normalized else 1
    return scores / total * gating.scale


def _ranked(ranks: Tensor) -> Tensor:
    return ranks.argsort(dim=-1, descending=True, stable=True)
