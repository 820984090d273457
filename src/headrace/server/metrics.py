"""Prometheus metrics, under llama-server's names where it has them, and the figures of recent requests."""

import time
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from headrace.engine.async_engine import AsyncEngine
from headrace.server.json_io import Json, json_response
from headrace.server.request_log import RequestLog, RequestRecord

_TIERS = ("card", "ram", "disk")  # label values; the first is the GPU
# By hand, since prometheus_client would add `_total` to a counter's name.
_LONGEST = """# HELP llamacpp:n_tokens_max Most tokens in a prompt and its reply
# TYPE llamacpp:n_tokens_max counter
llamacpp:n_tokens_max {}
"""


def routes(async_engine: AsyncEngine) -> list[Route]:
    registry = CollectorRegistry()
    registry.register(_EngineCollector(async_engine))

    started = b"Process-Start-Time-Unix", b"%d" % time.time()

    async def metrics(_: Request) -> Response:
        text = generate_latest(registry).decode() + _LONGEST.format(async_engine.scheduler.totals.longest)
        response = Response(text, media_type="text/plain; version=0.0.4")
        response.raw_headers.append(started)  # in llama-server's case, which Starlette would lower
        return response

    return [Route("/metrics", metrics), Route("/requests", _recent_requests)]


async def _recent_requests(http: Request) -> Response:
    return json_response([_figures(record) for record in reversed(RequestLog.of(http).recent)])


def _figures(record: RequestRecord) -> Json:
    timings = record.timings._asdict() if record.timings else {}
    return vars(record) | {"timings": timings}


class _EngineCollector(Collector):
    def __init__(self, async_engine: AsyncEngine) -> None:
        self._async_engine = async_engine

    def collect(self) -> Iterator[Metric]:
        engine, scheduler = self._async_engine.check_ready()
        totals, tiers = scheduler.totals, engine.tiers
        for name, description, value in (
            ("llamacpp:prompt_tokens", "Prompt tokens prefilled", totals.prefilled),
            ("llamacpp:prompt_tokens_cached", "Prompt tokens reused", totals.cached),
            ("llamacpp:n_decode", "Forward passes", totals.passes),
            ("llamacpp:prompt_seconds", "Time spent in prefill", totals.prefill_seconds),
            ("llamacpp:tokens_predicted", "Tokens generated", totals.generated),
            ("llamacpp:tokens_predicted_seconds", "Time spent in decode", totals.decode_seconds),
            ("llamacpp:spec_decode_num_draft_tokens", "Draft tokens verified", totals.drafted),
            ("llamacpp:spec_decode_num_accepted_tokens", "Draft tokens accepted", totals.accepted),
            ("llamacpp:spec_decode_num_drafts", "Drafts verified", totals.verify_steps),
            ("headrace:cached_tokens", "Prompt tokens reused", totals.cached),
            ("headrace:expert_bytes", "Bytes of experts transferred to the device", engine.bytes_moved),
            ("headrace:disk_bytes", "Bytes of experts read from disk", tiers.bytes_read),
        ):
            yield CounterMetricFamily(name, description, value)
        uses = CounterMetricFamily("headrace:expert_uses", "Experts that were routed to", labels=["outcome"])
        for outcome in ("cached", "fetched", "on_cpu"):
            uses.add_metric([outcome], getattr(tiers.uses, outcome))
        yield uses
        running = sum(state is not None for state in scheduler.slots)
        for name, description, value in (
            ("llamacpp:requests_processing", "Requests running", running),
            ("llamacpp:requests_deferred", "Requests waiting", self._async_engine.waiting),
            ("llamacpp:prompt_tokens_seconds", "Prefill rate of the latest request", totals.prefill_rate),
            ("llamacpp:predicted_tokens_seconds", "Decode rate of the latest request", totals.decode_rate),
            (
                "llamacpp:n_busy_slots_per_decode",
                "Mean requests in a pass",
                totals.sequences / (totals.passes or 1),
            ),
            ("headrace:device_bytes", "Bytes allocated on the GPU", engine.device_bytes),
            (
                "headrace:kv_cache_bytes",
                "Bytes set aside for the KV cache and states",
                engine.plan.state_bytes,
            ),
        ):
            yield GaugeMetricFamily(name, description, value)
        expert_bytes = tiers.card_bytes, tiers.ram_bytes, tiers.disk_bytes
        embeddings = sum(table.tensor.nbytes for table in engine.model.embeddings)
        ngrams = engine.model.ngrams.tensor.nbytes if engine.model.ngrams else 0
        dense_bytes = engine.plan.footprint.weights, embeddings, ngrams
        conversations, tokens, nbytes = zip(*scheduler.cache.usage(), strict=True)
        for name, description, values in (
            ("expert_tier_bytes", "Bytes of experts in each tier", expert_bytes),
            ("dense_tier_bytes", "Bytes of the other weights in each tier", dense_bytes),
            ("conversations", "Conversations in the prefix cache", conversations),
            ("conversation_tokens", "Tokens in the prefix cache", tokens),
            ("conversation_bytes", "Bytes of state in the prefix cache", nbytes),
        ):
            family = GaugeMetricFamily(f"headrace:{name}", description, labels=["tier"])
            for tier, value in zip(_TIERS, values, strict=True):
                family.add_metric([tier], value)
            yield family
