import logging
import re
from contextlib import nullcontext
from dataclasses import replace
from types import SimpleNamespace

import httpx
import pytest
from server.scripted import PATIENCE, ScriptedEngine, running, wait_until
from starlette.responses import JSONResponse
from starlette.routing import Route

from headrace.engine.async_engine import AsyncEngine
from headrace.engine.request import Finished, Timings, Token
from headrace.offload.stats import ExpertUses
from headrace.server.app import listening
from headrace.server.request_log import ReplyMeter, RequestLog, RequestRecord


@pytest.fixture
def server(caplog):
    caplog.set_level(logging.INFO, "headrace")
    async_engine, engine = AsyncEngine(), ScriptedEngine()
    recent = Route("/recent", lambda http: JSONResponse([one.route for one in RequestLog.of(http).recent]))

    def lines(count):
        """With every time and rate as X."""

        def logged():
            return [one.message for one in caplog.records if one.name.endswith("request_log")]

        wait_until(lambda: len(logged()) >= count)
        return [re.sub(r"\d+\.\d+", "X", line) for line in logged()]

    with (
        listening(async_engine, "127.0.0.1", 0, extra_routes=[recent]) as url,
        running(async_engine, lambda: nullcontext(engine)),
        httpx.Client(base_url=url, timeout=PATIENCE, trust_env=False) as client,
    ):
        yield SimpleNamespace(client=client, engine=engine, lines=lines)


def test_each_request_has_one_line_and_no_text(server, caplog):
    server.client.get("/health")
    server.client.post("/completion", json={"prompt": "secret>"})
    server.client.post("/v1/completions", json={"prompt": "secret>Hello>", "max_tokens": 2, "stream": True})
    server.client.post("/completion", json={"prompt": "secret>", "top_k": "secret"})
    server.client.post("/completion", json={"prompt": "secret" * 20})
    server.client.post("/no%0Aline")
    assert server.lines(5) == [
        "POST /completion 200 in X s, stop_token | cached 0 | prefilled 7 at X t/s"
        " | first token X s | generated 6 at X t/s",
        "POST /v1/completions 200 in X s, max_tokens | cached 12 | prefilled 1 at X t/s"
        " | first token X s | generated 2 at X t/s",
        "POST /completion 400 in X s",
        "POST /completion 400 in X s",
        "POST /no%0Aline 404 in X s",
    ]
    assert not re.search("secret|Hello", caplog.text)
    assert server.client.get("/recent").json() == ["/completion", "/v1/completions"]


def test_a_miss_says_where_the_prompt_first_differed(server):
    for prompt in ("It is 10:15>", "It is 10:20>"):
        server.client.post("/completion", json={"prompt": prompt})
    assert "| cached 9, first difference at token 9 | prefilled 3 at" in server.lines(2)[1]


def test_several_replies_add_up(server):
    server.client.post("/completion", json={"prompt": "a>", "n": 3, "n_predict": 2})
    (line,) = server.lines(1)
    assert "| generated 6 at" in line


def test_a_failed_or_abandoned_request_says_so(server):
    server.client.post("/completion", json={"prompt": "!>"})
    assert server.lines(1)[0].startswith("POST /completion 500 in X s, error | cached 0")
    with server.client.stream("POST", "/completion", json={"prompt": "~>", "stream": True}):
        assert server.engine.stalled.wait(PATIENCE)
    assert server.lines(2)[1].endswith("in X s, cancelled | cached 0 | prefilled 0 | generated 0")


def test_the_hit_rate_is_that_of_the_decode():
    engine = SimpleNamespace(tiers=replace(ScriptedEngine.tiers, uses=ExpertUses(5, 100, 0)))
    meter = ReplyMeter(engine)
    meter.observe(Token(1, "a"))
    engine.tiers = replace(engine.tiers, uses=ExpertUses(35, 106, 4))
    meter.observe(Finished("max_tokens", None, 100, 50, 21, 170, 0.5, 2.0, drafted=12, accepted=9))
    assert meter.timings == Timings(100, 50, 0.5, 21, 2.0, 12, 9)
    record = RequestRecord(0, "/infill", 200, 3, meter.timings, meter.outcome, 1, 10, meter.hit_rate())
    assert str(record) == (
        "/infill 200 in 3.00 s, max_tokens | cached 100 | prefilled 50 at 100.0 t/s | first token 1.00 s"
        " | generated 21 at 10.0 t/s | expert hits 75% | drafts accepted 9/12"
    )
