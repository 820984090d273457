"""What the server holds and what it has done, under llama-server's names."""

from dataclasses import asdict

from prometheus_client import CollectorRegistry, generate_latest
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from headrace.engine.async_engine import AsyncEngine
from headrace.engine.output import RequestState
from headrace.engine.request import PrefillProgress
from headrace.engine.sampler import SamplingParams
from headrace.server.auth import OPEN_PATHS
from headrace.server.json_io import Json, json_response
from headrace.server.metrics import _Metrics
from headrace.version import build_info


def routes(async_engine: AsyncEngine) -> list[Route]:
    registry, build = CollectorRegistry(), build_info()
    registry.register(_Metrics(async_engine))

    async def health(_: Request) -> Response:
        async_engine.check_health()
        return json_response({"status": "ok"})

    async def props(_: Request) -> Response:
        engine = async_engine.engine
        return json_response(
            {
                "default_generation_settings": {
                    "n_ctx": engine.context,
                    "params": asdict(SamplingParams(seed=-1)),
                },
                "total_slots": engine.slots,
                "model_path": str(engine.file.path),
                "model_alias": engine.file.path.name,
                "chat_template": engine.template.source if engine.template.present else "",
                "bos_token": "",
                "eos_token": "",
                **engine.template.end_tokens,
                "modalities": {"vision": False, "audio": False},
                "build_info": build,
                "is_sleeping": False,
                "emulated": engine.tiers.emulated,
            }
        )

    async def slots(_: Request) -> Response:
        engine, scheduler = async_engine.check_ready()
        common = {"n_ctx": engine.context, "speculative": engine.drafts}
        return json_response(
            [{"id": id, **common, **_work(state)} for id, state in enumerate(scheduler.slots)]
        )

    async def metrics(_: Request) -> Response:
        async_engine.check_ready()
        return Response(generate_latest(registry), media_type="text/plain; version=0.0.4")

    return [
        *(Route(path, health) for path in OPEN_PATHS),
        Route("/props", props),
        Route("/slots", slots),
        Route("/metrics", metrics),
    ]


def _work(state: RequestState | None) -> Json:
    if state is None:
        return {"is_processing": False}
    reading = state.progress or PrefillProgress(len(state.output.request.prompt), 0, 0, 0.0)
    return {
        "is_processing": True,
        "n_prompt_tokens": reading.total,
        "n_prompt_tokens_cache": reading.cached,
        "n_prompt_tokens_processed": reading.done - reading.cached,
        "prompt_ms": 1e3 * reading.seconds,
        "next_token": [{"n_decoded": state.output.generated}],
        "predicted_ms": 1e3 * state.output.decode_seconds,
    }
