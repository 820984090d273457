"""The CPU threads that serve a device: they compute some missed experts, and stage unpinned ones."""

import logging
import math
import statistics
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from headrace.config import OffloadConfig
from headrace.errors import HeadraceError
from headrace.kernels.cpu.thread_pool import ThreadPool, worker_routine
from headrace.kernels.task_queue import MAX_CREDIT
from headrace.models.model import Model
from headrace.offload.arena import Arena
from headrace.offload.cpu_experts import TRIALS, CpuExperts, can_compute, max_tokens
from headrace.offload.stager import Stager
from headrace.offload.transfer import TransferQueue
from headrace.planner.cpu_costs import CpuRates, ExpertCosts
from headrace.planner.execution import ExecutionPlan, TransferMode
from headrace.planner.machine import FETCH_RATE
from headrace.planner.placement import Placement
from headrace.platforms.cpu import WORKER_SHARE, LoadMeter, performance_cores, usable_cores
from headrace.platforms.cuda import PinError
from headrace.sizes import format_rate

log = logging.getLogger(__name__)

# Seconds for which CPU experts that lost time stay off. They are then tried again if the cores look idle,
# which they may not be: WSL2 cannot see what Windows runs.
FIRST_BACKOFF, LONGEST_BACKOFF = 0.5, 2.0
TRIAL_CREDIT = MAX_CREDIT // 3  # enough for the threads to wake
WAKING_SECONDS, PROBE_SECONDS, FREE_SHARE = 0.005, 0.03, 0.6


class CpuTimeoutError(HeadraceError):
    """The device gave up waiting for the CPU. The pass left no trace, and may be run again."""

    def __init__(self) -> None:
        super().__init__(
            "the CPU took too long over one layer's experts; if it is busy with other work, lower --threads"
        )


class CpuWorkers:
    """One thread pool serves both the CPU `experts` and the `stager`, and puts staging first.

    Unless the user has fixed their share, CPU experts are suspended while they lose more time than they save,
    as they do when other programs keep the cores busy.
    """

    def __init__(
        self,
        model: Model,
        arena: Arena,
        transfers: TransferQueue,
        placement: Placement,
        config: OffloadConfig,
        int8_inputs: bool,
    ) -> None:
        self.stager: Stager | None = None
        self.pool: ThreadPool | None = None  # unless there is work for one
        self.rates: CpuRates | None = None  # unless there are no CPU experts, or the user has set their share
        self.suspended = False
        self._transfers, self._first_in_ram, self._spare = transfers, placement.first_in_ram, arena.spare
        self._diskless = placement.diskless
        self.share, self._given_threads = config.cpu_share, config.threads
        self._retry_at = self._resumed_at = -math.inf
        self._backoff, self._load = FIRST_BACKOFF, LoadMeter()
        wanted = arena.plan.offloads and config.has_cpu_experts(arena.memory.is_cuda)
        self.experts = self._open_experts(model, arena, int8_inputs) if wanted else None
        if self.experts:
            self._start_pool()

    @property
    def max_tokens(self) -> int:
        """The longest pass that CPU experts can serve at present."""
        return self.experts.tokens if self.experts and not self.suspended else 0

    def add_stager(self, stager: Stager) -> None:
        self.stager = stager
        if self.experts:
            self.experts.staged = stager.layers
        self._start_pool()

    def set_threads(self, count: int) -> None:
        self._given_threads = count
        if self.pool:
            self._start_pool()
            self.calibrate()

    def calibrate(self) -> None:
        """Sets the costs of CPU experts, between passes. On busy cores it waits for a better time."""
        if not (self.experts and self.pool):
            return
        if self.share:
            self.experts.set_costs(ExpertCosts.for_share(self.share))
        elif cores_are_free(self.pool):
            self.rates = rates = self._measure(self.experts, self.pool.size)
            nbytes = self.experts.expert_bytes
            self.experts.set_costs(rates.costs, rates.seconds_saved(nbytes), nbytes / rates.pcie)
            self.suspended = False
            log.info(
                "The CPU computes missed experts at %s with %d threads, beside PCIe at %s",
                format_rate(round(rates.first)), self.pool.size, format_rate(round(rates.pcie)),
            )  # fmt: skip
        else:
            if not self.suspended:
                log.info("The CPU is busy, so it computes no experts until its cores are free")
            self.rates = None
            self._suspend(self.experts, time.monotonic() + LONGEST_BACKOFF)

    def review(self) -> None:
        """Suspends CPU experts, or tries them again. No pass may be under way."""
        experts, now = self.experts, time.monotonic()
        if not (experts and self.pool) or self.share:
            return
        if not self.suspended and experts.out_of_credit:
            again = experts.checked_at - self._resumed_at < LONGEST_BACKOFF
            self._backoff = min(2 * self._backoff, LONGEST_BACKOFF) if again else FIRST_BACKOFF
            self._suspend(experts, now + self._backoff)
            if not again:
                log.info("The CPU is busy, so it computes no experts until it keeps up again")
        elif self.suspended and now >= self._retry_at:
            if self._load.idle_processors() < FREE_SHARE * self.pool.size:
                self._retry_at = now + FIRST_BACKOFF
            elif self.rates:
                self.suspended, self._resumed_at = False, now
                experts.set_credit(TRIAL_CREDIT)
            else:
                self.calibrate()

    def clear_timeout(self) -> None:
        """No pass that uses CPU experts may be under way."""
        if self.experts and self.experts.timed_out:
            self.experts.clear_timeout()

    @contextmanager
    def serving(self, plan: ExecutionPlan) -> Iterator[None]:
        """Keeps the threads awake for a pass that needs them."""
        experts = self.experts if plan.cpu_experts else None
        with ExitStack() as stack:
            if self.pool and (experts or (self.stager and plan.transfer is TransferMode.DEVICE_ON_DEMAND)):
                stack.enter_context(self.pool.awake())
            if experts:
                stack.enter_context(self._transfers.drives.leased())
                if not experts.drain():
                    raise CpuTimeoutError
            try:
                yield
            except BaseException:
                if experts:  # the device may still be posting requests
                    experts.readback.start()
                    self._transfers.add_stall(experts.check())
                raise

    def read_back(self, plan: ExecutionPlan) -> None:
        """Call it once a pass's layers are launched, so that `check` need not wait for the device again."""
        if self.experts and plan.cpu_experts:
            self.experts.readback.start()

    def check(self, plan: ExecutionPlan) -> None:
        """Raises if the device, which has finished the pass, gave up waiting for the CPU."""
        if experts := self.experts if plan.cpu_experts else None:
            self._transfers.add_stall(experts.check())
        if (experts and experts.timed_out) or (self.stager and self.stager.timed_out):
            raise CpuTimeoutError

    def close(self) -> None:
        if self.pool:
            self.pool.close()

    def _open_experts(self, model: Model, arena: Arena, int8_inputs: bool) -> CpuExperts | None:
        """Where little can be pinned, their buffers shrink, and they serve shorter passes only."""
        firsts, pinner, ram = self._first_in_ram, self._transfers.pinner, self._transfers.ram
        layers = {n: own.experts for n, own in enumerate(model.layers) if can_compute(own.experts, firsts[n])}
        tokens, owners = (
            max_tokens(arena.plan) if layers else 0,
            arena.cache.columns(arena.cache.device_table).owners,
        )
        if not self._diskless:  # RAM is a cache, so each pass lists the experts that it lacks
            firsts, owners = (0,) * len(firsts), arena.cache.device_not_for_cpu
        while tokens:
            try:
                return CpuExperts(layers, firsts, tokens, owners, pinner, ram.host_addresses, int8_inputs)
            except PinError as error:
                if not (tokens := tokens // 2):
                    log.warning("the CPU computes no experts: its buffers are not pinned, because %s", error)
        return None

    def _suspend(self, experts: CpuExperts, until: float) -> None:
        experts.set_credit(0)  # captured graphs still have their kernels
        self.suspended, self._retry_at, self._load = True, until, LoadMeter()

    def _measure(self, experts: CpuExperts, threads: int) -> CpuRates:
        """Efficiency cores can slow the others, which wait for them. So both counts are timed."""
        fewer = threads if self._given_threads else min(threads, performance_cores() or threads)
        rates = {count: experts.measure(self._start_pool(count)) for count in {threads, fewer}}
        best = max(rates, key=rates.__getitem__)
        with self._start_pool(best).awake():
            copying = _transfer_rate(experts.queue.outputs, self._spare)
            pcie = min(copying, FETCH_RATE, self._transfers.limit or math.inf)
            staging = self.stager.measure(self._first_in_ram) if self.stager else math.inf
        return CpuRates(pcie, *rates[best], staging)

    def _start_pool(self, threads: int | None = None) -> ThreadPool:
        self.close()
        routine, urgent = (
            self.experts.routine if self.experts else worker_routine(),
            self.stager.staging_routine if self.stager else None,
        )
        threads = threads or self._given_threads or usable_cores(WORKER_SHARE)
        self.pool = ThreadPool(threads, routine, (self.experts, self.stager, self._transfers.ram), urgent)
        return self.pool


def cores_are_free(pool: ThreadPool) -> bool:
    """Idle threads yield to whoever else wants their cores, so the time that they get shows what is free."""
    with pool.awake():
        time.sleep(WAKING_SECONDS)
        began, used = time.monotonic(), time.process_time()
        time.sleep(PROBE_SECONDS)
        return time.process_time() - used > FREE_SHARE * pool.size * (time.monotonic() - began)


def _transfer_rate(pinned: torch.Tensor, target: torch.Tensor) -> float:
    source, times = pinned.view(torch.uint8)[: len(target)], []
    for _ in range(TRIALS):
        start = time.perf_counter()
        target[: len(source)].copy_(source)  # which returns once they have arrived
        times.append(time.perf_counter() - start)
    return len(source) / statistics.median(times)
