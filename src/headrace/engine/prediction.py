"""How long a loaded engine will take over a prompt."""

from pathlib import Path

from headrace.calibration.rates import drives_rate
from headrace.engine.engine import Engine
from headrace.planner.forecast import Forecast, Prediction
from headrace.planner.machine import Machine
from headrace.planner.steps import Steps


class Predictor:
    """Get the `machine` from `this_machine` before loading, while the card has room for a probe."""

    def __init__(self, engine: Engine, machine: Machine) -> None:
        tiers = engine.tiers
        mirrors = [Path(folder) for folder in tiers.read_by_drive][1:]
        disk = drives_rate(engine.file, mirrors, tiers.disk_limit) if tiers.disk_bytes else None
        lane = engine.runner.workers.rates
        machine = machine.but(lane=lane.first, lane_further=lane.further) if lane else machine.without_lane()
        self.machine = machine.but(disk=disk).limited(tiers.link_limit)
        self._forecast = Forecast(Steps(engine.model, engine.backend, machine), self.machine)
        self._plan, self._room = engine.plan, tiers.ram_bytes

    def __call__(self, tokens: int, past: int = 0) -> Prediction:
        """For so many new tokens, after `past` that are cached. Any thread may ask."""
        return self._forecast(self._plan, self._room, tokens, past)
