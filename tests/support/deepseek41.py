"""A tiny DeepSeek-V4.1 in float64, since transformers has none. It draws each weight as it first needs it.

Everything is dense and masked, and shares no code with the engine. `pytest -m recent` holds it to llama.cpp.
"""

import math

import numpy as np
import torch
import torch.nn.functional as F

from support.routing import biased_tie_loss, index_tie_loss, untied

WIDTH, STREAMS, HEADS, HEAD, ROTATED, RANK, GROUPS, GROUP_RANK, WINDOW = 96, 4, 6, 128, 24, 160, 2, 32, 21
EXPERTS, TOP_K, HIDDEN, ROUTED_SCALE, EPSILON, SINKHORN_ITERATIONS = 7, 3, 32, 1.8, 1e-3, 5
INDEX_HEADS, INDEX_HEAD, INDEX_TOP_K, CANDIDATE_BLOCKS, BLOCK = 12, 64, 10, 6, 4
RATIOS, KV_LAYERS, INDEXER_LAYERS, CANDIDATE_LAYER = [0, 2, 2, 1, 1], [1, 3], [1, 3, 4], 3
ENGRAM_LAYERS, MAX_NGRAM, NGRAM_HEAD, PADDING = [1, 3], 3, 32, 2
BUCKETS, MULTIPLIERS = [23, 29, 31, 37, 41, 43, 47, 53], [3**33, 5**23, 7**19, 11**15, 13**14, 17**13]
WINDOW_BASE, COMPRESSED_BASE, YARN_FACTOR, TRAINED = 700.0, 5000.0, 8.0, 512


def keys(vocabulary_size):
    attention = {
        **{
            "head_count": HEADS,
            "head_count_kv": 1,
            "key_length": HEAD,
            "value_length": HEAD,
            "q_lora_rank": RANK,
        },
        **{"output_group_count": GROUPS, "output_lora_rank": GROUP_RANK, "layer_norm_rms_epsilon": EPSILON},
        **{"sliding_window": WINDOW, "compress_ratios": RATIOS, "compress_rope_freq_base": COMPRESSED_BASE},
        **{
            "kv_source_layers": KV_LAYERS,
            "indexer.source_layers": INDEXER_LAYERS,
            "indexer.top_k": INDEX_TOP_K,
        },
        **{"indexer.head_count": INDEX_HEADS, "indexer.key_length": INDEX_HEAD},
        "indexer.candidate_source_layer": np.int32(CANDIDATE_LAYER),
        **{"indexer.candidate_top_k_blocks": CANDIDATE_BLOCKS, "indexer.candidate_block_size": BLOCK},
    }
    hashing = {"layer_multipliers": MULTIPLIERS, "head_vocab_sizes": BUCKETS}
    hashing["head_offsets"] = np.cumsum(BUCKETS) - BUCKETS
    every = {
        **{
            "block_count": len(RATIOS),
            "context_length": 4096,
            "embedding_length": WIDTH,
            "hash_layer_count": 0,
        },
        **{f"attention.{key}": value for key, value in attention.items()},
        **{"rope.dimension_count": ROTATED, "rope.freq_base": WINDOW_BASE, "rope.scaling.type": "yarn"},
        **{"rope.scaling.factor": YARN_FACTOR, "rope.scaling.original_context_length": TRAINED},
        **{"expert_count": EXPERTS, "expert_used_count": TOP_K, "expert_feed_forward_length": HIDDEN},
        **{"expert_shared_count": 1, "expert_weights_scale": ROUTED_SCALE, "expert_weights_norm": True},
        **{
            "expert_gating_func": 4,
            "swiglu_clamp_exp": [10.0] * len(RATIOS),
            "hyper_connection.count": STREAMS,
        },
        **{"hyper_connection.sinkhorn_iterations": SINKHORN_ITERATIONS, "hyper_connection.epsilon": EPSILON},
        **{"ple.layers": ENGRAM_LAYERS, "ple.ngram_size": MAX_NGRAM, "ple.heads_per_ngram": 2},
        **{f"ple.{key}": list(np.array(values, np.uint64)) for key, values in hashing.items()},
        **{"embedding_length_per_layer_input": NGRAM_HEAD, "engram.pad_token_id": PADDING},
        "engram.token_map": list(map(token_map, range(vocabulary_size))),
    }
    return {f"deepseek41.{key}": value for key, value in every.items()}


def token_map(token):
    return 7 * token % 200


class Reference:
    def __init__(self):
        self.tensors, self.layer, self.random = {}, None, torch.Generator().manual_seed(0)

    def logits(self, ids, vocabulary_size):
        x = self.sample("token_embd.weight", vocabulary_size, WIDTH, std=0.8)[ids][:, None].expand(
            -1, STREAMS, -1
        )
        table = self.sample("per_layer_token_embd.weight", sum(BUCKETS), NGRAM_HEAD, std=1)
        self.pre = torch.eye(STREAMS).double()[[0] * len(ids)]
        for self.layer in range(len(RATIOS)):
            if self.layer in ENGRAM_LAYERS:
                x = x + self.engram(
                    x, table[ngram_rows(ids.tolist(), ENGRAM_LAYERS.index(self.layer))].flatten(1)
                )
            x = self.branch(self.branch(x, "attn", self.attention), "ffn", self.experts)
        self.layer = None
        return self.linear(
            "output", self.norm("output_norm", torch.einsum("ts,tsw->tw", self.pre, x)), vocabulary_size
        )

    def sample(self, name, *shape, std, mean=0):
        values = mean + std * (3 * torch.randn(shape, generator=self.random)).round() / 3
        return self.record(name, values.bfloat16().double())

    def record(self, name, values):
        self.tensors[name if self.layer is None else f"blk.{self.layer}.{name}"] = values.float().numpy()
        return values

    def matrix(self, name, *shape, gain=1.0):
        return self.sample(f"{name}.weight", *shape, std=gain * shape[-1] ** -0.5)

    def linear(self, name, x, rows, gain=1.0):
        return x @ self.matrix(name, rows, x.shape[-1], gain=gain).T

    def norm(self, name, x):
        return rms_norm(x) * self.sample(f"{name}.weight", x.shape[-1], std=0.3, mean=1)

    def engram(self, x, rows):
        both = self.linear("engram_kv", rows, (STREAMS + 1) * WIDTH).unflatten(1, (-1, WIDTH))
        weight = self.sample("engram_gate.weight", STREAMS, WIDTH, std=0.3, mean=1)
        match = (rms_norm(x) * weight * rms_norm(both[:, :-1])).sum(-1, keepdim=True) / WIDTH**0.5
        return (match.sign() * match.abs().sqrt()).sigmoid() * both[:, -1:]

    def branch(self, x, name, function):
        sizes = torch.tensor([STREAMS, STREAMS, STREAMS**2])
        logits = self.linear(f"hc_{name}_fn", rms_norm(x.flatten(1)), sum(sizes))
        logits *= self.sample(f"hc_{name}_scale.weight", 3, std=0.3, mean=0.7).repeat_interleave(sizes)
        before, after, mixing = (logits + self.sample(f"hc_{name}_base.weight", sum(sizes), std=1)).split(
            sizes.tolist(), 1
        )
        mixing = mixing.unflatten(1, (STREAMS, STREAMS)).softmax(2) + EPSILON
        for turn in range(2 * SINKHORN_ITERATIONS - 1):
            mixing = mixing / (mixing.sum(1 + turn % 2, keepdim=True) + EPSILON)
        out = function(self.norm(f"{name}_norm", torch.einsum("ts,tsw->tw", self.pre, x)))
        self.pre = before.sigmoid() + EPSILON
        return mixing.mT @ x + 2 * after.sigmoid()[..., None] * out[:, None]

    def attention(self, x):
        ratio, positions = RATIOS[self.layer], torch.arange(len(x))
        q_latent = self.norm("attn_q_a_norm", self.linear("attn_q_a", x, RANK))
        q = rotated(
            self.linear("attn_q_b", q_latent, HEADS * HEAD).unflatten(1, (HEADS, HEAD)), positions, ratio
        )
        k = rotated(self.norm("attn_kv_a_norm", self.linear("attn_kv", x, HEAD)), positions, ratio)
        seen = (positions <= positions[:, None]) & (positions > positions[:, None] - WINDOW)
        if self.layer in KV_LAYERS:
            self.compress(x, ratio)
        if self.layer in INDEXER_LAYERS:
            self.select(x, q_latent, ratio)
        if ratio:
            k, seen = torch.cat([k, self.entries]), torch.cat([seen, self.selected], 1)
        scores = (q @ k.T / HEAD**0.5).masked_fill(~seen[:, None], -torch.inf)
        sinks = self.sample("attn_sinks.weight", HEADS, std=1, mean=2).expand(len(x), -1)[..., None]
        mixed = rotated(torch.cat([scores, sinks], 2).softmax(2)[..., :-1] @ k, -positions, ratio)
        by_group = self.matrix("attn_output_a", GROUPS * GROUP_RANK, HEADS // GROUPS * HEAD)
        grouped = torch.einsum(
            "tgi,goi->tgo", mixed.view(len(x), GROUPS, -1), by_group.unflatten(0, (GROUPS, -1))
        )
        return self.linear("attn_output_b", grouped.flatten(1), WIDTH, gain=2)

    def compress(self, x, ratio):
        blocks, starts = x.unflatten(0, (-1, ratio)), torch.arange(0, len(x), ratio)
        gates = self.linear("attn_compressor_gate", blocks, HEAD).softmax(1) if ratio > 1 else 1
        entries = self.norm(
            "attn_compressor_norm", (gates * self.linear("attn_compressor_kv", blocks, HEAD)).sum(1)
        )
        index_keys = self.norm("indexer.k_norm", self.linear("indexer.attn_k", entries, INDEX_HEAD))
        self.entries, self.index_keys = rotated(entries, starts, ratio), rotated(index_keys, starts, ratio)

    def select(self, x, q_latent, ratio):
        positions, entry = torch.arange(len(x)), torch.arange(len(self.entries))
        finished = (positions[:, None] + 1) // ratio
        allowed = (entry < finished) & (self.candidates if self.layer > CANDIDATE_LAYER else True)
        weights = self.linear("indexer.proj", x, INDEX_HEADS, gain=3) / (INDEX_HEADS * INDEX_HEAD) ** 0.5

        def scores_and_peaks(weight):
            q = rotated((q_latent @ weight.T).unflatten(1, (INDEX_HEADS, -1)), positions, ratio)
            scores = (
                ((q @ self.index_keys.T).relu() * weights[..., None]).sum(1).masked_fill(~allowed, -torch.inf)
            )
            pinned = scores.masked_fill(entry == finished - 1, 1e4)
            return scores, F.max_pool1d(pinned, BLOCK, ceil_mode=True)

        def tie_loss(weight):
            scores, peaks = scores_and_peaks(weight)
            return index_tie_loss(scores, INDEX_TOP_K) + (
                self.layer == CANDIDATE_LAYER and index_tie_loss(peaks, CANDIDATE_BLOCKS)
            )

        weight = untied(self.matrix("indexer.attn_q_b", INDEX_HEADS * INDEX_HEAD, RANK), tie_loss)
        scores, peaks = scores_and_peaks(self.record("indexer.attn_q_b.weight", weight))
        self.selected = best(scores, INDEX_TOP_K) & allowed
        if self.layer == CANDIDATE_LAYER:
            self.candidates = best(peaks, CANDIDATE_BLOCKS)[:, entry // BLOCK]

    def experts(self, x):
        bias = self.sample("exp_probs_b.bias", EXPERTS, std=0.15)
        router = untied(
            self.matrix("ffn_gate_inp", EXPERTS, WIDTH),
            lambda weight: biased_tie_loss(x @ weight.T, root_softplus, bias, TOP_K),
        )
        scores = root_softplus(x @ self.record("ffn_gate_inp.weight", router).T)
        weights = F.normalize(scores * best(scores + bias, TOP_K), p=1) * ROUTED_SCALE
        return (weights.T[..., None] * self.ffn(x, "exps", EXPERTS)).sum(0) + self.ffn(x, "shexp")

    def ffn(self, x, kind, *count):
        gate, up = (
            x @ self.matrix(f"ffn_{part}_{kind}", *count, HIDDEN, WIDTH, gain=5).mT for part in ("gate", "up")
        )
        hidden = F.silu(gate.clamp(max=10)) * up.clamp(-10, 10)
        return hidden @ self.matrix(f"ffn_down_{kind}", *count, WIDTH, HIDDEN, gain=0.02).mT


def rms_norm(x):
    return x / (x.square().mean(-1, keepdim=True) + EPSILON).sqrt()


def root_softplus(x):
    return F.softplus(x).sqrt()


def best(scores, count):
    return torch.zeros_like(scores, dtype=torch.bool).scatter(1, scores.topk(count).indices, True)


def rotated(x, positions, compressed):
    """YaRN slows the pairs that turn less than once in the trained context, and none that turn 32 times."""
    pair, base = torch.arange(ROTATED // 2).double(), COMPRESSED_BASE if compressed else WINDOW_BASE
    fast, slow = (ROTATED / 2 * math.log(TRAINED / (turns * 2 * math.pi), base) for turns in (32, 1))
    slowed = ((pair - math.floor(fast)) / (math.ceil(slow) - math.floor(fast))).clamp(0, 1) * bool(compressed)
    angles = (
        positions.view(-1, *[1] * (x.dim() - 1))
        * base ** (-2 * pair / ROTATED)
        * (1 - slowed + slowed / YARN_FACTOR)
    )
    end = torch.complex(x[..., -ROTATED::2], x[..., 1 - ROTATED :: 2]) * (1j * angles).exp()
    return torch.cat([x[..., :-ROTATED], torch.view_as_real(end).flatten(-2)], -1)


def ngram_rows(ids, part):
    text, rows = list(map(token_map, [PADDING] * MAX_NGRAM + ids)), []
    multipliers, heads = MULTIPLIERS[MAX_NGRAM * part :], range(4 * part, 4 * part + 4)
    for at in range(MAX_NGRAM, len(text)):
        pair = text[at] * multipliers[0] ^ text[at - 1] * multipliers[1]
        hashes = [pair] * 2 + [pair ^ text[at - 2] * multipliers[2]] * 2
        rows.append(
            [sum(BUCKETS[:head]) + hash % BUCKETS[head] for head, hash in zip(heads, hashes, strict=True)]
        )
    return torch.tensor(rows)
