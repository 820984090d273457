"""How long a loaded engine will take over a prompt."""

from pathlib import Path

from headrace.calibration.rates import measure_disk_rate
from headrace.engine.engine import Engine
from headrace.planner.cost_model import CostModel, Prediction
from headrace.planner.kernel_costs import LayerCosts
from headrace.planner.machine import Machine


class Predictor:
    """Get the `machine` from `this_machine` before loading, while the GPU has room for a probe."""

    def __init__(self, engine: Engine, machine: Machine) -> None:
        tiers = engine.tiers
        mirrors = [Path(folder) for folder in tiers.read_by_drive][1:]
        disk = measure_disk_rate(engine.file, mirrors, tiers.disk_limit) if tiers.disk_bytes else None
        machine = machine.with_cpu_rates(engine.runner.workers.rates)
        self.machine = machine.with_rates(disk=disk).limited(tiers.link_limit)
        self._cost_model = CostModel(LayerCosts(engine.model, engine.backend, machine), self.machine)
        self._plan, self._ram_bytes = engine.plan, tiers.ram_bytes

    def __call__(self, tokens: int, past: int = 0) -> Prediction:
        """For so many new tokens, after `past` that are cached. Any thread may ask."""
        return self._cost_model(self._plan, self._ram_bytes, tokens, past)
