"""API keys, origins and hosts, over HTTP."""

from base64 import b64encode
from contextlib import nullcontext

import httpx
import pytest
from server.scripted import PATIENCE, ScriptedEngine, running

from headrace.engine.async_engine import AsyncEngine
from headrace.hosts import AllowedHosts
from headrace.server.app import listening
from headrace.server.auth import AccessPolicy

PAGE = "http://localhost:3000"


@pytest.fixture(scope="module")
def locked():
    async_engine = AsyncEngine()
    access = AccessPolicy(("one", "twö"), (PAGE,), AllowedHosts(names=["llm.example"]))
    with (
        listening(async_engine, "127.0.0.1", 0, access) as url,
        running(async_engine, lambda: nullcontext(ScriptedEngine())),
        httpx.Client(base_url=url, timeout=PATIENCE, trust_env=False) as client,
    ):
        yield client


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Authorization": "Bearer one"}, 200),
        ({"X-Api-Key": "twö".encode()}, 200),
        ({"Authorization": "Basic " + b64encode(b"anyone:one").decode()}, 200),
        ({"Authorization": "Basic " + b64encode(b"one:").decode()}, 401),
        ({"Authorization": "Basic o"}, 401),
        ({}, 401),
        ({"Authorization": "Bearer on"}, 401),
        ({"X-Api-Key": b"\xff"}, 401),
        ({"Host": "localhost/health?"}, 403),
    ],
)
def test_a_key_goes_in_either_apis_header(locked, headers, status):
    assert locked.post("/completion", json={"prompt": ">"}, headers=headers).status_code == status


def test_only_health_needs_no_key(locked):
    assert locked.get("/health").status_code == 200
    for path in ("/", "/page.js", "/props", "/slots", "/metrics", "/requests", "/markdown", "/v1/models"):
        assert locked.get(path).json()["error"]["type"] == "authentication_error"
    error = locked.post("/v1/messages", json={}).json()
    assert (error["type"], error["error"]["type"]) == ("error", "authentication_error")


def test_a_web_page_is_refused_by_default(http):
    reply = http.post("/completion", content='{"prompt": "a"}', headers={"Origin": PAGE})
    assert (reply.status_code, reply.json()["error"]["type"]) == (403, "permission_error")
    assert "access-control-allow-origin" not in reply.headers


@pytest.mark.parametrize(
    ("host", "origin", "status"),
    [
        ("127.0.0.1:8080", "http://127.0.0.1:8080", 200),
        ("[::1]:8080", "http://[::1]:8080", 200),
        ("localhost:8080", "http://localhost:3000", 403),
        ("rebound.example:8080", "http://rebound.example:8080", 403),
    ],
)
def test_the_servers_own_page_may_call_unless_it_was_reached_by_a_name(http, host, origin, status):
    assert http.post("/tokenize", json={}, headers={"Host": host, "Origin": origin}).status_code == status


def test_only_a_listed_page_may_call(locked):
    asking = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "x-api-key"}
    assert locked.options("/completion", headers={"Origin": PAGE} | asking).status_code == 200

    def call(origin):
        return locked.post(
            "/completion", json={"prompt": ">"}, headers={"Origin": origin, "X-Api-Key": "one"}
        )

    allowed = call(PAGE)
    assert (allowed.status_code, allowed.headers["access-control-allow-origin"]) == (200, PAGE)
    assert call(PAGE + "1").status_code == 403


@pytest.mark.parametrize("path", ["/", "/page.js", "/health", "/props", "/slots", "/metrics", "/nowhere"])
def test_a_foreign_host_is_refused_on_every_route(http, path):
    reply = http.get(path, headers={"Host": "rebound.example:8080"})
    assert (reply.status_code, reply.json()["error"]["type"]) == (403, "permission_error")
    assert "--allowed-hosts rebound.example" in reply.json()["error"]["message"]


@pytest.mark.parametrize(("origin", "status"), [("https://llm.example", 200), ("https://b.example", 403)])
def test_the_page_works_behind_a_listed_proxy(locked, origin, status):
    headers = {"Host": "llm.example", "Origin": origin, "X-Api-Key": "one"}
    assert locked.post("/tokenize", json={}, headers=headers).status_code == status
