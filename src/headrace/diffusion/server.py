"""OpenAI's /v1/images/generations, and the routes by which a router knows that a model is ready."""

import base64
import io
import secrets
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import TYPE_CHECKING, Literal

from pydantic import BaseModel, Field
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from headrace import limits
from headrace.diffusion.settings import SEEDS, ImageRequest, parse_size
from headrace.server import errors
from headrace.server.admission import Limiter, result_of
from headrace.server.app import guarded
from headrace.server.auth import HEALTH_PATHS, NO_KEY, AccessPolicy
from headrace.server.connections import BoundedServer
from headrace.server.json_io import Json, json_response, post, read_body
from headrace.server.openai.models import MODEL_PATHS, model_entry, models_response
from headrace.version import build_info

if TYPE_CHECKING:
    from headrace.diffusion.model import ImageModel


class _Body(BaseModel):
    prompt: str
    n: int = Field(1, ge=1, le=limits.GENERATED_IMAGES)
    size: str = "auto"
    output_format: Literal["png", "jpeg", "webp"] = "png"
    output_compression: int = Field(100, ge=0, le=100)
    response_format: Literal["b64_json"] = "b64_json"
    background: Literal["auto", "opaque"] = "auto"
    stream: Literal[False] = False
    # These are not OpenAI's.
    seed: int = -1
    steps: int | None = None
    guidance: float | None = None
    negative_prompt: str = ""


class ImageServer:
    """It makes one picture at a time, on a thread of its own."""

    def __init__(self, name: str, aliases: tuple[str, ...] = ()) -> None:
        self._entry = model_entry(name, aliases, int(time.time()))
        self._model: ImageModel | None = None
        self._queue, self._thread, self._stopped = (
            Limiter(1),
            ThreadPoolExecutor(1, "images"),
            threading.Event(),
        )

    def listening(self, host: str, port: int, access: AccessPolicy = NO_KEY) -> AbstractContextManager[str]:
        routes = [post(path, self._generate) for path in ("/v1/images/generations", "/images/generations")]
        routes += [Route(path, self._status) for path in (*HEALTH_PATHS, *MODEL_PATHS, "/props")]
        routes += [Route("/{path:path}", self._refuse, methods=["POST"])]
        app = Starlette(routes=routes, exception_handlers=errors.HANDLERS)
        return BoundedServer(guarded(app, access), limits.CONNECTIONS).listening(host, port)

    def run(self, load: Callable[[], "ImageModel"]) -> None:
        """Serves until `stop` is called, or an exception such as Ctrl-C arrives."""
        with load() as model, self._thread:
            try:
                self._model = model
                self._stopped.wait()
            finally:
                self.stop()

    def stop(self) -> None:
        self._stopped.set()

    def _loaded(self) -> "ImageModel":
        if not self._model or self._stopped.is_set():
            raise HTTPException(503, "the server is stopping" if self._stopped.is_set() else "Loading model")
        return self._model

    async def _status(self, http: Request) -> Response:
        model = self._loaded()
        if http.url.path in HEALTH_PATHS:
            return json_response({"status": "ok"})
        if http.url.path != "/props":
            return models_response(http, [self._entry])
        described = {
            "model_alias": self._entry["id"],
            "model_path": str(model.path),
            "build_info": build_info(),
        }
        return json_response(described | {"default_image_settings": model.defaults._asdict()})

    async def _refuse(self, http: Request) -> Response:
        raise HTTPException(501, f"{self._entry['id']} only makes pictures, at /v1/images/generations")

    async def _generate(self, http: Request) -> Response:
        model, body, left = self._loaded(), await read_body(http, _Body), threading.Event()
        seed = secrets.randbits(32) if body.seed == -1 else body.seed
        request = ImageRequest(
            body.prompt, seed, parse_size(body.size), body.steps, body.guidance, body.negative_prompt
        )

        def check_wanted(*_: object) -> None:
            self._loaded()
            if left.is_set():
                raise ClientDisconnect

        def make(request: ImageRequest) -> Json:
            picture, file = model.generate(request, check_wanted), io.BytesIO()
            picture.save(file, body.output_format, quality=body.output_compression)
            return {"b64_json": base64.b64encode(file.getvalue()).decode(), "seed": request.seed}

        def work() -> Json:
            own = model.check(request)
            data = [make(replace(own, seed=(seed + number) % SEEDS)) for number in range(body.n)]
            size = "x".join(map(str, own.size or ()))
            return {
                "created": int(time.time()),
                "data": data,
                "output_format": body.output_format,
                "size": size,
            }

        async with self._queue:
            return json_response(await result_of(self._thread.submit(work), left.set))
