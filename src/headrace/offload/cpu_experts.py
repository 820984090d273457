"""Computes some missed experts on the CPU, where they lie in RAM, while the device fetches the others.

Kernels post requests to a task queue in pinned memory and native threads reply, so the host is never asked.
"""

import math
import statistics
import time
from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from itertools import cycle, islice
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from headrace.formats.gguf import StoredTensor
from headrace.kernels import task_queue as words
from headrace.kernels.cpu.experts import ExpertLayer, Projection, gate_up, serve_request
from headrace.kernels.cpu.int8 import AS_FLOAT16, InputFormat, quantize_row
from headrace.kernels.cpu.launcher import Argument, Arguments
from headrace.kernels.cpu.microkernels import task_rows, tile_kernels
from headrace.kernels.cpu.thread_pool import ThreadPool
from headrace.kernels.operands import MAX_GEMV_TOKENS
from headrace.kernels.quant import QUANT_FORMATS
from headrace.kernels.reference import Kernels
from headrace.kernels.task_queue import TaskQueue
from headrace.layers.linear import Linear
from headrace.layers.moe import Experts, Routing
from headrace.layers.weights import Vector
from headrace.models.model import Model
from headrace.offload.pinning import Pinner, anonymous_memory
from headrace.offload.transfer import Readback
from headrace.planner.cpu_costs import IDLE, ExpertCosts, in_cpu_range
from headrace.planner.memory import MemoryPlan
from headrace.platforms.cuda import kernel_timeout

TRIALS, TRIAL_SECONDS = 25, 0.25  # requests that are timed for a rate, and the time after which fewer will do
MANY_TOKENS = 8  # for each expert, when the rate of further tokens is timed


class ExpertExecutor(Protocol):
    """Computes some of a layer's experts away from the device. Both calls must be capturable in a graph."""

    layers: Mapping[int, Experts]  # those that it can serve

    def submit(self, kernels: Kernels, layer: int, routing: Routing, counts: Tensor) -> None:
        """Takes its share out of the routing, by its costs and each expert's `counts` of tokens."""

    def collect(self, kernels: Kernels, routing: Routing, out: Tensor) -> None:
        """Adds its weighted outputs to `out` [tokens, width]."""


class CpuExperts(ExpertExecutor):
    """Serves passes of up to so many `tokens`, once it has costs and a thread pool does its `routine`."""

    def __init__(
        self,
        layers: Mapping[int, Experts],
        first_in_ram: Sequence[int],
        tokens: int,
        owners: Tensor,
        pinner: Pinner,
        addresses: Callable[[StoredTensor, int], np.ndarray],
        int8_inputs: bool,
    ) -> None:
        """`owners` is that column of the device's cache table. `addresses` finds a tensor's experts in RAM.

        Raises `PinError`.
        """
        self.layers, self.first_in_ram, self.tokens = layers, first_in_ram, tokens
        self.expert_bytes = statistics.fmean(
            sum(w.layout.nbytes for w in e.matrices) for e in layers.values()
        )
        self.staged: set[int] = set()  # layers whose other misses the CPU must copy into pinned memory
        self.timeout = kernel_timeout(device := owners.device)
        self.timed_out = self.out_of_credit = False  # as of `checked_at`
        self.checked_at, self._waited, self._owners = -math.inf, 0, owners
        self._turns = torch.arange(len(first_in_ram), device=device)
        self.slowdowns = torch.empty(2, 1, dtype=torch.int64, device=device)  # in decode, and in prefill

        sizes = np.array([(e.count, e.top_k, e.width, e.hidden) for e in layers.values()])
        count, top_k, width, hidden = sizes.max(0).tolist()
        pairs = tokens * top_k
        outputs, inputs, experts, header = pinner.zeros(
            torch.float32, pairs * width, tokens * width, 2 * pairs, 2 * words.HEADER_WORDS
        )
        self.queue = TaskQueue(
            header.view(torch.int64),
            experts.view(torch.int64),
            inputs,
            outputs,
            torch.zeros(words.COUNTER_WORDS, dtype=torch.int64, device=device),
            torch.zeros(count, dtype=torch.int32, device=device),
            torch.zeros(pairs, dtype=torch.int32, device=device),
        )
        self._header, self._status = self.queue.header.numpy(), self.queue.counters
        self.readback = Readback(self._status)
        digits = 1 if int8_inputs else AS_FLOAT16
        networks = _Networks(self.queue, tokens, count, top_k, width, hidden, addresses, digits)
        self._networks = Arguments(
            networks.of(layers[n]) if n in layers else 0 for n in range(max(layers) + 1)
        )
        self._record = Arguments([self.queue.header, self.queue.experts, self._networks])
        self.routine = serve_request().address, self._record.address
        self.set_costs(IDLE)

    @property
    def computed(self) -> int:
        """Experts, since loading."""
        return int(self._header[words.EXPERTS_COMPUTED])

    def submit(self, kernels: Kernels, layer: int, routing: Routing, counts: Tensor) -> None:
        turn, staged = self._turns[layer : layer + 1], layer in self.staged
        owners, first, slowdown = self._owners[layer], self.first_in_ram[layer], self._slowdown(routing)
        kernels.assign_cpu_experts(counts, owners, first, staged, turn, slowdown, self.queue)
        kernels.submit_cpu_request(layer, routing.inputs, routing.experts, self.queue)

    def collect(self, kernels: Kernels, routing: Routing, out: Tensor) -> None:
        kernels.wait_cpu_reply(self.queue, self._slowdown(routing), self.timeout)
        kernels.add_cpu_outputs(routing.weights, self.queue, out)

    def set_costs(self, costs: ExpertCosts, seconds_saved: float = 1e3, transfer_seconds: float = 0) -> None:
        """Graphs read them from the device, so they need not be captured again.

        Each expert that the CPU takes earns it `seconds_saved` of credit: by default more than it can lose.
        Given the `transfer_seconds` of an expert, the device corrects the costs by how long it waits.
        """
        saved, transfer = round(1e9 * seconds_saved), round(1e9 * transfer_seconds)
        values = torch.tensor([*costs, saved, words.MAX_CREDIT, transfer])
        self._status[words.FIRST_TOKEN_COST : words.TRANSFER_NS + 1], self.out_of_credit = values, False
        self.slowdowns.fill_(words.NO_SLOWDOWN)

    def set_credit(self, nanoseconds: int) -> None:
        self._status[words.CREDIT], self.out_of_credit = nanoseconds, nanoseconds <= 0

    def check(self) -> float:
        """Waits for the device and reads its status. Returns the seconds that it has waited for the CPU."""
        status, before = self.readback.result().tolist(), self._waited
        self._waited, self.checked_at = status[words.WAIT_NS], time.monotonic()
        self.timed_out, self.out_of_credit = bool(status[words.TIMED_OUT]), status[words.CREDIT] <= 0
        return float(self._waited - before) / 1e9

    def clear_timeout(self) -> None:
        """Lets the device post requests again."""
        self._status[words.TIMED_OUT], self.timed_out = 0, False

    def drain(self) -> bool:
        """Waits for the reply to a request that a failed pass has left. False if it does not come."""
        deadline = time.monotonic() + self.timeout
        while self._header[words.REPLY_ID] < self._header[words.REQUEST_ID]:
            if time.monotonic() > deadline:
                self.out_of_credit, self.checked_at = True, time.monotonic()
                return False
            time.sleep(0)
        return True

    def measure(self, pool: ThreadPool) -> tuple[float, float]:
        """Times the model's own experts between passes. Returns rates as `rates_from` does."""
        with pool.awake():
            many, one = (self._seconds_per_byte(pool, tokens) for tokens in (MANY_TOKENS, 1))
        return rates_from(one, many)

    def _slowdown(self, routing: Routing) -> Tensor:
        return self.slowdowns[int(len(routing.inputs) > MAX_GEMV_TOKENS)]

    def _seconds_per_byte(self, pool: ThreadPool, tokens: int) -> float:
        """This thread serves requests of its own, with the pool. Random experts are not cached."""
        random, times, header = np.random.default_rng(), list[float](), np.zeros(words.HEADER_WORDS, np.int64)
        record = Arguments([torch.from_numpy(header), self.queue.experts, self._networks])
        deadline, tokens = time.perf_counter() + TRIAL_SECONDS, min(tokens, self.tokens)
        for number, (layer, experts) in enumerate(islice(cycle(self.layers.items()), TRIALS), 1):
            picked = random.choice(
                range(self.first_in_ram[layer], experts.count), experts.top_k, replace=False
            )
            self.queue.experts.numpy()[: tokens * len(picked)] = np.tile(picked, tokens)
            header[[words.REQUEST_ID, words.LAYER, words.TOKENS]] = number, layer, tokens
            start = time.perf_counter()
            serve_request().call(pool.address, record.address)
            nbytes = len(picked) * sum(weight.layout.nbytes for weight in experts.matrices)
            times.append((time.perf_counter() - start) / nbytes)
            if start > deadline:
                break
        return statistics.median(times)


class _Networks:
    """Describes layers to the native code. They share its buffers, which take no RAM until they are used."""

    def __init__(
        self,
        queue: TaskQueue,
        tokens: int,
        count: int,
        top_k: int,
        width: int,
        hidden: int,
        addresses: Callable[[StoredTensor, int], np.ndarray],
        digits: int,
    ) -> None:
        self._queue, self._tokens, self._addresses, self._digits = queue, tokens, addresses, digits
        self._stride, pairs = 1 + tokens, tokens * top_k
        sizes = [8 * count, 8 * count * self._stride, 4 * pairs * hidden, 4 * pairs * hidden]
        sizes += [
            rows * InputFormat.of(size, digits).nbytes(size)
            for rows, size in ((tokens, width), (pairs, hidden))
        ]
        self._buffers = [torch.from_numpy(anonymous_memory(size)) for size in sizes]

    def of(self, experts: Experts) -> Arguments:
        jobs, members, gates, hidden, quantized_inputs, quantized_hidden = self._buffers

        def gemv(
            linear: Linear, inputs: Tensor, quantized: Tensor, sharing: int, outputs: Tensor
        ) -> Arguments:
            weight, layout = linear.weight, linear.weight.layout
            rounding = InputFormat.of(layout.width, self._digits)
            return Arguments(
                Projection[Argument](
                    Arguments(tile_kernels(layout.type, rounding, self._tokens)),
                    torch.from_numpy(self._addresses(weight.tensor, experts.count)),
                    weight.first_row, layout.row_bytes, layout.rows, layout.width,
                    _floats(linear.scale), _floats(linear.bias),
                    quantize_row(rounding), inputs, quantized, rounding.nbytes(layout.width), sharing,
                    outputs, task_rows(layout),
                )
            )  # fmt: skip

        *gate, up, down = experts.projections
        x = self._queue.inputs, quantized_inputs, experts.top_k
        return Arguments(
            ExpertLayer[Argument](
                gemv(gate[0] if gate else up, *x, gates),
                gemv(up, *x, hidden),
                gemv(down, hidden, quantized_hidden, 1, self._queue.outputs),
                gate_up(experts.activation), experts.top_k, jobs, members, self._stride,
            )
        )  # fmt: skip


def can_compute(experts: Experts, first_in_ram: int) -> bool:
    """Whether they are routed and quantized, and RAM holds more of them than a token chooses."""
    quantized = all(weight.layout.type in QUANT_FORMATS for weight in experts.matrices)
    return quantized and experts.top_k < experts.count - first_in_ram


def max_tokens(plan: MemoryPlan) -> int:
    """The size of the longest pass that may wait for its routers, padding included."""
    lengths, specs = range(1, plan.longest_pass + 1), plan.footprint.moe_specs
    return plan.workspace_for(bisect_left(lengths, True, key=lambda n: not in_cpu_range(specs, n))).tokens


def cpu_expert_bytes(model: Model, plan: MemoryPlan) -> int:
    """About the RAM that the buffers come to use."""
    routed = [layer.experts for layer in model.layers if can_compute(layer.experts, 0)]
    each = max((4 * e.width + e.top_k * (4 * e.width + 10 * e.hidden) for e in routed), default=0)
    return max_tokens(plan) * each if each and plan.offloads else 0


def rates_from(one: float, many: float) -> tuple[float, float]:
    """Bytes a second for an expert's first token and for each further one, from the seconds for a byte."""
    return 1 / one, (MANY_TOKENS - 1) / max(many - one, one)


def _floats(vector: Vector | None) -> Tensor | None:
    return torch.tensor(vector.read(), dtype=torch.float32) if vector else None
