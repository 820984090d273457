"""/v1/models. Anthropic's API has the same route, so a model has the fields of both."""

import time

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from headrace.engine.async_engine import AsyncEngine
from headrace.server.json_io import json_response


def routes(async_engine: AsyncEngine) -> list[Route]:
    created = int(time.time())

    async def models(http: Request) -> Response:
        engine = async_engine.engine
        name, requested = engine.file.path.name, http.path_params.get("name")
        model = {
            "id": name,
            "object": "model",
            "created": created,
            "owned_by": "headrace",
            "type": "model",
            "display_name": name,
            "created_at": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(created)),
            "meta": {"n_ctx": engine.context, "n_vocab": engine.tokenizer.size},
        }
        if requested is None:
            paging = {"has_more": False, "first_id": name, "last_id": name}
            return json_response({"object": "list", "data": [model], **paging})
        if requested != name:
            raise HTTPException(404, f"there is no model {requested!r} here, only {name!r}")
        return json_response(model)

    return [Route(path, models) for path in ("/models", "/v1/models", "/v1/models/{name:path}")]
