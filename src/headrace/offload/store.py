"""The arena, and every weight in it."""

import logging
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from headrace.config import Transport
from headrace.errors import BudgetError, HeadraceError
from headrace.kernels.operands import Matrix
from headrace.layers.ops import Places
from headrace.layers.scratch import Scratch
from headrace.layers.weights import State, Vector
from headrace.models.model import Model
from headrace.offload.cache import Cache
from headrace.offload.card_link import CardLink
from headrace.offload.desk import Desk, can_compute, most_tokens
from headrace.offload.drives import Drives
from headrace.offload.host_experts import Held
from headrace.offload.lane import Lane
from headrace.offload.link import Link
from headrace.offload.packing import Packing
from headrace.offload.parking import Parking
from headrace.offload.reads import Copy
from headrace.offload.stager import Stager
from headrace.offload.status import Tiers, Uses
from headrace.offload.workers import CpuWorkers
from headrace.planner.memory import SHORT_PASS, MemoryPlan
from headrace.planner.passes import PassPlan
from headrace.planner.split import Split
from headrace.platforms.cuda import PinError, has_watchdog
from headrace.progress import Progress
from headrace.sizes import format_rate, format_size

log = logging.getLogger(__name__)

TIMEOUT = 5.0  # seconds that a kernel waits for the CPU
WATCHDOG_TIMEOUT = 1.0  # Windows resets a GPU that it cannot interrupt for 2 s


class Store:
    def __init__(
        self,
        model: Model,
        device: torch.device,
        plan: MemoryPlan,
        split: Split,
        drives: Drives,
        transport: Transport,
    ) -> None:
        self.plan, self._split, self._transport = plan, split, transport
        self.arena = _allocate(plan.arena_bytes, device)
        self.link = (CardLink if self.arena.is_cuda else Link)(self.arena, drives, transport)
        self.packings = [Packing(layer.experts) for layer in model.layers]
        self.pool = range(plan.arena_bytes - plan.pool_bytes, plan.arena_bytes)
        self.cache = Cache(plan.footprint.banks, self.pool)
        self.books = torch.tensor(self.cache.books, device=device)  # the device's copy, for a pass at a time
        self.bytes_moved = self.hits = self.fetches = 0  # of experts, since loading ended

        source, fixed = model.source, Scratch(self.arena[: self.pool.start - plan.short_bytes])
        matrices = {w: Matrix(w.layout, fixed.take(torch.uint8, w.layout.nbytes)) for w in source.matrices}
        arrays: dict[Vector | State, Tensor] = {v: fixed.take(torch.float32, v.size) for v in source.vectors}
        for state in source.states:
            count = plan.context if state.per == "token" else plan.footprint.carry_slots
            arrays[state] = fixed.take(state.dtype, count, *state.shape)
        self.places = Places(matrices, arrays)
        self._timeout = WATCHDOG_TIMEOUT if has_watchdog(device) else TIMEOUT
        spare = self.arena[self.pool.start - plan.for_pass(SHORT_PASS).slot_bytes : self.pool.start]
        self.workers = CpuWorkers(self.link, self._open_lane(model), transport, split.first_in_ram, spare)
        self.parking = Parking(plan.parking_bytes, device, self.link.pinner)
        self._planned = lru_cache(64)(plan.for_pass)

    @property
    def tiers(self) -> Tiers:
        split, drives = self._split, self.link.drives
        sizes = split.card_bytes, split.ram_bytes, split.disk_bytes
        uses = Uses(self.hits, self.fetches, lane.computed if (lane := self.workers.lane) else 0)
        return Tiers(*sizes, drives.bytes_read, self.link.limit, drives.limit, uses)

    @property
    def reachable(self) -> bool:
        """Whether a kernel can fetch any expert that is absent."""
        staged = self.workers.stager or not self.link.ram.pinning.unpinned
        return self._split.diskless and self.link.reachable and bool(staged)

    def plan_for(self, tokens: int) -> PassPlan:
        plan, workers = self._planned(tokens), self.workers
        if workers.rates and self._split.diskless and not workers.stager:
            extended = workers.rates.extended(plan, self.plan.footprint.banks)
            return extended if workers.lane_for(extended) else plan
        return plan

    def close(self) -> None:
        self.workers.close()
        self.link.close()

    def announce(self) -> None:
        split, drives = self._split, self.link.drives
        if self.plan.streams and not split.diskless:
            sizes = map(format_size, (split.ram_bytes, split.disk_bytes))
            log.info("RAM holds %s of experts, and a long prompt reads %s from disk", *sizes)
            if self.arena.is_cuda:
                spare = max(0, self.plan.pool_bytes - self.plan.largest_loan)
                lacking = format_size(self.plan.footprint.expert_bytes - spare - split.ram_bytes)
                log.info("With %s more of RAM, generation would need no disk, and be much faster", lacking)
            for folder in dict.fromkeys(file.path.parent for file in drives.files if not file.is_direct):
                log.warning(
                    "the file system of %s has no O_DIRECT, so reads go through the page cache", folder
                )
        for name, limit in (("a link", self.link.limit), ("drives", drives.limit)):
            if limit:
                log.warning("speeds are emulated: those of %s of %s", name, format_rate(limit))

    def load(self) -> None:
        """Bring in all that stays on the card, and begin to fill RAM."""
        layers = zip(self.packings, self.plan.footprint.banks, self._split.first_in_ram, strict=True)
        self.link.hold(
            [Held(tensor, bank.count, first) for packing, bank, first in layers for tensor in packing.tensors]
        )
        for handle, array in self.places.arrays.items():
            if isinstance(handle, Vector):
                array.copy_(torch.tensor(handle.read()))
        self._bring(
            [
                Copy(w.tensor, w.first_row * w.layout.row_bytes, w.layout.nbytes, self.address(matrix.data))
                for w, matrix in self.places.matrices.items()
            ]
        )

    def fill_cache(self, progress: Progress) -> None:
        """Put each layer's first experts in its slots, in order, which ends the link's part in loading."""
        self.link.finish_pinning(progress)
        if pinning := self.link.ram.pinning.describe():
            log.info("Experts in RAM: %s", pinning)
        self.cache.clear()  # of what the passes that compiled kernels happened to ask for
        shelves = list(zip(self.cache.shelves, self.packings, strict=True))
        for done, (shelf, packing) in enumerate(shelves, 1):
            slots = shelf.vacate(np.ones_like(shelf.present))
            experts = np.flatnonzero(~shelf.present)[: len(slots)]
            self._bring(packing.copies_to_cache(experts, shelf.addresses[slots]))
            shelf.put(experts, slots)
            progress("Loading", done, len(shelves))
        if self.plan.streams and self._split.diskless:
            self.cache.keep(self._split.first_in_ram)
        self.link.finish_loading()
        if self._can_stage():
            banks, device = self.plan.footprint.banks, self.arena.device
            self.workers.add_stager(Stager(self.link, self.packings, banks, device, self._timeout))

    def open_for_requests(self) -> None:
        self.bytes_moved = self.hits = self.fetches = 0
        self.workers.calibrate()

    def check_files(self, *, idle: bool) -> None:
        """Before a pass, which would crash on the embeddings of a file that has been cut short."""
        try:
            if idle:
                self.link.begin()
            self.link.drives.check()
        except HeadraceError:
            if idle and self.plan.streams:  # some may have come since the change
                self.cache.clear()
            raise

    def _open_lane(self, model: Model) -> Lane | None:
        """Where little can be pinned, its buffers shrink, and it serves shorter passes only."""
        firsts, device = self._split.first_in_ram, self.arena.device
        layers = {
            n: layer.experts for n, layer in enumerate(model.layers) if can_compute(layer.experts, firsts[n])
        }
        if not (layers and self.plan.streams and self._transport.has_lane(self.arena.is_cuda)):
            return None
        tokens = most_tokens(self.plan)
        while True:
            try:
                desk = Desk(layers, firsts, tokens, device, self.link.pinner, self.link.ram.host_addresses)
                return Lane(desk, self.cache.columns(self.books)[0], self._timeout)
            except PinError as error:
                if not (tokens := tokens // 2):
                    log.warning("the CPU computes no experts: its buffers are not pinned, because %s", error)
                    return None

    def _can_stage(self) -> bool:
        """Whether a device that fetches for itself would need the CPU's help, and could have it."""
        link, largest = self.link, max(bank.expert_bytes for bank in self.plan.footprint.banks)
        needed = link.ram.pinning.unpinned > 0 and self._split.diskless
        return needed and link.reachable and largest <= link.staging.memory.nbytes

    def _bring(self, copies: list[Copy]) -> None:
        self.link.send(copies, after=[self.link.mark()])
        self.link.wait(self.link.latest())

    def address(self, view: Tensor) -> int:
        return view.data_ptr() - self.arena.data_ptr()


def _allocate(nbytes: int, device: torch.device) -> Tensor:
    try:
        return torch.empty(nbytes, dtype=torch.uint8, device=device)
    except RuntimeError as error:
        raise BudgetError(f"{device} has no {format_size(nbytes)} free; lower --vram, --ram or -c") from error
