"""/v1/models. Anthropic's API has the same route, so a model has the fields of both."""

import time
from collections.abc import Sequence

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from headrace.engine.async_engine import AsyncEngine, longest_context
from headrace.server.json_io import Json, json_response
from headrace.server.options import ServerOptions

MODEL_PATHS = ("/models", "/v1/models", "/v1/models/{name:path}")


def routes(async_engine: AsyncEngine) -> list[Route]:
    created = int(time.time())

    async def models(http: Request) -> Response:
        engine, options = async_engine.engine, ServerOptions.of(http)
        trained = longest_context(engine.file.metadata)
        meta = {"n_ctx": async_engine.context, "n_ctx_train": trained, "n_vocab": engine.tokenizer.size}
        entry = model_entry(options.model_name(engine), options.aliases, created)
        return models_response(http, [entry | {"meta": meta}])

    return [Route(path, models) for path in MODEL_PATHS]


def model_entry(name: str, aliases: Sequence[str], created: int) -> Json:
    return {
        "id": name,
        "aliases": aliases or [name],
        "object": "model",
        "created": created,
        "owned_by": "headrace",
        "type": "model",
        "display_name": name,
        "created_at": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(created)),
    }


def models_response(http: Request, entries: Sequence[Json]) -> Response:
    """Lists the entries, or gives the one that the path names."""
    if (requested := http.path_params.get("name")) is None:
        paging = {"has_more": False, "first_id": entries[0]["id"], "last_id": entries[-1]["id"]}
        return json_response({"object": "list", "data": entries, **paging})
    for entry in entries:
        if requested in (entry["id"], *entry["aliases"]):
            return json_response(entry)
    names = ", ".join(repr(entry["id"]) for entry in entries)
    raise HTTPException(404, f"there is no model {requested!r} here, only {names}")
