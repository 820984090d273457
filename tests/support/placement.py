"""A model whose experts outweigh its scratch, and ways to load it with few of them cached."""

from collections import Counter
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import torch

from headrace.config import EngineConfig, ModelConfig, OffloadConfig
from headrace.engine import loader
from headrace.formats.gguf import GgufFile
from headrace.kernels.backend import open_backend
from headrace.models.registry import build
from headrace.offload.expert_cache import ExpertCache
from headrace.planner.footprint import measure
from headrace.planner.memory import SHORT_PASS, Budget
from headrace.planner.workspace import plan_workspace
from headrace.progress import silent
from headrace.runner.allocation import Allocation
from headrace.runner.batch import BatchEntry
from support.gguf_edit import Type, planned, rewrite

LAYERS, EXPERTS, TOP_K, WIDTH, HIDDEN = 3, 32, 3, 96, 1024
STORED_BYTES = 3 * WIDTH * HIDDEN // 32 * 34  # of one expert
DETERMINISTIC = OffloadConfig(cpu_share=0)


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


def load_with(model, device, share, context=512, ram=None, offload=DETERMINISTIC, **options):
    """With the least arena that works, plus room for a `share` of the experts. `device` may be a backend."""
    backend = open_backend(device) if isinstance(device, str) else device
    config = ModelConfig(context, **options)
    with GgufFile(model) as file:
        footprint = measure(build(file, config), backend)
    least = (
        footprint.weights + footprint.state(context) + plan_workspace(footprint, SHORT_PASS, 0).nbytes + 256
    )
    budget = Budget("the test's arena", least + int(share * footprint.expert_bytes))
    with patch.object(loader, "budgets", lambda *_: [budget]):
        return loader.load_file(
            model, backend, EngineConfig(model=config, offload=replace(offload, ram=ram)), silent
        )


def cached_experts(engine):
    """(layer, expert) of all in the cache."""
    layers = engine.runner.arena.cache.layers
    return {(layer, int(e)) for layer, own in enumerate(layers) for e in np.flatnonzero(own.present)}


def watch_transfers(engine):
    """Counts how often each (layer, expert) is sent to the device, from the file offsets of the copies."""
    transfers, sent = engine.runner.streamer.transfers, Counter()
    send, size = transfers.send, STORED_BYTES // 3

    def spy(copies, updates=(), after=()):
        for tensor, start, nbytes, _ in copies:
            if "down" in tensor.name:
                layer = int(tensor.name.split(".")[1])
                sent.update((layer, e) for e in range(start // size, (start + nbytes) // size))
        send(copies, updates, after)

    transfers.send = spy
    return sent


class Forward:
    """A forward pass outside the scheduler, as an iterator over its layers. `values` are then its logits."""

    def __init__(self, engine, *entries):
        self._layers = self._run(engine, entries)
        self.close = self._layers.close

    def __iter__(self):
        return self._layers

    def __next__(self):
        return next(self._layers)

    def _run(self, engine, entries):
        allocation, handle = Allocation(engine.kv_cache, entries), engine.runner.forward(entries)
        try:
            with engine.using_threads():
                while handle.done < handle.layers:
                    handle.advance()
                    yield handle.done
                self.values = torch.from_numpy(handle.result().values)
            allocation.commit()
        finally:
            handle.cancel()
            allocation.release()


def run(engine, *entries):
    list(forward := Forward(engine, *entries))
    return forward.values


def let_the_device_fetch(engine, fetches=True):
    """The CPU device does not by default, since a file cut short would crash it."""
    streamer = engine.runner.streamer
    streamer.fetch = (streamer.fetch or streamer.fetch_kernels(engine.backend.kernels)) if fetches else None


def plan_for(engine, tokens):
    return engine.runner.plan([BatchEntry(None, [0] * tokens)])


def random_ids(count, seed=0, vocabulary=400):
    return np.random.default_rng(seed).integers(0, vocabulary, count).tolist()


def bare_cache(specs, pool):
    """An expert cache for layers of these sizes, which has no weights."""
    layouts = [SimpleNamespace(count=spec.count, copies_to_cache=lambda *_: []) for spec in specs]
    return ExpertCache(specs, layouts, pool, torch.device("cpu"))


def continue_from(session, sequence):
    session._sequence, session._tokens[:], session._logits = sequence, sequence.tokens, None
