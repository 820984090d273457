"""Routes that a server has only if asked, and what they need done as the engine loads.

They import torch, so a server without them can open its port first.
"""

from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

from starlette.routing import Route

from headrace.engine.async_engine import AsyncEngine
from headrace.handoff.client import DecodeClient
from headrace.handoff.layout import LayoutOptions
from headrace.handoff.slot_dir import SlotDir

if TYPE_CHECKING:
    from headrace.engine.engine import Engine


class HandoffRoutes:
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

    def enable_slot_files(self, folder: Path, target: LayoutOptions) -> None:
        from headrace.server.llama_cpp.slots import SlotRoutes

        routes = SlotRoutes(self._async_engine, folder, target)
        self.routes.append(routes.route)
        self._setups.append(routes.set_up)

    def decode_on(self, decoder: DecodeClient, folder: SlotDir, min_tokens: int | None, device: str) -> None:
        from headrace.calibration.probe import this_machine
        from headrace.engine.prediction import Predictor
        from headrace.handoff.connector import Peer
        from headrace.handoff.prefiller import Handover
        from headrace.kernels.backend import find_device
        from headrace.server.proxy.dispatcher import Front
        from headrace.server.proxy.routes import FrontRoutes

        routes, machine = FrontRoutes(self._async_engine), this_machine(find_device(device))

        def set_up(engine: "Engine") -> None:
            peer, predict = Peer(engine, decoder, folder), Predictor(engine, machine)
            routes.front = Front(
                Handover(self._async_engine, peer, lambda *sizes: predict(*sizes).seconds, min_tokens)
            )

        self.routes += routes.routes
        self._setups.append(set_up)
