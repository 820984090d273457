"""Three agent SDKs at their defaults, with a trained model. Run with `pytest -m agents`."""

import json
import shutil
from pathlib import Path

import pytest
from agents.programs import INSTALLED, run

pytestmark = pytest.mark.agents

CASES = {
    "use_vercel.mjs": ["openai", "openai.chat", "anthropic"],
    "use_langchain.py": ["default", "responses", "stored responses"],
    "use_pydantic_ai.py": ["openai", "openai-chat", "anthropic"],
}


@pytest.mark.parametrize(("client", "api"), [(client, api) for client in CASES for api in CASES[client]])
def test_a_tool_a_second_turn_and_structured_output(granite, client, api, tmp_path):
    (tmp_path / "project").mkdir()
    (tmp_path / "project/settings.txt").write_text("port = 7431\n")
    (tmp_path / "node_modules").symlink_to(INSTALLED / "node_modules")
    script = shutil.copy(Path(__file__).with_name("clients") / client, tmp_path)
    is_node = client.endswith(".mjs")
    environment = {
        "TASK": "Read the file settings.txt and tell me which port it names.",
        "OPENAI_BASE_URL": f"{granite.url}/v1",
        "ANTHROPIC_BASE_URL": granite.url + "/v1" * is_node,
        **dict.fromkeys(["OPENAI_API_KEY", "ANTHROPIC_API_KEY"], "dummy"),
    }
    output = run(["node" if is_node else INSTALLED / "venv/bin/python", script, api], tmp_path, environment)

    assert granite.refusals == []
    for name, answer in json.loads(output.splitlines()[-1]).items():
        assert answer == {"port": 7431} if name.startswith("structured") else "7431" in answer, name
    for earlier, later in zip(granite.turns[:2], granite.turns[1:3], strict=True):
        assert later.end.cached >= earlier.tokens
