"""`headrace serve` with several models: how flags and presets reach them, and real switches."""

import math
import os
import signal
import stat
import subprocess
import sys
from contextlib import contextmanager

import httpx
import psutil
import pytest
import typer.main
from server.scripted import wait_until

from headrace.cli import main
from headrace.server.router import app

PATIENCE = 120
PRESETS = """version = 1
[*]
c = 8192  ; for all
temp = 0.5

# In the folder.
[mill]
LLAMA_ARG_CTX_SIZE = 4096
no-mmap = true
alias = wheel, race
load-on-startup = true

[weir]
model = "/models/C# weir.gguf"
chat-template-kwargs = {"enable_thinking": false}
hf-token = secret
sleep-idle-seconds = 5
stop-timeout = 7

[owner/repo:Q8_0]
"""


@pytest.fixture(scope="module")
def command():
    return typer.main.get_command(main.build_app())  # which is most of a run's time


@pytest.fixture
def presets(cli, command, monkeypatch, tmp_path):
    """Runs `serve` as far as its presets."""
    found = {}

    @contextmanager
    def listening(config, *_, **__):
        found.update({preset.name: preset for preset in config.read_presets()})
        yield

    def run(*words, text=None, status=0):
        found.clear()
        if text is not None:
            (tmp_path / "models.ini").write_bytes(text if isinstance(text, bytes) else text.encode())
            words += "--models-preset", "models.ini"
        errors = cli("serve", *words, status=status).err
        return errors if status else dict(found)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(main, "build_app", lambda *_: command)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(app, "listening", listening)
    monkeypatch.setattr(signal, "pause", lambda: None)
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    return run


def touch(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(b"GGUF")


def test_a_folders_models_have_llama_servers_names(presets, tmp_path):
    shards = "big/big-Q2_K-00001-of-00002.gguf", "big/big-Q2_K-00002-of-00002.gguf"
    others = "big/mmproj-F16.gguf", "mtp-mill.gguf", "._mill.gguf", "notes/readme.txt", "folder/config.json"
    touch(tmp_path / "models", "mill.gguf", "two/Q4_0.gguf", "two/Q8_0.gguf", *shards, *others)
    found = presets("models", "--cache-disk", 0)
    assert {name: preset.arguments[1] for name, preset in found.items()} == {
        "big": f"models/{shards[0]}",
        "folder": "models/folder",
        "mill": "models/mill.gguf",
        "two/Q4_0": "models/two/Q4_0.gguf",
        "two/Q8_0": "models/two/Q8_0.gguf",
    }
    assert not (tmp_path / "cache").exists()


def test_the_command_line_comes_before_a_section_and_that_before_the_shared_one(
    presets, tmp_path, monkeypatch
):
    touch(tmp_path / "models", "mill.gguf")
    monkeypatch.setenv("LLAMA_ARG_LOG_DISABLE", "0")
    words = "--models-dir", "models", "--temp", 0.25, "--api-key", "key", "--port", 1, "--cache-dir", "kept"
    found = presets(*words, text=PRESETS)
    mill, weir, remote = found.values()
    common = "--temp", "0.25", "--cache-dir", "kept", "--alias"
    assert mill.arguments[:4] == ("--ctx-size", "4096", "--temp", "0.25")
    assert {*mill.arguments[4:]} == {"--model", "models/mill.gguf", "--no-mmap", *common[2:], "mill"}
    assert (mill.aliases, mill.load_on_startup, mill.idle_seconds) == (("wheel", "race"), True, math.inf)
    assert {"8192", "/models/C# weir.gguf", '{"enable_thinking": false}', *common} <= {*weir.arguments}
    assert "secret" not in weir.arguments
    assert [*weir.environment.values()] == ["secret"]
    assert (weir.idle_seconds, weir.stop_seconds, remote.idle_seconds) == (5, 7, 1800)
    assert remote.arguments[4:6] == ("--hf-repo", "owner/repo:Q8_0")
    assert "LLAMA_ARG_LOG_DISABLE" not in os.environ
    untidy = PRESETS.replace("\n", " \t\r\n\r\n  ").replace(" = ", "=").replace("alias", "Alias")
    for encoding in ("utf-8-sig", "utf-16"):
        assert presets(*words, text=untidy.encode(encoding)) == found


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[a]\nmodel a.gguf", "models.ini, line 2: expected [name] or key = value, not 'model a.gguf'"),
        ("[a]\nctx = 1", "line 2: ctx: `headrace serve` has no such flag"),
        ("[a]\nc = many", "line 2: c: "),
        ("[a]\njinja = perhaps", "line 2: jinja: expected true or false"),
        ("[*]\napi-key = key", "line 2: api-key: keys are for the whole server"),
        ("[a]\nm = a\n[a]", "line 3: there is a section [a] already"),
        ("[a]\nm = a\n[b]\nm = b\nalias = a", "the name 'a' is both [a]'s and [b]'s"),
        ("model = a", "belong under its [name]"),
        ("[a]\nc = 1", "there are no models in models.ini"),
    ],
)
def test_a_mistake_in_the_presets_is_named(presets, text, message):
    assert message in presets(text=text, status=1)


def test_a_models_own_cache_is_not_cut_to_the_temporary_ones_size(presets):
    kept, temporary = presets(text="[a]\nm = a\ncache-dir = kept\n[b]\nm = b").values()
    assert kept.arguments == ("--model", "a", "--cache-dir", "kept", "--alias", "a")
    assert (kept.cache_is_temporary, temporary.cache_is_temporary) == (False, True)
    assert "--cache-disk" in temporary.arguments


def test_one_model_is_routed_only_to_unload_it(presets, tmp_path):
    touch(tmp_path, "mill.gguf")
    (preset,) = presets("mill.gguf", "--sleep-idle-seconds", 9).values()
    assert (preset.name, preset.idle_seconds, preset.load_on_startup) == ("mill.gguf", 9, True)
    assert preset.cache_is_temporary
    assert not list((tmp_path / "cache/headrace/router").iterdir())
    assert "give either" in presets("mill.gguf", "--models-dir", ".", status=1)


@contextmanager
def started(folder, *words):
    command = [sys.executable, "-m", "headrace", "serve", *map(str, words), "--port", "0", "--api-key", "1,2"]
    environment = os.environ | {"XDG_CACHE_HOME": str(folder)}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as process:
        try:
            url = next(line for line in process.stderr if "Listening" in line).split()[-1]
            with httpx.Client(base_url=url, headers={"X-Api-Key": "1"}, trust_env=False) as client:
                client.timeout = PATIENCE
                yield process, client
        finally:
            process.kill()


@pytest.mark.thorough
def test_conversations_survive_a_switch_and_no_child_survives_the_router(tiny, tmp_path):
    (models := tmp_path / "models").mkdir()
    (models / "a.gguf").symlink_to(tiny.gguf("qwen3moe"))
    (models / "b.gguf").symlink_to(tiny.gguf("qwen3"))
    (models / "broken.gguf").write_bytes(b"not a model, but long enough to be taken for one")
    words, home = (models, "--device", "cpu", "-c", 256), tmp_path / "headrace/router"
    prompt = {"model": "a", "prompt": list(range(40, 70)), "n_predict": 0}
    chat = {"model": "a", "input": "Hello", "max_output_tokens": 2}
    with started(tmp_path, *words) as (process, client):
        client.post("/completion", json=prompt).raise_for_status()
        chat["previous_response_id"] = client.post("/v1/responses", json=chat).json()["id"]
        (first,) = psutil.Process(process.pid).children()
        socket = first.cmdline()[first.cmdline().index("--host") + 1]
        with httpx.Client(transport=httpx.HTTPTransport(uds=socket), trust_env=False) as direct:
            assert direct.get("http://localhost/props").status_code == 401
        assert all(connection.family.name == "AF_UNIX" for connection in first.net_connections("all"))

        assert client.post("/completion", json=prompt | {"model": "b"}).json()["model"] == "b"
        assert not first.is_running()
        failure = client.post("/completion", json=prompt | {"model": "broken"}).json()["error"]["message"]
        assert "failed to load" in failure and "broken.gguf" in failure
        assert {stat.S_IMODE(path.stat().st_mode) for path in home.rglob("*")} == {0o700, 0o600}

        longer = prompt | {"prompt": list(range(40, 72))}
        assert client.post("/completion", json=longer).json()["timings"]["cache_n"] == 30
        assert client.post("/v1/responses", json=chat).status_code == 200
        assert client.post("/v1/responses", json=chat, headers={"X-Api-Key": "2"}).status_code == 400
        (last,) = psutil.Process(process.pid).children()
    wait_until(lambda: not last.is_running() or last.status() == psutil.STATUS_ZOMBIE)

    (abandoned,) = home.iterdir()
    with started(tmp_path, *words) as (process, client):
        assert not abandoned.exists()
        assert client.get("/props?model=b").json()["model_alias"] == "b"
        (last,) = psutil.Process(process.pid).children()
        process.terminate()
        assert process.wait(PATIENCE) == 0
        assert not last.is_running()
        assert "Traceback" not in process.stderr.read()
    assert not list(home.iterdir())
