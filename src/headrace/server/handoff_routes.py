"""The optional routes of `--slot-save-path` and `--decode-on`, and their setup once the engine has loaded.

Their modules import torch, so they are imported late: a server without them opens its port first.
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
        """Loads the engine and sets the routes up with it. Closes it again if that fails."""
        with ExitStack() as on_failure:
            engine = on_failure.enter_context(load())
            for setup in self._setups:
                setup(engine)
            on_failure.pop_all()
        return engine

    def enable_slot_files(self, directory: Path, options: LayoutOptions) -> None:
        from headrace.server.llama_cpp.slots import SlotActions

        actions = SlotActions(self._async_engine, directory, options)
        self.routes.append(actions.route)
        self._setups.append(actions.set_up)

    def decode_on(self, client: DecodeClient, slot_dir: SlotDir, min_tokens: int | None, device: str) -> None:
        from headrace.calibration.probe import this_machine
        from headrace.engine.prediction import cost_model_of
        from headrace.handoff.connector import Connector
        from headrace.handoff.prefiller import Prefiller
        from headrace.kernels.backend import find_device
        from headrace.server.proxy.dispatcher import Dispatcher
        from headrace.server.proxy.routes import Proxy

        proxy, machine = Proxy(self._async_engine), this_machine(find_device(device))

        def set_up(engine: "Engine") -> None:
            connector, costs = Connector(engine, client, slot_dir), cost_model_of(engine, machine)
            prefiller = Prefiller(
                self._async_engine, connector, lambda *n: costs.prefill(*n).seconds, min_tokens
            )
            proxy.dispatcher = Dispatcher(prefiller)

        self.routes += proxy.routes
        self._setups.append(set_up)
