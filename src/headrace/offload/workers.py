"""The CPU threads that serve a device: they compute some offloaded experts, and stage unpinned ones."""

import logging
import math
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from torch import Tensor

from headrace.config import Transport
from headrace.errors import HeadraceError
from headrace.kernels.cpu.team import Team, helping
from headrace.offload.lane import TRIAL_CREDIT, Lane
from headrace.offload.lane_rates import FREE_SHARE, cores_are_free, measure_lane
from headrace.offload.link import Link
from headrace.offload.stager import Stager
from headrace.planner.passes import PassPlan
from headrace.planner.prices import LaneRates, Prices
from headrace.platforms.cores import LANE_SHARE, LoadMeter, performance_cores, usable_cores
from headrace.sizes import format_rate

log = logging.getLogger(__name__)

# Seconds for which a lane that lost time stays off. It is then tried again if the cores look idle. They may
# not be: WSL2 cannot see what Windows runs.
FIRST_BACKOFF, LONGEST_BACKOFF = 0.5, 2.0


class CpuTimeoutError(HeadraceError):
    """The device gave up waiting for the CPU. The pass left no trace, and may be run again."""

    def __init__(self) -> None:
        super().__init__(
            "the CPU took too long over one layer's experts; if it is busy with other work, lower --threads"
        )


class CpuWorkers:
    """One pool of threads serves both the `lane` and the `stager`, and puts staging first.

    Unless the user has fixed its share, the lane is suspended while it loses more time than it saves, as it
    does when other programs keep the cores busy.
    """

    def __init__(
        self,
        link: Link,
        lane: Lane | None,
        transport: Transport,
        first_in_ram: Sequence[int],
        scratch: Tensor,
    ) -> None:
        """`scratch` is memory on the device that may be overwritten between passes."""
        self.lane = lane
        self.stager: Stager | None = None
        self.pool: Team | None = None  # unless there is neither
        self.rates: LaneRates | None = None  # unless there is no lane, or the user has set its share
        self.suspended = False
        self._link, self._first_in_ram, self._scratch = link, first_in_ram, scratch
        self._share, self._given_threads = transport.cpu_share, transport.threads
        self._retry_at = self._resumed_at = -math.inf
        self._backoff, self._load = FIRST_BACKOFF, LoadMeter()
        if lane:
            self._start_pool()

    def add_stager(self, stager: Stager) -> None:
        self.stager = stager
        if self.lane:
            self.lane.staged = stager.layers
        self._start_pool()

    def set_threads(self, count: int) -> None:
        self._given_threads = count
        if self.pool:
            self._start_pool()
            self.calibrate()

    def lane_for(self, plan: PassPlan) -> Lane | None:
        """It has no part in a pass that prefetches every expert, or is too long for its buffers."""
        lane = self.lane
        return (
            lane if lane and not (plan.ahead or self.suspended) and plan.tokens <= lane.desk.tokens else None
        )

    def calibrate(self) -> None:
        """Sets the lane's prices, between passes. On busy cores it waits for a better time."""
        if not (self.lane and self.pool):
            return
        if self._share:
            self.lane.set_prices(Prices.for_share(self._share))
        elif cores_are_free(self.pool):
            self.rates = rates = self._measure(self.lane, self.pool.size)
            self.lane.set_prices(rates.prices, rates.seconds_saved(self.lane.desk.expert_bytes))
            self.suspended = False
            log.info(
                "The CPU computes absent experts at %s with %d threads, beside a link of %s",
                format_rate(round(rates.first)), self.pool.size, format_rate(round(rates.link)),
            )  # fmt: skip
        else:
            if not self.suspended:
                log.info("The CPU is busy, so it computes no experts until its cores are free")
            self.rates = None
            self._suspend(self.lane, time.monotonic() + LONGEST_BACKOFF)

    def review(self) -> None:
        """Suspends the lane, or tries it again. No pass may be under way."""
        lane, now = self.lane, time.monotonic()
        if not (lane and self.pool) or self._share:
            return
        if not self.suspended and lane.out_of_credit:
            soon = lane.checked_at - self._resumed_at < LONGEST_BACKOFF
            self._backoff = min(2 * self._backoff, LONGEST_BACKOFF) if soon else FIRST_BACKOFF
            self._suspend(lane, now + self._backoff)
            if not soon:
                log.info("The CPU is busy, so it computes no experts until it keeps up again")
        elif self.suspended and now >= self._retry_at:
            if self._load.idle_processors() < FREE_SHARE * self.pool.size:
                self._retry_at = now + FIRST_BACKOFF
            elif self.rates:
                self.suspended, self._resumed_at = False, now
                lane.set_credit(TRIAL_CREDIT)
            else:
                self.calibrate()

    @contextmanager
    def serving(self, plan: PassPlan) -> Iterator[None]:
        """For the length of a pass, which may have another inside it."""
        lane = self.lane_for(plan)
        with ExitStack() as stack:
            if self.pool and (lane or (self.stager and not plan.ahead)):
                stack.enter_context(self.pool.at_work())
            if lane:
                stack.enter_context(self._link.drives.steady())
                if not lane.await_leftovers():
                    raise CpuTimeoutError
                stack.enter_context(lane.attending())
            yield

    def check(self, plan: PassPlan) -> None:
        """Before a pass commits, and after the device has finished it."""
        if lane := self.lane_for(plan):
            self._link.stood_still(lane.check())
        if (lane and lane.late) or (self.stager and self.stager.timed_out):
            raise CpuTimeoutError

    def close(self) -> None:
        if self.pool:
            self.pool.close()

    def _suspend(self, lane: Lane, until: float) -> None:
        lane.set_credit(0)  # recorded graphs still have its kernels
        self.suspended, self._retry_at, self._load = True, until, LoadMeter()

    def _measure(self, lane: Lane, threads: int) -> LaneRates:
        """Efficiency cores can slow the others, which wait for them. So both counts are timed."""
        fewer = threads if self._given_threads else min(threads, performance_cores() or threads)
        rates = {
            count: measure_lane(lane.desk, self._start_pool(count), self._scratch, self._link.limit)
            for count in {threads, fewer}
        }
        best = max(rates, key=lambda count: rates[count].first)
        with self._start_pool(best).at_work():
            staging = self.stager.measure(self._first_in_ram) if self.stager else math.inf
        return rates[best]._replace(staging=staging)

    def _start_pool(self, threads: int | None = None) -> Team:
        self.close()
        duty, urgent = self.lane.duty if self.lane else helping(), self.stager.job if self.stager else None
        threads = threads or self._given_threads or usable_cores(LANE_SHARE)
        self.pool = Team(threads, duty, (self.lane, self.stager, self._link.ram), urgent)
        return self.pool
