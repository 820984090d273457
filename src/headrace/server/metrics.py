from collections.abc import Iterator

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from headrace.engine.async_engine import AsyncEngine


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
        conversations, tokens, nbytes = zip(*scheduler.cache.usage(), strict=True)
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
