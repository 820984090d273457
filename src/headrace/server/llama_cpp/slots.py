"""`/slots/{id}?action=`: saves, restores or erases the conversation that a slot served last."""

import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from pydantic import BaseModel
from starlette.requests import Request
from starlette.responses import Response

from headrace.engine.async_engine import AsyncEngine
from headrace.engine.engine import Engine
from headrace.engine.scheduler import Scheduler
from headrace.errors import HeadraceError
from headrace.formats.slot_file import SlotError
from headrace.handoff.codec import SlotCodec
from headrace.handoff.files import check_name, has_origin, read_slot, write_slot
from headrace.handoff.layout import LayoutOptions, SlotLayout
from headrace.handoff.model_check import MIN_COMPARED_ROWS, PROBED_TOKENS, find_prefix_mismatch
from headrace.kv_cache.entry import Imported
from headrace.kv_cache.host_state import HostState
from headrace.server.admission import Limiter, result_of
from headrace.server.json_io import Json, json_response, post, read_body

FILE_THREADS = 2


class _FileBody(BaseModel):
    filename: str


class SlotActions:
    """Runs one action at a time on each slot. File I/O has its own threads, which never wait for a slot."""

    def __init__(self, async_engine: AsyncEngine, directory: Path, options: LayoutOptions) -> None:
        self._async_engine, self._directory, self._options = async_engine, directory, options
        self._queues: defaultdict[int, Limiter] = defaultdict(lambda: Limiter(1))
        self._threads = ThreadPoolExecutor(FILE_THREADS, "slot-files")
        self.route = post("/slots/{slot}", self._handle)

    def set_up(self, engine: Engine) -> None:
        self._codec = SlotCodec(engine.model)
        self._layout = self._codec.layout_for(self._options)
        self._origin = self._codec.origin  # computed now, while the model's file is the one that was loaded

    async def _handle(self, http: Request) -> Response:
        slot, action = http.path_params["slot"], http.query_params.get("action", "")
        ids = list(map(str, range(self._async_engine.engine.slots)))
        if slot not in ids:
            raise HeadraceError(f"there is no slot {slot!r}, only 0 to {ids[-1]} (-np)")
        id = int(slot)
        if action == "erase":
            async for _ in http.stream():  # a disconnection shows only after the body
                pass
            async with self._queues[id]:
                return json_response({"id_slot": id, "n_erased": await self._erase(id)})
        if action not in ("save", "restore"):
            raise HeadraceError(f"the action must be save, restore or erase, not {action!r}")
        name, start = check_name((await read_body(http, _FileBody)).filename), time.perf_counter()
        async with self._queues[id]:
            counts = await (self._save if action == "save" else self._restore)(id, self._directory / name)
        timings = {f"{action}_ms": 1e3 * (time.perf_counter() - start)}
        return json_response({"id_slot": id, "filename": name, **counts, "timings": timings})

    async def _save(self, id: int, path: Path) -> Json:
        def copy_latest(scheduler: Scheduler) -> tuple[HostState, str | None]:
            latest = scheduler.latest[id]
            origin = self._codec.origin_for(self._layout) if latest and not latest.imported else None
            return scheduler.cache.copy(latest) or HostState([], {}, {}), origin

        def write() -> int:
            return write_slot(path, self._codec.encode(state, self._layout), durable=True, origin=origin)

        state, origin = await result_of(self._async_engine.schedule(copy_latest, id))
        if min(state.tokens, default=0) < 0:
            raise HeadraceError("a slot file cannot hold a conversation with images; --cache-dir keeps those")
        return {"n_saved": len(state.tokens), "n_written": await result_of(self._threads.submit(write))}

    async def _restore(self, id: int, path: Path) -> Json:
        def read() -> tuple[HostState, SlotLayout, int, bool]:
            data = read_slot(path, self._async_engine.engine.context)
            return *self._codec.decode(data, path.name), len(data), has_origin(path, data, self._origin)

        def replace_latest(scheduler: Scheduler) -> None:
            imported = None if trusted else Imported(id, len(state.tokens))
            if imported:
                self._check_model(scheduler, state, layout, path.name)
            scheduler.cache.drop(scheduler.latest[id])
            scheduler.latest[id] = scheduler.cache.adopt(state, imported) if state.tokens else None

        state, layout, size, trusted = await result_of(self._threads.submit(read))
        await result_of(self._async_engine.schedule(replace_latest, id))
        return {"n_restored": len(state.tokens), "n_read": size}

    async def _erase(self, id: int) -> int:
        def drop_latest(scheduler: Scheduler) -> int:
            latest, scheduler.latest[id] = scheduler.latest[id], None
            return scheduler.cache.drop(latest)

        return await result_of(self._async_engine.schedule(drop_latest, id))

    def _check_model(self, scheduler: Scheduler, state: HostState, layout: SlotLayout, name: str) -> None:
        """Recomputes the state's first tokens, and refuses it if they differ. A light fine-tune may pass."""
        if len(tokens := state.tokens[:PROBED_TOKENS]) < MIN_COMPARED_ROWS:
            return
        scheduler.cache.make_room(len(tokens))
        with self._async_engine.engine.session() as session:
            session.prefill(tokens)
            ours = session.host_state()
        if mismatch := find_prefix_mismatch(self._codec.sections.records, ours, state, layout):
            raise SlotError(name, mismatch)
