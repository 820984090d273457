"""Staging for a device that fetches its own experts, when not all of them are pinned.

The device names the experts that a layer lacks, CPU threads copy them into the staging buffers, and
the device fetches each as soon as it is there. So a decode step is still one CUDA graph.
"""

import statistics
import time
from collections.abc import Sequence
from itertools import cycle, islice

import numpy as np
import torch

from headrace.kernels import staging as words
from headrace.kernels.cpu.launcher import Argument, Arguments
from headrace.kernels.cpu.staging import Layer, Part, Queue, stage_experts
from headrace.kernels.staging import SLICES, StagingQueue
from headrace.offload.expert_cache import ExpertCache, ExpertLayout
from headrace.offload.transfer import TransferQueue
from headrace.platforms.cuda import kernel_timeout

TRIALS, TRIAL_EXPERTS = 15, 8  # requests and their size, when the rate is timed


class Stager:
    """It shares the buffers with the transfer queue, which must be idle while a request is under way."""

    def __init__(self, transfers: TransferQueue, cache: ExpertCache, device: torch.device) -> None:
        self._layouts, self._expert_bytes = [own.layout for own in cache.layers], cache.expert_bytes.tolist()
        ram, most = transfers.ram, max(layout.count for layout in self._layouts)
        self.layers = {
            n for n, own in enumerate(self._layouts) if not ram.are_pinned(p.tensor for p in own.parts)
        }
        self.buffer_bytes = transfers.staging.memory.nbytes
        shared = (
            torch.zeros(size, dtype=torch.int64, pin_memory=device.type == "cuda")
            for size in (words.HEADER_WORDS, most, most)
        )
        header, experts, ready = shared
        progress = torch.zeros(2, dtype=torch.int64, device=device)
        self.queue = StagingQueue(
            header, experts, ready, progress, transfers.staging_address, kernel_timeout(device)
        )
        self._header, self._ready = header.numpy(), ready.numpy()

        def layer(layout: ExpertLayout, expert_bytes: int) -> Arguments:
            parts = [
                Arguments(
                    Part[Argument](torch.from_numpy(ram.host_addresses(tensor, layout.count)), nbytes, offset)
                )
                for tensor, nbytes, offset in layout.parts
            ]
            return Arguments(Layer[Argument](expert_bytes, len(parts), Arguments(parts)))

        done, buffer = torch.zeros(most, dtype=torch.int64), torch.from_numpy(transfers.staging.memory)
        layers = Arguments(map(layer, self._layouts, self._expert_bytes))
        self._record = Arguments(Queue[Argument](header, experts, ready, done, buffer, layers))
        self.staging_routine = stage_experts().address, self._record.address  # for the threads that serve it

    @property
    def timed_out(self) -> bool:
        """Whether the device has given up waiting, and so fetched bytes that are not an expert's."""
        return bool(self._header[words.TIMED_OUT])

    def finish(self) -> None:
        """Once the device is idle. A pass that failed may have left a request, which this completes."""
        while not self._ready[: self._header[words.EXPERTS]].all():
            stage_experts().call(self._record.address)
        if self.timed_out:
            self._header[words.TIMED_OUT] = 0
            self.queue.progress.zero_()

    def measure(self, first_in_ram: Sequence[int]) -> float:
        """Bytes a second, between passes and with its threads at work."""
        random, rates = np.random.default_rng(), []
        for layer in islice(cycle(self.layers), TRIALS):
            layout, nbytes = self._layouts[layer], self._expert_bytes[layer]
            held = np.arange(first_in_ram[layer], layout.count)
            experts = random.permutation(held)[: min(TRIAL_EXPERTS, self.buffer_bytes // nbytes)]
            self.queue.experts.numpy()[: len(experts)], self._ready[:] = experts, 0
            self._header[[words.LAYER, words.EXPERTS]] = layer, len(experts)
            start = time.perf_counter()
            self._header[words.TASKS_LEFT] = len(experts) * len(layout.parts) * SLICES
            self.finish()
            rates.append(len(experts) * nbytes / (time.perf_counter() - start))
        return float(statistics.median(rates))
