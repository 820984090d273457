"""llama-server's `/slots/{id}?action=`, on the conversation that a slot answered last."""

import asyncio
import time
from pathlib import Path

from pydantic import BaseModel
from starlette.requests import Request
from starlette.responses import Response

from headrace.engine.engine import Engine
from headrace.engine.frozen import Frozen
from headrace.engine.scheduler import Scheduler
from headrace.engine.slots import Slots
from headrace.errors import ContextError, HeadraceError
from headrace.handoff.codec import Codec
from headrace.handoff.files import map_slot, plain_name, write_slot
from headrace.handoff.layout import Target
from headrace.server.wire import Json, json_response, post, read_body


class _FileBody(BaseModel):
    filename: str


class SlotRoutes:
    def __init__(self, scheduler: Scheduler, folder: Path, target: Target) -> None:
        self._scheduler, self._folder, self._target = scheduler, folder, target
        self.route = post("/slots/{slot}", self._act)

    def set_up(self, engine: Engine) -> None:
        self._codec = Codec(engine.model)
        self._layout = self._codec.layout_for(self._target)

    async def _act(self, http: Request) -> Response:
        slot, action = http.path_params["slot"], http.query_params.get("action", "")
        ids = list(map(str, range(self._scheduler.engine.slots)))
        if slot not in ids:
            raise HeadraceError(f"there is no slot {slot!r}, only 0 to {ids[-1]} (-np)")
        if action == "erase":
            return json_response({"id_slot": int(slot), **await asyncio.to_thread(self._erase, int(slot))})
        if action not in ("save", "restore"):
            raise HeadraceError(f"the action must be save, restore or erase, not {action!r}")
        name, start = plain_name((await read_body(http, _FileBody)).filename), time.perf_counter()
        counts = await asyncio.to_thread(self._save if action == "save" else self._restore, int(slot), name)
        timings = {f"{action}_ms": 1e3 * (time.perf_counter() - start)}
        return json_response({"id_slot": int(slot), "filename": name, **counts, "timings": timings})

    def _save(self, id: int, name: str) -> Json:
        state = self._scheduler.call(lambda slots: slots.cache.copy(slots.latest[id]), id) or Frozen(
            [], {}, {}
        )
        size = write_slot(self._folder / name, self._codec.encode(state, self._layout))
        return {"n_saved": len(state.tokens), "n_written": size}

    def _restore(self, id: int, name: str) -> Json:
        data, context = map_slot(self._folder / name), self._scheduler.engine.context
        state, _ = self._codec.decode(data, name)
        if len(state.tokens) > context:
            raise ContextError(len(state.tokens), context)

        def replace_latest(slots: Slots) -> None:
            slots.cache.drop(slots.latest[id])
            slots.latest[id] = slots.cache.adopt(state) if state.tokens else None

        self._scheduler.call(replace_latest, id)
        return {"n_restored": len(state.tokens), "n_read": len(data)}

    def _erase(self, id: int) -> Json:
        return {"n_erased": self._scheduler.call(lambda slots: slots.cache.drop(slots.latest[id]), id)}
