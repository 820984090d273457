"""`headrace launch` with the real agents, whose own settings point elsewhere."""

import json
import os
import sys

import pytest
from agents.programs import Codex, run
from agents.servers import scripted

from headrace.server.auth import AccessPolicy

pytestmark = pytest.mark.agents

CONTEXT = 60_000
OWN_SETTINGS = {
    "claude": (".claude/settings.json", '{"model": "x", "env": {"ANTHROPIC_BASE_URL": "%s/elsewhere"}}'),
    "codex": (
        ".codex/config.toml",
        'model = "x"\nmodel_provider = "own"\n'
        '[model_providers.own]\nname = "Own"\nbase_url = "%s/elsewhere"\n',
    ),
    "opencode": (
        ".config/opencode/opencode.json",
        '{"$schema": "https://opencode.ai/config.json", "share": "disabled", "model": "own/x", "provider": '
        '{"own": {"npm": "@ai-sdk/openai-compatible", "options": {"baseURL": "%s/elsewhere"}, '
        '"models": {"x": {}}}}}',
    ),
}
TASKS = {
    "claude": ["-p", "Hello"],
    "codex": [*Codex.offline, "exec", "--skip-git-repo-check", "-cmodel_verbosity=low", "Hello"],
    "opencode": ["run", "--pure", "Hello"],
}
OFFLINE = {
    **{
        f"CLAUDE_CODE_DISABLE_{name}": "1"
        for name in ("NONESSENTIAL_TRAFFIC", "OFFICIAL_MARKETPLACE_AUTOINSTALL")
    },
    **{
        f"OPENCODE_DISABLE_{name}": "1"
        for name in ("AUTOUPDATE", "MODELS_FETCH", "DEFAULT_PLUGINS", "LSP_DOWNLOAD")
    },
    "npm_config_offline": "true",
}


@pytest.mark.parametrize("agent", TASKS)
def test_it_reaches_the_server_and_the_users_settings_stay(agent, tmp_path, monkeypatch):
    monkeypatch.setattr("agents.servers.NO_KEY", AccessPolicy(("k3y",)))
    (tmp_path / "project").mkdir()
    environment = OFFLINE | {"PYTHONPATH": os.pathsep.join(sys.path), "LLAMA_API_KEY": "k3y"}
    with scripted(lambda prompt: "It is 7431.", CONTEXT) as server:
        name, text = OWN_SETTINGS[agent]
        (settings := tmp_path / name).parent.mkdir(parents=True)
        settings.write_text(text % server.url)
        launch = [sys.executable, "-m", "headrace", "launch", agent, "--url", server.url, "--"]
        assert "It is 7431." in run([*launch, *TASKS[agent]], tmp_path, environment)
        if agent == "claude":
            assert "/ 60k" in run([*launch, "-p", "/context"], tmp_path, environment)
    assert server.refusals == []
    assert {json.loads(exchange.body)["model"] for exchange in server.exchanges} == {"scripted.gguf"}
    assert settings.read_text() == text % server.url
