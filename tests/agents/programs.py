"""Installs the agents and SDKs, and runs each as docs/coding-agents.md says, in a home of its own."""

import json
import os
import re
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from agents.servers import call
from support import llama_cpp

INSTALLED = llama_cpp.CACHE / "agents"  # delete it to test the newest releases
NPM = [
    "@anthropic-ai/claude-code",
    "@openai/codex",
    "opencode-ai",
    "ai",
    "@ai-sdk/openai",
    "@ai-sdk/anthropic",
    "zod",
]
PYPI = ["langchain", "langchain-openai", "pydantic-ai-slim[openai,anthropic]"]
MANUAL = Path(__file__).parents[2] / "docs/coding-agents.md"
URL, CONTEXT = "http://127.0.0.1:8080", 65536  # as in the manual
INSTRUCTIONS = "You are a coding assistant. Use your tools to read files."
PATIENCE = 3600  # seconds: a CPU takes minutes for an agent's first prompt


def install():
    if (INSTALLED / "complete").exists():
        return
    if not shutil.which("npm"):
        pytest.skip("npm is not on PATH")
    INSTALLED.mkdir(parents=True, exist_ok=True)
    llama_cpp.run("npm", "install", "--prefix", INSTALLED, *NPM)
    llama_cpp.run(sys.executable, "-m", "venv", INSTALLED / "venv")
    llama_cpp.run(INSTALLED / "venv/bin/pip", "install", *PYPI)
    (INSTALLED / "complete").touch()


def _isolated(home, environment):
    """Options for a process that sees none of the caller's settings or keys."""
    path = os.pathsep.join([str(INSTALLED / "node_modules/.bin"), os.environ["PATH"]])
    own = {"HOME": str(home), "PWD": str(home / "project"), "PATH": path}
    return {"cwd": home / "project", "env": own | environment, "text": True}


def run(command, home, environment, may_fail=False):
    """Returns standard output."""
    result = subprocess.run(
        command, input="", capture_output=True, timeout=PATIENCE, check=False, **_isolated(home, environment)
    )
    failure = f"{command[0]} failed:\n{result.stdout[-2000:]}\n{result.stderr[-3000:]}"
    assert may_fail or result.returncode == 0, failure
    return result.stdout


class Agent:
    """`context` is the size that it is told. If `brief`, it has one line of instructions and few tools."""

    heading: str  # of its section in the manual
    asks_for_summary: str  # words of the message by which it compacts

    def __init__(self, home, url, context=CONTEXT, brief=False):
        self.home, self.project, self.brief = home, home / "project", brief
        self.project.mkdir(exist_ok=True)
        section = MANUAL.read_text().partition(f"\n## {self.heading}\n")[2]
        block = textwrap.dedent(re.search(r"(?m)^    .*\n(?:    .*\n|\n)*", section)[0])
        self.settings = block.replace(URL, url).replace(str(CONTEXT), str(context))
        self._has_session = False

    def ask(self, task, may_fail=False):
        """Runs one turn. A later one continues the conversation."""
        command, environment = self._command(task)
        self._has_session = True
        return run(command, self.home, environment, may_fail)


class ClaudeCode(Agent):
    heading, asks_for_summary = "Claude Code", "create a detailed summary"

    def _command(self, task):
        environment = dict(re.findall(r"(\w+)=(\S+)", self.settings))
        for name in ("NONESSENTIAL_TRAFFIC", "OFFICIAL_MARKETPLACE_AUTOINSTALL"):
            environment[f"CLAUDE_CODE_DISABLE_{name}"] = "1"
        flags = ["--system-prompt", INSTRUCTIONS, "--tools", "Read"] * self.brief
        return ["claude", "-p", task, *["--continue"] * self._has_session, *flags], environment

    @staticmethod
    def reading(path):
        return call("Read", file_path=path)


def _off(*keys):
    return [f"-c{key}=false" for key in keys]


class Codex(Agent):
    heading, asks_for_summary = "Codex", "CONTEXT CHECKPOINT COMPACTION"
    offline = _off(
        "check_for_update_on_startup",
        "analytics.enabled",
        "feedback.enabled",
        "features.plugins",
        "features.apps",
    )

    def _command(self, task):
        (self.home / ".codex").mkdir(exist_ok=True)
        (self.home / ".codex/config.toml").write_text(self.settings)
        flags = ["--skip-git-repo-check", *self.offline]
        if self.brief:
            (instructions := self.home / "instructions.md").write_text(INSTRUCTIONS)
            flags.append(f"-cmodel_instructions_file={instructions}")
            flags += _off("features.multi_agent", "features.goals", "features.view_image")
            flags += _off(
                "skills.include_instructions",
                "include_permissions_instructions",
                "include_environment_context",
            )
        return ["codex", "exec", *flags, *["resume", "--last"] * self._has_session, task], {}

    def compact(self):
        """Does what `/compact` does, which `codex exec` lacks."""
        (log,) = (self.home / ".codex/sessions").rglob("*.jsonl")
        thread = {"threadId": log.stem[-36:]}
        requests = {
            "initialize": {"clientInfo": {"name": "test", "version": "1"}},
            "thread/resume": thread,
            "thread/compact/start": thread,
        }
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen(
            ["codex", *self.offline, "app-server"], **pipes, **_isolated(self.home, {})
        ) as server:
            messages = map(json.loads, server.stdout)
            for method, params in requests.items():
                print(
                    json.dumps({"id": method, "method": method, "params": params}),
                    file=server.stdin,
                    flush=True,
                )
                assert "error" not in next(message for message in messages if message.get("id") == method)
            end = next(message for message in messages if message.get("method") == "turn/completed")
            server.stdin.close()
            server.stdout.read()
        assert end["params"]["turn"]["status"] == "completed", end

    @staticmethod
    def reading(path):
        return call("exec_command", cmd=f"cat {path}")


class OpenCode(Agent):
    heading, asks_for_summary = "OpenCode", "summary"

    def _command(self, task):
        settings = json.loads(self.settings) | {"share": "disabled"}
        if self.brief:
            settings["agent"] = {
                "build": {"prompt": INSTRUCTIONS, "permission": {"*": "deny", "read": "allow"}}
            }
        (self.project / "opencode.json").write_text(json.dumps(settings))
        off = ("AUTOUPDATE", "MODELS_FETCH", "DEFAULT_PLUGINS", "LSP_DOWNLOAD")
        environment = {f"OPENCODE_DISABLE_{name}": "1" for name in off}
        environment["npm_config_offline"] = "true"  # or it fetches its package for plugins
        return ["opencode", "run", "--pure", task, *["--continue"] * self._has_session], environment

    @staticmethod
    def reading(path):
        return call("read", filePath=path)
