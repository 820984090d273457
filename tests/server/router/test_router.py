"""The router over real sockets and processes. Its children are fakes, so that each switch is quick."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from http.client import HTTPConnection
from pathlib import Path

import httpx
import psutil
import pytest
from server.scripted import PATIENCE, wait_until

from headrace import limits
from headrace.server import sse
from headrace.server.auth import AccessPolicy
from headrace.server.router import child, relay
from headrace.server.router.app import listening
from headrace.server.router.presets import Preset
from headrace.server.router.routes import RouterConfig

FAKE_CHILD = Path(__file__).with_name("fake_child.py")


class Rig(ExitStack):
    def __init__(self, folder):
        super().__init__()
        self.folder, self.threads = folder, ThreadPoolExecutor(8)
        (folder / "log").touch()

    def preset(self, name, **fields):
        return Preset(name, ("--alias", name, "--folder", str(self.folder)), **fields)

    def start(self, *presets, **config):
        self.presets = [self.preset(one) if isinstance(one, str) else one for one in presets]
        config = RouterConfig(lambda: self.presets, **config)
        url = self.enter_context(listening(config, "127.0.0.1", 0, AccessPolicy(("key",))))
        self.http = httpx.Client(base_url=url, headers={"X-Api-Key": "key"}, trust_env=False, verify=False)
        self.http.timeout = PATIENCE

    def post(self, model, tag=None, path="/completion", **fields):
        return self.http.post(path, json={"model": model, "tag": tag, **fields})

    def begin(self, *arguments, **fields):
        return self.threads.submit(self.post, *arguments, **fields)

    def stall(self, name):
        """Stalls the load of this model, or the request with this tag. Returns what ends that."""
        (path := self.folder / f"stall-{name}").touch()
        return path.unlink

    def log(self):
        return (self.folder / "log").read_text().splitlines()

    def status(self, name):
        return self.http.get(f"/v1/models/{name}").json()["status"]

    def await_log(self, line):
        wait_until(lambda: line in self.log())

    def await_status(self, name, value):
        wait_until(lambda: self.status(name)["value"] == value)


def children():
    return [one for one in psutil.Process().children() if str(FAKE_CHILD) in one.cmdline()]


def events(text):
    return [json.loads(line[6:]) for line in text.splitlines() if line.startswith("data: ")]


@pytest.fixture
def rig(tmp_path, monkeypatch):
    monkeypatch.setattr(child, "COMMAND", (sys.executable, "-IS", str(FAKE_CHILD)))
    monkeypatch.setattr(child, "LOADING_POLL_SECONDS", 0.02)
    with Rig(tmp_path) as rig:
        yield rig
    rig.http.close()
    assert not children()


def test_a_request_goes_unchanged_to_the_model_that_it_names(rig):
    rig.start(rig.preset("a", aliases=("first",)), "owner/b:Q8_0")
    body = '{ "model": "first", "temperature": 1.50, "prompt": "é" }'
    reply = rig.http.post("/v1/messages?beta=true", content=body).json()
    assert reply == {"model": "a", "path": "/v1/messages?beta=true", "body": body}
    assert rig.http.post("/slots/0?action=erase&model=a").json()["model"] == "a"
    assert rig.post("a", refuse=True, stream=True).status_code == 400
    assert rig.http.get("/props", params={"model": "hf.co/owner/b:q8_0"}).json()["model"] == "owner/b:Q8_0"
    listed = [(one["id"], one["status"], one["meta"]) for one in rig.http.get("/models").json()["data"]]
    meta = {"n_ctx": 64}
    assert listed == [("a", {"value": "unloaded"}, meta), ("owner/b:Q8_0", {"value": "loaded"}, meta)]


def test_a_refused_request_loads_nothing(rig):
    rig.start("a", "b")
    for response, status, message in (
        (rig.post("c"), 400, "model 'c' not found; this server has a, b"),
        (rig.post(None), 400, "model name is missing from the request"),
        (rig.post(7), 400, "model: Input should be a valid string"),
        (rig.http.post("/completion", content="{"), 400, "not valid JSON"),
        (rig.post("a", path="/completion?autoload=false"), 400, "model is not loaded"),
        (rig.http.get("/metrics?model=a"), 400, "model is not loaded"),
        (rig.http.get("/api/tags"), 404, "Not Found"),
        (rig.post("c", path="/models/load"), 404, "not found"),
        (rig.post("a", path="/models/unload"), 400, "model is not running"),
        (rig.http.delete("/models?model=a"), 501, "headrace rm"),
        (rig.http.post("/completion", json={"model": "a"}, headers={"X-Api-Key": "no"}), 401, "API key"),
    ):
        assert response.status_code == status
        assert message in response.json()["error"]["message"]
    assert rig.post("c", path="/v1/messages").json()["type"] == "error"
    assert rig.http.get("/props").json()["role"] == "router"
    assert rig.http.get("/health").status_code == rig.http.get("/").status_code == 200
    assert rig.log() == []


def test_a_switch_waits_for_running_replies_and_later_ones_wait_for_it(rig):
    rig.start("a", "b")
    release = rig.stall("1")
    replies = [rig.begin("a", "1", stream=True)]
    rig.await_log("begin 1")
    replies.append(rig.begin("b", "2"))
    rig.await_status("b", "loading")
    with rig.http.stream("GET", "/models/sse") as changes:
        replies.append(rig.begin("a", "3"))
        assert rig.http.get("/slots?model=a").json()["model"] == "a"
        release()
        statuses = (event for line in changes.iter_lines() for event in events(line) if event["model"] == "b")
        assert next(statuses) == {"model": "b", "event": "status_change", "data": {"status": "loaded"}}
    assert events(replies[0].result().text) == [{"first": "a"}, "end"]
    assert [reply.result().json()["model"] for reply in replies[1:]] == ["b", "a"]
    assert ", ".join(rig.log()) == (
        "load a, begin 1, end 1, stop a, load b, begin 2, end 2, stop b, load a, begin 3, end 3"
    )


def test_the_least_recently_used_makes_way_and_loads_take_turns(rig):
    release = rig.stall("a")
    rig.start(*(rig.preset(name, load_on_startup=True) for name in "ab"), "c", capacity=2)
    rig.await_log("load a")
    assert len(children()) == 1
    release()
    for name in "bac":
        rig.post(name).raise_for_status()
    assert [line for line in rig.log() if "None" not in line] == ["load a", "load b", "stop b", "load c"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_reaches_the_child_and_calls_off_a_switch(rig, stream):
    rig.start("a", "b")
    rig.stall("1")
    with ExitStack() as first, ExitStack() as second:
        for stack, model, tag in ((first, "a", "1"), (second, "b", "2")):
            connection = stack.enter_context(closing(HTTPConnection("127.0.0.1", rig.http.base_url.port)))
            body = json.dumps({"model": model, "tag": tag, "stream": stream})
            connection.request("POST", "/completion", body, {"X-Api-Key": "key"})
            rig.await_log("begin 1")
        rig.await_status("b", "loading")
        second.close()
        rig.await_status("b", "unloaded")
    rig.await_log("left 1")
    rig.post("a", "3").raise_for_status()
    assert rig.log() == ["load a", "begin 1", "left 1", "begin 3", "end 3"]


def test_a_failure_reaches_the_client_and_stops_no_other_model(rig):
    rig.start("a", "broken")
    failed = rig.post("broken", stream=True)
    assert failed.status_code == 500
    assert failed.json()["error"]["message"] == "the model 'broken' failed to load: broken.gguf is cut short"
    status = {"value": "unloaded", "failed": True, "exit_code": 1, "error": "broken.gguf is cut short"}
    assert rig.status("broken") == status
    first, last = events(rig.post("a", stream=True, crash=True).text)
    assert first == {"first": "a"}
    assert last["error"]["message"].startswith("the model 'a' failed: its process was killed")
    assert rig.post("a").json()["model"] == "a"


@pytest.mark.parametrize(
    ("model", "path", "keep_alive", "last"),
    [
        ("a", "/v1/chat/completions", ":", '"end"'),
        ("broken", "/v1/messages", "event: ping", '{"type":"error","error":{"message":"the model \'broken\''),
        ("broken", "/v1/responses", "event: keepalive", '{"type":"response.failed"'),
    ],
)
def test_a_stream_is_kept_alive_through_a_load(rig, monkeypatch, model, path, keep_alive, last):
    monkeypatch.setattr(sse, "KEEP_ALIVE_SECONDS", 0.02)
    monkeypatch.setattr(relay, "RESPONSES_COMMENTS", 1)
    rig.start(model)
    release = rig.stall(model)
    with rig.http.stream("POST", path, json={"model": model, "stream": True}) as response:
        assert response.headers["content-type"] == "text/event-stream"
        assert keep_alive in (lines := response.iter_lines())
        release()
        assert [line for line in lines if line][-1].startswith(f"data: {last}")


def test_a_route_that_never_streams_keeps_its_form_through_a_load(rig, monkeypatch):
    monkeypatch.setattr(sse, "KEEP_ALIVE_SECONDS", 0.001)
    rig.start("a")
    assert rig.post("a", path="/v1/messages/count_tokens", stream=True, refuse=True).status_code == 400


def test_the_queue_is_bounded_and_fails_when_the_server_stops(rig, monkeypatch):
    monkeypatch.setattr(limits, "WAITING_REQUESTS", 1)
    rig.start("a", "b")
    rig.stall("a")
    waiting = rig.begin("a")
    rig.await_log("load a")
    assert rig.post("b").status_code == 503
    rig.close()
    assert waiting.result().json()["error"]["message"] == "the server is stopping"


def test_a_model_is_unloaded_when_idle_or_faulty_and_polls_do_not_count(rig, monkeypatch):
    monkeypatch.setattr(child, "POLL_SECONDS", 0.05)
    rig.start(rig.preset("a", idle_seconds=0.2, load_on_startup=True), single=True)
    release, reply = rig.stall("1"), rig.begin("any name", "1")
    rig.await_log("begin 1")
    (rig.folder / "fault").touch()
    wait_until(lambda: not (rig.folder / "fault").exists())
    release()
    assert reply.result().status_code == 200
    rig.await_log("stop a")
    rig.post(None).raise_for_status()
    wait_until(lambda: rig.http.get("/slots").status_code == 400)
    rig.await_status("a", "sleeping")
    assert rig.http.get("/props").json()["is_sleeping"]
    assert not children()


def test_models_are_loaded_unloaded_and_listed_again_by_hand(rig):
    rig.start("a", rig.preset("deaf", stop_seconds=0), autoload=False)
    assert rig.post("a").json()["error"]["message"] == "model is not loaded"
    assert rig.post("deaf", path="/models/load").json() == {"success": True}
    assert rig.post("deaf", path="/models/load").json()["error"]["message"] == "model is already running"
    assert rig.post("deaf").json()["model"] == "deaf"
    assert rig.post("deaf", path="/models/unload").json() == {"success": True}
    assert not children()
    rig.post("a", path="/completion?autoload=true").raise_for_status()
    rig.presets = [rig.preset("b")]
    assert [one["id"] for one in rig.http.get("/models?reload=1").json()["data"]] == ["b"]
    rig.await_log("stop a")
