"""The routes: llama-server's for managing models, and all others relayed by the request's `model`."""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass

from pydantic import BaseModel, Field
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route
from starlette.types import Message

from headrace import limits
from headrace.errors import HeadraceError
from headrace.models.catalog import parse_hub_name
from headrace.server import sse
from headrace.server.admission import in_thread
from headrace.server.auth import HEALTH_PATHS
from headrace.server.json_io import Json, json_response, post, read_body
from headrace.server.openai.models import MODEL_PATHS, model_entry, models_response
from headrace.server.router.pool import Pool
from headrace.server.router.presets import Preset
from headrace.server.router.relay import EVENT_STREAM, Relay
from headrace.version import build_info

_MONITORING_PATHS = ("/slots", "/metrics", "/requests")  # polled, so they load no model unless told to
# Other routes, such as those that count tokens, take the same bodies and ignore `stream`.
_STREAMING_ROUTES = ("/completion", "/completions", "/infill", "/responses", "/messages")


@dataclass(frozen=True)
class RouterConfig:
    read_presets: Callable[[], Sequence[Preset]]
    capacity: float = 1  # models loaded at once
    autoload: bool = True
    single: bool = False  # there is one model, which answers to any name, as it would without a router


class _Body(BaseModel):
    model: str = Field(default="", max_length=limits.NAME_CHARACTERS)
    stream: bool = False


class Router:
    def __init__(self, pool: Pool, config: RouterConfig) -> None:
        self._pool, self._config = pool, config
        self._created, self._build = int(time.time()), build_info()
        self._reloads = 0
        self.starting = config.single  # until that model has first loaded

    def routes(self) -> list[Route]:
        return [
            *(Route(path, self._health) for path in HEALTH_PATHS),
            *(Route(path, self._models) for path in MODEL_PATHS),
            Route("/models", _refuse_changes, methods=["POST", "DELETE"]),
            Route("/models/sse", self._events),
            post("/models/load", self._load),
            post("/models/unload", self._unload),
            Route("/props", self._props),
            *(Route(path, self._get) for path in _MONITORING_PATHS),
            Route("/{path:path}", self._post, methods=["GET", "POST"]),
        ]

    async def _health(self, _: Request) -> Response:
        if self._pool.closed or self.starting:
            raise HTTPException(503, "the server is stopping" if self._pool.closed else "Loading model")
        return json_response({"status": "ok"})

    async def _models(self, http: Request) -> Response:
        if http.query_params.get("reload"):
            self._reloads += 1
            self._pool.replace_presets(await in_thread(self._config.read_presets))
        return models_response(http, [self._entry(preset) for preset in self._pool.presets.values()])

    def _entry(self, preset: Preset) -> Json:
        entry = model_entry(preset.name, preset.aliases, self._created)
        child = self._pool.latest.get(preset.name)
        known = child.listing if child else {}
        return known | entry | {"tags": preset.tags, "status": self._pool.status(preset.name)}

    async def _events(self, _: Request) -> Response:
        return StreamingResponse(self._status_changes(), headers=EVENT_STREAM)

    async def _status_changes(self) -> AsyncIterator[bytes]:
        pool, changed = self._pool, asyncio.Event()
        seen, reloads = {name: pool.status(name) for name in pool.presets}, self._reloads
        pool.listeners.add(changed.set)
        try:
            while not pool.closed:
                yield b":\n\n"
                with suppress(TimeoutError):
                    await asyncio.wait_for(changed.wait(), sse.KEEP_ALIVE_SECONDS)
                changed.clear()
                if reloads != (reloads := self._reloads):
                    yield sse.sse_frame({"model": "*", "event": "models_reload"})
                for name in list(pool.presets):
                    if (status := pool.status(name)) != seen.get(name):
                        seen[name], data = status, dict(status)
                        data["status"] = data.pop("value")
                        yield sse.sse_frame({"model": name, "event": "status_change", "data": data})
        finally:
            pool.listeners.remove(changed.set)

    async def _load(self, http: Request) -> Response:
        name = self._find((await read_body(http, _Body)).model, 404)
        if self._is_running(name):
            raise HeadraceError("model is already running")
        self._pool.load(name)
        return json_response({"success": True})

    async def _unload(self, http: Request) -> Response:
        child = self._pool.running.get(self._find((await read_body(http, _Body)).model))
        if child is None:
            raise HeadraceError("model is not running")
        self._pool.unload(child)
        await child.exited.wait()
        return json_response({"success": True})

    async def _props(self, http: Request) -> Response:
        if not (self._config.single or http.query_params.get("model")):
            capacity = 0 if math.isinf(self._pool.capacity) else self._pool.capacity
            props = {"role": "router", "max_instances": capacity, "models_autoload": self._config.autoload}
            no_model = {"model_path": "none", "default_generation_settings": {"params": {}, "n_ctx": 0}}
            return json_response(props | no_model | {"model_alias": "headrace", "build_info": self._build})
        name = self._find(http.query_params.get("model"))
        if (child := self._pool.latest.get(name)) and child.sleeping:
            return json_response(child.props | {"is_sleeping": True})
        return await self._get(http)

    async def _get(self, http: Request) -> Response:
        """Looking at a model does not count as using it, nor hold up a switch."""
        await http.body()
        name = self._find(http.query_params.get("model"))
        if (child := self._pool.running.get(name)) and child.ready and not child.stopping:
            return Relay(self._pool, nullcontext(child), http, b"", stream=False)
        if not self._autoloads(http):
            raise HeadraceError("model is not loaded")
        return Relay(self._pool, self._pool.use(name), http, b"", stream=False)

    async def _post(self, http: Request) -> Response:
        if http.method != "POST":
            raise HTTPException(404)
        body, data = await _read_and_keep(http)
        name = self._find(body.model or http.query_params.get("model"))
        if not (self._autoloads(http) or self._is_running(name)):
            raise HeadraceError("model is not loaded")
        stream = body.stream and http.scope["path"].endswith(_STREAMING_ROUTES)
        return Relay(self._pool, self._pool.use(name), http, data, stream)

    def _find(self, name: str | None, status: int = 400) -> str:
        """Returns the model's own name. The messages begin as llama-server's do."""
        for spell in (str, _hub_spelling):
            for preset in self._pool.presets.values():
                if self._config.single or spell(name or "") in map(spell, (preset.name, *preset.aliases)):
                    return preset.name
        problem = f"model '{name}' not found" if name else "model name is missing from the request"
        raise HTTPException(status, f"{problem}; this server has {', '.join(self._pool.presets)}")

    def _is_running(self, name: str) -> bool:
        return self._pool.status(name)["value"] in ("loading", "loaded")

    def _autoloads(self, http: Request) -> bool:
        if asked := http.query_params.get("autoload"):
            return asked in ("true", "1")
        return self._config.autoload and http.scope["path"] not in _MONITORING_PATHS


def _hub_spelling(name: str) -> str:
    """Ollama's users write `hf.co/owner/repo:quant`, in any case."""
    return str(parse_hub_name(name) or name).lower()


async def _read_and_keep(http: Request) -> tuple[_Body, bytes]:
    """Reads the body within the usual limits, and also returns its bytes."""
    if http.headers.get("content-length", "0") == "0" and "transfer-encoding" not in http.headers:
        return _Body(), await http.body()
    chunks = []

    async def receive() -> Message:
        message = await http.receive()
        chunks.append(message.get("body", b""))
        return message

    return await read_body(Request(http.scope, receive), _Body), b"".join(chunks)


async def _refuse_changes(_: Request) -> Response:
    raise HTTPException(501, "use `headrace pull` or `headrace rm`, and then GET /models?reload=1")
