"""The figures that the page shows."""

import httpx
from gguf import GGUFReader
from prometheus_client.parser import text_string_to_metric_families
from server.scripted import PATIENCE, wait_until
from support.serving import serving

from headrace.server.app import listening


def test_weights_and_recent_requests(tiny_gguf):
    with (
        serving(tiny_gguf, context=64) as async_engine,
        listening(async_engine, "127.0.0.1", 0) as url,
        httpx.Client(base_url=url, timeout=PATIENCE, trust_env=False) as client,
    ):
        for tokens in (2, 3):
            client.post("/completion", json={"prompt": "private", "n_predict": tokens, "ignore_eos": True})
        wait_until(lambda: len(client.get("/requests").json()) == 2)
        requests = client.get("/requests")
        families = text_string_to_metric_families(client.get("/metrics").text)
        assert client.get("/props").json()["device"] == "CPU"

    figures = [(one["route"], one["outcome"], one["timings"]["generated"]) for one in requests.json()]
    assert figures == [("/completion", "max_tokens", 3), ("/completion", "max_tokens", 2)]
    assert "private" not in requests.text

    [dense] = (family for family in families if family.name == "headrace:dense_tier_bytes")
    [embeddings] = (one for one in GGUFReader(tiny_gguf).tensors if one.name == "token_embd.weight")
    tiers = {sample.labels["tier"]: sample.value for sample in dense.samples}
    assert (tiers["card"] > 0, tiers["ram"], tiers["disk"]) == (True, embeddings.n_bytes, 0)
