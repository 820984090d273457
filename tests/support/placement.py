"""A model whose experts outweigh its scratch, and ways to load it with few of them present."""

from collections import Counter
from unittest.mock import patch

import numpy as np

from headrace.config import Transport
from headrace.engine import loader
from headrace.formats.gguf import GgufFile
from headrace.kernels.backend import open_backend
from headrace.layers.blueprint import ModelOptions
from headrace.models.families import build
from headrace.planner.footprint import measure
from headrace.planner.memory import SHORT_PASS, Budget
from headrace.planner.passes import plan_pass
from headrace.progress import silent
from headrace.runner.logits import Logits
from support.twins import Type, planned, rewrite

LAYERS, EXPERTS, CHOSEN, WIDTH, HIDDEN = 3, 32, 3, 96, 1024
STORED_BYTES = 3 * WIDTH * HIDDEN // 32 * 34  # of one expert
DETERMINISTIC = Transport().with_lane(None, None, deterministic=True)


def write_heavy(tiny_gguf, out):
    random = np.random.default_rng(1)

    def weights(name, type, *shape):
        return planned(name, random.standard_normal(shape, np.float32) / shape[-1] ** 0.5, type)

    tensors = []
    for layer in range(LAYERS):
        tensors.append(weights(f"blk.{layer}.ffn_gate_inp.weight", Type.F32, EXPERTS, WIDTH))
        for name, shape in {"gate": (HIDDEN, WIDTH), "up": (HIDDEN, WIDTH), "down": (WIDTH, HIDDEN)}.items():
            tensors.append(weights(f"blk.{layer}.ffn_{name}_exps.weight", Type.Q8_0, EXPERTS, *shape))
    keys = {"qwen3moe.expert_count": EXPERTS, "qwen3moe.expert_feed_forward_length": HIDDEN}
    return rewrite(tiny_gguf, out, keys, add=tensors)


def load_with(model, device, share, context=512, ram=None, transport=DETERMINISTIC, **options):
    """With the least arena that works, plus room for a `share` of the experts. `device` may be a backend."""
    backend = open_backend(device) if isinstance(device, str) else device
    cache = ModelOptions(context, **options)
    with GgufFile(model) as file:
        needs = measure(build(file, cache), backend)
    least = needs.weights + needs.state(context) + plan_pass(needs, SHORT_PASS, 0).nbytes + 256
    budget = Budget("the test's arena", least + int(share * needs.expert_bytes))
    with patch.object(loader, "budgets", lambda *_: [budget]):
        return loader.load_engine(model, backend, cache, None, ram, silent, transport)


def present(engine):
    """(layer, expert) of all in the cache."""
    shelves = engine._walker.store.cache.shelves
    return {(layer, int(e)) for layer, shelf in enumerate(shelves) for e in np.flatnonzero(shelf.present)}


def watch_link(engine):
    """Counts how often each (layer, expert) crosses the link, from the file offsets of the copies."""
    link, crossings = engine._walker.store.link, Counter()
    send, size = link.send, STORED_BYTES // 3

    def spy(copies, notes=(), after=()):
        for tensor, start, nbytes, _ in copies:
            if "down" in tensor.name:
                layer = int(tensor.name.split(".")[1])
                crossings.update((layer, e) for e in range(start // size, (start + nbytes) // size))
        send(copies, notes, after)

    link.send = spy
    return crossings


def run(engine, *entries):
    out = Logits.empty(sum(entry.outputs for entry in entries), engine.vocabulary_size)
    for _ in engine._walker.walk(entries, out):
        pass
    return out.values


def random_ids(count, seed=0, vocabulary=400):
    return np.random.default_rng(seed).integers(0, vocabulary, count).tolist()
