"""What `headrace plan` adds for several devices: each way to split the model, and which is chosen."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

import torch

from headrace.bench.plan_report import Hardware
from headrace.config import EngineConfig
from headrace.distributed.connection import Connection
from headrace.distributed.devices import describe
from headrace.distributed.protocol import Identity
from headrace.errors import HeadraceError
from headrace.formats.gguf import GgufFile
from headrace.kernels.backend import open_backend
from headrace.models.registry import build
from headrace.offload.budgets import estimated_budgets, ram_budget
from headrace.planner.datasheets import parse_gpu
from headrace.planner.split_choice import Candidate, choose_split
from headrace.planner.split_costs import Device


def split_report(
    file: GgufFile, config: EngineConfig, local: Sequence[Hardware], lengths: Sequence[int], depth: int
) -> list[dict[str, Any]]:
    """Returns the `splits` of `plan --json`. `local` has each of this machine's devices."""
    devices = [_device(name, own) for name, own in zip(config.device_names, local, strict=True)]
    if config.split.workers and not file.has_weights:
        raise HeadraceError("--rpc needs the model's file, to compare it with the workers'")
    for address in config.split.workers:
        with closing(Connection(address, Identity.of(file))) as connection:
            devices.append(connection.device())
    model = build(file, replace(config.model, slots=max(1, config.model.slots)))
    best, candidates = choose_split(model, devices, config.split, open_backend("cpu"))
    return [{"chosen": own is best, **_row(own, devices, lengths, depth)} for own in candidates]


def _device(name: str, hardware: Hardware) -> Device:
    offload = hardware.offload
    if not hardware.gpu:
        found = describe(name, open_backend(hardware.device, hardware.products), offload)
        return replace(found, machine=hardware.machine)
    ram = ram_budget(torch.device("cuda"), None).weights if offload.ram is None else offload.ram
    return Device(name, hardware.machine, estimated_budgets(parse_gpu(hardware.gpu), offload.vram, 0), ram)


def _row(own: Candidate, devices: Sequence[Device], lengths: Sequence[int], depth: int) -> dict[str, Any]:
    row: dict[str, Any] = {
        "mode": own.split.mode,
        "description": own.description,
        "problem": own.problem or None,
    }
    if not own.costs:
        return row
    further = [index for index in own.costs.parts if index and own.is_used(1)]
    return row | {
        "prompts": [{"tokens": n, "tokens_per_s": n / own.seconds(n, depth)} for n in sorted(set(lengths))],
        "tokens_per_s": 1 / own.seconds(1, depth),
        "per_token": {devices[n].name: own.costs.traffic(n, 1)._asdict() for n in further},
    }
