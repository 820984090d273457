"""How long a loaded engine will take over a prompt or a reply."""

import math
from pathlib import Path

from headrace.calibration.rates import measure_disk_rate
from headrace.engine.engine import Engine
from headrace.planner.cost_model import CostModel
from headrace.planner.kernel_costs import LayerCosts
from headrace.planner.machine import Machine


def cost_model_of(engine: Engine, machine: Machine) -> CostModel:
    """Get the `machine` from `this_machine` before loading, while the GPU has room for a probe.

    Any thread may use the result. Of a model that is split, it covers only the first device's layers.
    """
    tiers, unpinned = engine.runner.tiers, engine.runner.streamer.transfers.ram.pinning.unpinned
    mirrors = [Path(folder) for folder in tiers.read_by_drive][1:]
    disk = measure_disk_rate(engine.file, mirrors, tiers.disk_limit) if tiers.disk_bytes else None
    machine, workers = machine.with_rates(disk=disk).limited(tiers.link_limit), engine.runner.workers
    if not workers.share:  # a fixed share is never timed, so it keeps the profile's rates
        machine = machine.with_cpu_rates(workers.rates)
    pinned = tiers.ram_bytes - unpinned if unpinned else math.inf
    costs = LayerCosts(engine.runner.model, engine.backend, machine)
    return CostModel(costs, machine, engine.plan, tiers.ram_bytes, pinned, workers.share)
