"""Routes that a server has only if asked, and what they need done as the engine loads.

They import torch, so a server without them can open its port first.
"""

from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

from starlette.routing import Route

from headrace.engine.async_engine import AsyncEngine
from headrace.handoff.decoder import Decoder
from headrace.handoff.folders import Folder
from headrace.handoff.layout import Target

if TYPE_CHECKING:
    from headrace.engine.engine import Engine


class Extras:
    def __init__(self, async_engine: AsyncEngine) -> None:
        self.routes: list[Route] = []
        self._async_engine = async_engine
        self._setups: list[Callable[[Engine], None]] = []

    def load(self, load: Callable[[], "Engine"]) -> "Engine":
        with ExitStack() as on_failure:
            engine = on_failure.enter_context(load())
            for setup in self._setups:
                setup(engine)
            on_failure.pop_all()
        return engine

    def keep_slots(self, folder: Path, target: Target) -> None:
        from headrace.server.slot_routes import SlotRoutes

        routes = SlotRoutes(self._async_engine, folder, target)
        self.routes.append(routes.route)
        self._setups.append(routes.set_up)

    def decode_on(self, decoder: Decoder, folder: Folder, min_tokens: int | None, device: str) -> None:
        from headrace.calibration.probe import this_machine
        from headrace.engine.prediction import Predictor
        from headrace.handoff.handover import Handover
        from headrace.handoff.peer import Peer
        from headrace.kernels.backend import find_device
        from headrace.server.front import Front
        from headrace.server.front_routes import FrontRoutes

        routes, machine = FrontRoutes(self._async_engine), this_machine(find_device(device))

        def set_up(engine: "Engine") -> None:
            peer, predict = Peer(engine, decoder, folder), Predictor(engine, machine)
            routes.front = Front(
                Handover(self._async_engine, peer, lambda *sizes: predict(*sizes).seconds, min_tokens)
            )

        self.routes += routes.routes
        self._setups.append(set_up)
