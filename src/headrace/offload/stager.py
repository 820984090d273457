"""Staging for a device that fetches its own experts, when not all of them are pinned.

The device names the experts that a layer lacks, CPU threads copy them into the link's pinned buffers, and
the device fetches each as soon as it is there. So a decode step is still one CUDA graph.
"""

import statistics
import time
from collections.abc import Sequence
from itertools import cycle, islice

import numpy as np
import torch

from headrace.kernels import staging as words
from headrace.kernels.cpu.crew import Argument, Words
from headrace.kernels.cpu.staging import Layer, Part, Queue, stage_experts
from headrace.kernels.staging import SLICES, StagingQueue
from headrace.offload.link import Link
from headrace.offload.packing import Packing
from headrace.planner.footprint import Bank

TRIALS = 15  # requests, when the rate is timed


class Stager:
    """It shares the buffers with the link, which must be idle while a request is under way."""

    def __init__(
        self,
        link: Link,
        packings: Sequence[Packing],
        banks: Sequence[Bank],
        device: torch.device,
        timeout: float,
    ) -> None:
        self.layers = {n for n, packing in enumerate(packings) if not link.ram.are_pinned(packing.tensors)}
        self.buffer_bytes = link.staging.memory.nbytes
        self._packings, self._banks, most = packings, banks, max(bank.count for bank in banks)
        shared = (
            torch.zeros(size, dtype=torch.int64, pin_memory=device.type == "cuda")
            for size in (words.HEADER_WORDS, most, most)
        )
        header, experts, ready = shared
        progress = torch.zeros(2, dtype=torch.int64, device=device)
        self.queue = StagingQueue(header, experts, ready, progress, link.staging_address, timeout)
        self._header, self._ready = header.numpy(), ready.numpy()

        def layer(packing: Packing, bank: Bank) -> Words:
            parts = [
                Words(
                    Part[Argument](
                        torch.from_numpy(link.ram.host_addresses(tensor, bank.count)), nbytes, offset
                    )
                )
                for tensor, nbytes, offset in packing.parts
            ]
            return Words(Layer[Argument](bank.expert_bytes, len(parts), Words(parts)))

        done, buffer = torch.zeros(most, dtype=torch.int64), torch.from_numpy(link.staging.memory)
        self._record = Words(
            Queue[Argument](header, experts, ready, done, buffer, Words(map(layer, packings, banks)))
        )
        self.job = stage_experts().address, self._record.address  # for the threads that serve it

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
            bank = self._banks[layer]
            held = np.arange(first_in_ram[layer], bank.count)
            experts = random.permutation(held)[: min(bank.chosen, self.buffer_bytes // bank.expert_bytes)]
            self.queue.experts.numpy()[: len(experts)], self._ready[:] = experts, 0
            self._header[[words.LAYER, words.EXPERTS]] = layer, len(experts)
            start = time.perf_counter()
            self._header[words.TASKS_LEFT] = len(experts) * len(self._packings[layer].parts) * SLICES
            self.finish()
            rates.append(len(experts) * bank.expert_bytes / (time.perf_counter() - start))
        return statistics.median(rates)
