"""`headrace launch` as far as the command that it runs. tests/agents has the real agents."""

import json
import os
import subprocess
import sys
import tomllib
from contextlib import nullcontext

import pytest
from server.scripted import ChatEngine, running
from starlette.responses import JSONResponse
from starlette.routing import Route

from headrace.cli import launch
from headrace.engine.async_engine import AsyncEngine
from headrace.server.app import listening
from headrace.server.auth import AccessPolicy
from headrace.server.options import ServerOptions

NAME = 'mill\'s "$(best)" 🌊'


@pytest.fixture(scope="module")
def url():
    async_engine, engine = AsyncEngine(), ChatEngine(context=65536)
    with (
        listening(async_engine, "127.0.0.1", 0, AccessPolicy(("k3y",)), (), ServerOptions((NAME,))) as url,
        running(async_engine, lambda: nullcontext(engine)),
    ):
        yield url


@pytest.fixture
def start(cli, url, tmp_path, monkeypatch):
    """Returns the agent's arguments and environment, which `--print` must give it too."""
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setenv("LLAMA_API_KEY", "k3y,other")

    def start(agent):
        show = "import json, os, sys; print(json.dumps([sys.argv[1:], dict(os.environ)]))"
        (tmp_path / agent).write_text(f"#!{sys.executable} -S\n{show}")
        (tmp_path / agent).chmod(0o755)
        started = []
        monkeypatch.setattr(
            os, "execve", lambda _, command, variables: started.extend((command[1:], variables))
        )
        line = "launch", agent, "--url", f"{url}/v1/"
        assert cli(*line, "--", "-p", "--print").err == ""
        printed = cli(*line, "--print", "--", "-p", "--print").out
        words, variables = json.loads(subprocess.check_output(printed, shell=True))
        assert "k3y" not in printed
        assert words == started[0]
        assert all(variables[name] == value for name, value in started[1].items() if name not in os.environ)
        assert words[-2:] == ["-p", "--print"]
        return words[:-2], variables

    return start


def test_claude_code(start, url):
    (flag, settings), variables = start("claude")
    expected = {"ANTHROPIC_BASE_URL": url, "ANTHROPIC_MODEL": NAME, "CLAUDE_CODE_MAX_CONTEXT_TOKENS": "65536"}
    assert json.loads(settings)["env"].items() >= (expected | {"ANTHROPIC_API_KEY": ""}).items()
    assert (flag, variables["ANTHROPIC_AUTH_TOKEN"]) == ("--settings", "k3y")


def test_codex(start, url):
    flags, variables = start("codex")
    config = tomllib.loads("\n".join(flag.removeprefix("-c") for flag in flags))
    provider = config["model_providers"][config["model_provider"]]
    assert (config["model"], config["model_context_window"]) == (NAME, 65536)
    assert (provider["base_url"], variables[provider["env_key"]]) == (f"{url}/v1", "k3y")


def test_opencode(start, url):
    config = json.loads(start("opencode")[1]["OPENCODE_CONFIG_CONTENT"])
    provider = config["provider"]["headrace"]
    assert (config["model"], provider["options"]["baseURL"]) == (f"headrace/{NAME}", f"{url}/v1")
    assert provider["models"] == {NAME: {"limit": {"context": 65536, "output": 8192}}}


def test_a_mistake_names_its_cause(cli, url, monkeypatch):
    monkeypatch.setenv("PATH", "")
    line = "launch", "codex", "--url", url
    assert "API key is missing or wrong" in cli(*line, status=1).err
    assert "no model 'weir'; it has mill" in cli(*line, "--api-key", "k3y", "-m", "weir", status=1).err
    assert cli(*line, "--api-key", "k3y", "--print").out.startswith("HEADRACE_API_KEY=k3y ")
    assert "codex is not on PATH; install" in cli(*line, "--api-key", "k3y", status=1).err


def test_it_waits_for_a_load_and_chooses_among_several_models(cli, monkeypatch):
    monkeypatch.setattr(launch, "POLL_SECONDS", 0)
    models = [{"id": name, "status": {"value": "unloaded"}} for name in ("mill", "weir")]
    loading = [JSONResponse({"error": {"message": "Loading model"}}, 503)] * 3

    def props(http):
        sizes = {
            "default_generation_settings": {
                "n_ctx": {"mill": 8192, "weir": 70000}[http.query_params["model"]]
            }
        }
        return loading.pop() if loading else JSONResponse(sizes)

    routes = [Route("/v1/models", lambda _: JSONResponse({"data": models})), Route("/props", props)]
    with listening(AsyncEngine(), "127.0.0.1", 0, extra_routes=routes) as url:
        line = "launch", "codex", "--print", "--url", url
        assert "choose a model with -m; it has mill, weir" in cli(*line, status=1).err
        waited, warned = cli(*line, "-m", "mill").err.splitlines()
        assert waited.startswith("Waiting")
        assert "8192 tokens is small" in warned
        models[1]["status"]["value"] = "loaded"
        assert "model_context_window=70000" in cli(*line).out
    assert f"no server answers at {url}" in cli(*line, status=1).err
