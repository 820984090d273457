"""/health, /props and /slots."""

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from headrace.engine.async_engine import AsyncEngine
from headrace.engine.output import RequestState
from headrace.engine.request import PrefillProgress
from headrace.server.auth import HEALTH_PATHS
from headrace.server.json_io import Json, json_response
from headrace.server.media import MEDIA_MARKER
from headrace.server.options import ServerOptions
from headrace.version import build_info


def routes(async_engine: AsyncEngine) -> list[Route]:
    build = build_info()

    async def health(_: Request) -> Response:
        async_engine.check_health()
        return json_response({"status": "ok"})

    async def props(http: Request) -> Response:
        engine, options = async_engine.engine, ServerOptions.of(http)
        properties = {
            "default_generation_settings": {
                "n_ctx": async_engine.context,
                "params": options.defaults(engine),
            },
            "total_slots": engine.slots,
            "model_path": str(engine.file.path),
            "model_alias": options.model_name(engine),
            "chat_template": engine.template.source if engine.template.present else "",
            "bos_token": "",
            "eos_token": "",
            **engine.template.end_tokens,
            "modalities": {"vision": bool(engine.images), "audio": False},
            "media_marker": MEDIA_MARKER,
            "build_info": build,
            "is_sleeping": False,
            "device": engine.device_name,
            "emulated": engine.tiers.emulated,
        }
        return json_response(properties)

    async def slots(_: Request) -> Response:
        engine, scheduler = async_engine.check_ready()
        common = {"n_ctx": async_engine.context, "speculative": engine.drafts}
        statuses = map(_slot_status, scheduler.slots)
        return json_response([{"id": id, **common, **status} for id, status in enumerate(statuses)])

    return [*(Route(path, health) for path in HEALTH_PATHS), Route("/props", props), Route("/slots", slots)]


def _slot_status(state: RequestState | None) -> Json:
    if state is None:
        return {"is_processing": False}
    progress = state.progress or PrefillProgress(len(state.output.request.prompt), 0, 0, 0.0)
    return {
        "is_processing": True,
        "n_prompt_tokens": progress.total,
        "n_prompt_tokens_cache": progress.cached,
        "n_prompt_tokens_processed": progress.done - progress.cached,
        "prompt_ms": 1e3 * progress.seconds,
        "next_token": [{"n_decoded": state.output.generated}],
        "predicted_ms": 1e3 * state.output.decode_seconds,
        **({"cancelled": True} if state.cancelled else {}),  # its prefill goes on, for the prefix cache
    }
