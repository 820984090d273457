"""/v1/models. Anthropic's API has the same route, so a model has the fields of both."""

import time

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from headrace.engine.async_engine import AsyncEngine, longest_context
from headrace.server.json_io import json_response
from headrace.server.options import ServerOptions


def routes(async_engine: AsyncEngine) -> list[Route]:
    created = int(time.time())

    async def models(http: Request) -> Response:
        engine, options = async_engine.engine, ServerOptions.of(http)
        name, requested = options.model_name(engine), http.path_params.get("name")
        trained = longest_context(engine.file.metadata)
        model = {
            "id": name,
            "aliases": options.aliases or [name],
            "object": "model",
            "created": created,
            "owned_by": "headrace",
            "type": "model",
            "display_name": name,
            "created_at": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(created)),
            "meta": {"n_ctx": async_engine.context, "n_ctx_train": trained, "n_vocab": engine.tokenizer.size},
        }
        if requested is None:
            paging = {"has_more": False, "first_id": name, "last_id": name}
            return json_response({"object": "list", "data": [model], **paging})
        if requested not in (name, *options.aliases):
            raise HTTPException(404, f"there is no model {requested!r} here, only {name!r}")
        return json_response(model)

    return [Route(path, models) for path in ("/models", "/v1/models", "/v1/models/{name:path}")]
