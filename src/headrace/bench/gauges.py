"""What a benchmark reads besides the clock: the least and the planned time, and the memory in use."""

from collections.abc import Callable

import psutil
import pynvml
import torch

from headrace.bench.workloads import Workload
from headrace.calibration.probe import this_machine
from headrace.calibration.rates import measure_rates
from headrace.engine.engine import Engine
from headrace.engine.prediction import Predictor
from headrace.kernels.backend import find_device
from headrace.offload.budgets import nvml_handle
from headrace.planner.arithmetic import Arithmetic


class Gauges:
    """Made before the model loads, while the card is idle and empty."""

    def __init__(self, device: str) -> None:
        self._device = find_device(device)
        self._others = self._card_bytes() if self._device.type == "cuda" else 0
        self.rates = measure_rates(self._device)
        self._machine = this_machine(self._device).but(link=self.rates.link)

    def memory(self) -> int:
        """What the card's use has grown by, as the driver counts; on a CPU, the resident memory."""
        if self._device.type == "cpu":
            return int(psutil.Process().memory_info().rss)
        return self._card_bytes() - self._others

    def floor(self, engine: Engine, workload: Workload, expert_bytes: int) -> float:
        """Seconds: the link's time or the arithmetic's, whichever is longer."""
        arithmetic, rates = Arithmetic(engine.model, engine.backend), self.rates
        positions = range(workload.depth, workload.context)
        products = arithmetic.products(len(positions), outputs=bool(workload.prompt) + workload.generated)
        computing = products / (rates.integers if engine.backend.integers else rates.floats)
        return max(expert_bytes / rates.link, computing + arithmetic.mixing(positions) / rates.floats)

    def planner(self, engine: Engine) -> Callable[[Workload], float]:
        """The seconds that the planner gives a test; 0 if it generates, which is not predicted."""
        predict = Predictor(engine, self._machine)
        return lambda test: 0 if test.generated else predict(test.prompt, test.depth).seconds

    def _card_bytes(self) -> int:
        try:
            return int(pynvml.nvmlDeviceGetMemoryInfo(nvml_handle(self._device)).used)
        except pynvml.NVMLError:  # then the context itself goes uncounted
            free, total = torch.cuda.mem_get_info(self._device)
            return total - free
