"""llama-server's own tests. Those that it passes on the stand-in model apply to Headrace too."""

import json
import os
import sys
from pathlib import Path

import pytest
from support import llama_cpp

# docs/server.md gives the reasons.
DIFFERENCES = (
    "test_anthropic_empty_messages",
    "test_anthropic_messages_basic",
    "test_chat_completion_stream[",
    "test_chat_template_assistant_prefill[prefill1",
    "test_cors_options[",
    "test_invalid_chat_completion_req[messages7]",
    "test_server_model_aliases_and_tags",
)


def passed(server):
    output = llama_cpp.run(sys.executable, "-m", "support.llama_server_suite", server, "--tb=no")
    return {name for name, outcome in json.loads(output.splitlines()[-1]).items() if outcome == "passed"}


@pytest.mark.thorough
def test_headrace_passes_what_llama_server_does(monkeypatch):
    llama_cpp.tool("llama-server"), llama_cpp.source()
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]), prepend=os.pathsep)
    theirs, ours = passed("llama-server"), passed("headrace")
    assert {name for name in theirs - ours if not any(known in name for known in DIFFERENCES)} == set()
    assert len(theirs & ours) >= 150
