"""What the server holds and what it has done, under llama-server's names."""

from collections.abc import Iterator
from dataclasses import asdict

from prometheus_client import CollectorRegistry, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from headrace.engine.async_engine import AsyncEngine
from headrace.engine.output import RequestState
from headrace.engine.request import PrefillProgress
from headrace.engine.sampler import Sampling
from headrace.server.guard import OPEN_PATHS
from headrace.server.wire import Json, json_response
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
                "default_generation_settings": {"n_ctx": engine.context, "params": asdict(Sampling(seed=-1))},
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


class _Metrics(Collector):
    def __init__(self, async_engine: AsyncEngine) -> None:
        self._async_engine = async_engine

    def collect(self) -> Iterator[Metric]:
        engine, scheduler = self._async_engine.check_ready()
        totals, tiers, busy = (
            scheduler.totals,
            engine.tiers,
            sum(state is not None for state in scheduler.slots),
        )
        for name, meaning, value in (
            ("llamacpp:prompt_tokens", "Prompt tokens read", totals.prefilled),
            ("llamacpp:prompt_seconds", "Time spent reading them", totals.prefill_seconds),
            ("llamacpp:tokens_predicted", "Tokens written", totals.generated),
            ("llamacpp:tokens_predicted_seconds", "Time spent writing them", totals.decode_seconds),
            ("llamacpp:spec_decode_num_draft_tokens", "Guesses checked", totals.drafted),
            ("llamacpp:spec_decode_num_accepted_tokens", "Guesses that were right", totals.accepted),
            (
                "llamacpp:spec_decode_num_drafts",
                "Times that a reply had guesses checked",
                totals.verify_steps,
            ),
            ("headrace:cached_tokens", "Prompt tokens reused", totals.cached),
            ("headrace:expert_bytes", "Bytes of experts sent to the device", engine.bytes_moved),
            ("headrace:disk_bytes", "Bytes of experts read from disk", tiers.bytes_read),
        ):
            yield CounterMetricFamily(name, meaning, value)
        uses = CounterMetricFamily("headrace:expert_uses", "Experts that layers wanted", labels=["outcome"])
        for outcome, count in tiers.uses._asdict().items():
            uses.add_metric([outcome], count)
        yield uses
        yield GaugeMetricFamily("llamacpp:requests_processing", "Requests being answered", busy)
        yield GaugeMetricFamily("llamacpp:requests_deferred", "Requests waiting", self._async_engine.waiting)
        yield GaugeMetricFamily("headrace:device_bytes", "Allocated on the card", engine.device_bytes)
        conversations, tokens, nbytes = zip(*scheduler.cache.holdings(), strict=True)
        for name, meaning, values in (
            (
                "expert_tier_bytes",
                "Where the experts are",
                (tiers.card_bytes, tiers.ram_bytes, tiers.disk_bytes),
            ),
            ("conversations", "Conversations cached between their turns", conversations),
            ("conversation_tokens", "Their tokens", tokens),
            ("conversation_bytes", "The size of their state", nbytes),
        ):
            family = GaugeMetricFamily(f"headrace:{name}", meaning, labels=["tier"])
            for tier, value in zip(("card", "ram", "disk"), values, strict=True):
                family.add_metric([tier], value)
            yield family
