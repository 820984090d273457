"""Test models with an MTP head, and scripted draft tokens."""

from contextlib import closing
from itertools import islice
from unittest.mock import patch

import numpy as np
import pytest
import torch

from headrace.spec_decode.policy import DraftPolicy
from support.gguf_edit import keys_of, planned, rewrite, values_of
from support.golden import golden

HEADED = ["qwen35moe", "qwen35", "qwen3next", "glm4moe", "glm4-moe-lite", "deepseek-v3"]


def with_head(name, out, *, plain_norms=False, alone=False):
    """A copy of the last attention layer, with its rows moved along. It may be `alone` in the file."""
    model, random = golden(name).path, np.random.default_rng(0)
    keys, values = keys_of(model), values_of(model)
    architecture = keys["general.architecture"]
    layers, width = keys[f"{architecture}.block_count"], keys[f"{architecture}.embedding_length"]
    like = max(layer for layer in range(layers) if f"blk.{layer}.attn_output.weight" in values)
    head = {
        tensor.removeprefix(f"blk.{like}."): np.roll(array, 1, 0)
        for tensor, array in values.items()
        if tensor.startswith(f"blk.{like}.")
    }
    head["nextn.eh_proj.weight"] = random.standard_normal((width, 2 * width), np.float32) / width**0.5
    for norm in ("enorm", "hnorm", "shared_head_norm"):
        head[f"nextn.{norm}.weight"] = random.uniform(0.5, 1.5, width).astype("f")
    tensors = {f"blk.{layers}.{tensor}": array for tensor, array in head.items()}
    if plain_norms:
        for norm in ("output_norm", f"blk.{layers}.nextn.shared_head_norm"):
            tensors[f"{norm}.weight"] = np.ones(width, "f")
    changes = {"block_count": layers + 1, "nextn_predict_layers": 1}
    if recurrent := keys.get(f"{architecture}.attention.recurrent_layers"):
        changes["attention.recurrent_layers"] = [*recurrent, False]
    trunk = [tensor for tensor in values if alone and tensor.startswith("blk.")]
    changes = {f"{architecture}.{key}": value for key, value in changes.items()}
    return rewrite(model, out, changes, [planned(*tensor) for tensor in tensors.items()], trunk)


def head_logits(engine, sequence, tokens):
    """After each of the tokens, which follow the sequence. A graph must give the same draft tokens."""
    head, rows = engine._parts.proposer.drafter, []
    compute, send = head._logits, head._write_inputs

    def spy(*arguments):
        rows.append((logits := compute(*arguments)).to("cpu", copy=True))
        return logits

    def forced(_, position, *place):
        send(tokens[position - len(sequence.tokens)], position, *place)

    def drafts(**changes):
        with (
            patch.multiple(head, _write_inputs=forced, **changes),
            closing(head.drafts(None, sequence, 0)) as found,
        ):
            return list(islice(found, len(tokens)))

    drafts(_logits=spy, _graph=None)
    probabilities, best = torch.stack(rows).softmax(1).max(1)
    assert drafts() == [(b, pytest.approx(p.item(), 1e-5)) for b, p in zip(best, probabilities, strict=True)]
    return torch.stack(rows)


def free_drafts(monkeypatch):
    """Draft tokens cost nothing, so that timing cannot affect which are verified."""
    monkeypatch.setattr(DraftPolicy, "tokens_in", lambda *_: 0)
    monkeypatch.setattr(DraftPolicy, "prices", lambda _, limit: [-count for count in range(1, limit + 1)])
    monkeypatch.setattr(DraftPolicy, "is_plain", False)


def foretell(engine, histories, wrong=lambda position: False):
    """Makes each step verify as many drafts as it may, taken from the history that the sequence begins."""

    def draft_tokens(draft, entry, limit):
        known = entry.sequence.tokens + entry.tokens
        history = next(history for history in histories if history[: len(known)] == known)
        positions = range(len(known), min(len(history), len(known) + limit))
        return [(history[position] + wrong(position)) % engine.vocabulary_size for position in positions]

    engine._parts.proposer._draft_tokens = draft_tokens
