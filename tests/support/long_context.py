"""Gives a tiny model the KV memory of a long context: arrays that grow, move, and overflow into RAM."""

from dataclasses import replace

from headrace.distributed import cluster, stage
from headrace.engine import loader
from headrace.kv_cache import manager, storage
from headrace.planner.kv_memory import KVSpec
from headrace.planner.memory import MemoryPlan

PAGE = 128


def overflow(monkeypatch, device_tokens):
    """Engines that are loaded from now on have room on the device for the KV entries of so many tokens."""
    fit, resident = loader.fit, KVSpec.resident

    def fit_with_overflow(*arguments):
        model, plan = fit(*arguments)
        plan = replace(plan, overflow=1, most_kept=None if plan.kept_bytes else 0)
        return model, replace(plan, pool_bytes=plan.pool_bytes + plan.footprint.kv.nbytes(1))

    def fewer(spec, rows, room, *, staged):
        limited = resident(spec, rows, min(room, spec.nbytes(device_tokens)), staged=staged)
        return spec.fixed if limited is None else limited

    for module in (loader, cluster, stage):
        monkeypatch.setattr(module, "fit", fit_with_overflow)
    monkeypatch.setattr(KVSpec, "resident", fewer)
    monkeypatch.setattr(MemoryPlan, "idle_tokens", device_tokens)
    monkeypatch.setattr(storage, "KV_PAGE", PAGE)
    monkeypatch.setattr(manager, "ROOM_TO_GROW", PAGE // 16)
