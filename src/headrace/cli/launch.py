"""`headrace launch`: starts a coding agent by flags and variables alone, and changes none of its files."""

import json
import os
import shlex
import shutil
import time
from collections.abc import Callable
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

from typer import Argument, Option

from headrace.cli.console import say
from headrace.errors import HeadraceError

if TYPE_CHECKING:
    import httpx

REPLY_TOKENS = 8192
SMALL_CONTEXT = 49152  # Claude Code's first prompt and what it holds back take 33,000 tokens
POLL_SECONDS = 0.5


class Agent(StrEnum):
    claude = "claude"
    codex = "codex"
    opencode = "opencode"


class Target(NamedTuple):
    url: str
    model: str
    context: int
    sees: bool = False

    @property
    def reply_tokens(self) -> int:
        return min(REPLY_TOKENS, self.context // 4)


class Settings(NamedTuple):
    package: str  # on npm
    key_variable: str  # the key is never a flag, which other users could see
    variables: dict[str, str]
    flags: list[str]


def launch(
    agent: Annotated[Agent, Argument(metavar="AGENT", help="claude, codex or opencode.")],
    words: Annotated[
        list[str] | None, Argument(metavar="[-- ARGS...]", help="Passed on to the agent.")
    ] = None,
    url: Annotated[str, Option("--url", metavar="URL", help="The server's.")] = "http://127.0.0.1:8080",
    model: Annotated[
        str | None, Option("-m", "--model", metavar="NAME", help="Which, if the server has several.")
    ] = None,
    api_key: Annotated[
        str | None, Option(metavar="KEY", envvar="LLAMA_API_KEY", help="The server's.")
    ] = None,
    only_print: Annotated[bool, Option("--print", help="Print the command, and do not run it.")] = False,
) -> None:
    """Start a coding agent against a running server."""
    key = api_key and api_key.partition(",")[0].strip()  # the variable may be the server's whole list
    target = _find_target(url.rstrip("/").removesuffix("/v1"), key, model)
    if target.context < SMALL_CONTEXT:
        say(f"Warning: a context of {target.context} tokens is small for an agent; serve with -c 65536")
    settings = _SETTINGS[agent](target)
    command = [agent.value, *settings.flags, *(words or ())]
    if only_print:
        lines = [f"{name}={shlex.quote(value)}" for name, value in settings.variables.items()]
        exported = key and api_key == os.environ.get("LLAMA_API_KEY")
        shown = '"${LLAMA_API_KEY%%,*}"' if exported else shlex.quote(key or "none")
        lines.append(f"{settings.key_variable}={shown}")
        print(" \\\n".join([*lines, shlex.join(command)]))
    elif program := shutil.which(agent):
        os.execve(program, command, os.environ | settings.variables | {settings.key_variable: key or "none"})
    else:
        raise HeadraceError(f"{agent} is not on PATH; install it with `npm install -g {settings.package}`")


def _claude(target: Target) -> Settings:
    roles = ("MODEL", "SMALL_FAST_MODEL", *(f"DEFAULT_{size}_MODEL" for size in ("OPUS", "SONNET", "HAIKU")))
    variables = {
        "ANTHROPIC_BASE_URL": target.url,
        **{f"ANTHROPIC_{role}": target.model for role in roles},
        "CLAUDE_CODE_SUBAGENT_MODEL": target.model,
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(target.context),
        "CLAUDE_CODE_MAX_OUTPUT_TOKENS": str(target.reply_tokens),
        "ANTHROPIC_API_KEY": "",  # the user's own is not for this server
        **{f"CLAUDE_CODE_USE_{cloud}": "" for cloud in ("BEDROCK", "VERTEX", "FOUNDRY")},
    }
    # As a flag, since the `env` of the user's settings.json would override the environment.
    flags = ["--settings", json.dumps({"env": variables})]
    return Settings("@anthropic-ai/claude-code", "ANTHROPIC_AUTH_TOKEN", {}, flags)


def _codex(target: Target) -> Settings:
    config = {
        "model": target.model,
        "model_provider": "headrace",
        "model_context_window": target.context,
        "model_providers.headrace.name": "Headrace",
        "model_providers.headrace.base_url": f"{target.url}/v1",
        "model_providers.headrace.env_key": "HEADRACE_API_KEY",
    }
    flags = [f"-c{name}={json.dumps(value, ensure_ascii=False)}" for name, value in config.items()]  # TOML
    return Settings("@openai/codex", "HEADRACE_API_KEY", {}, flags)


def _opencode(target: Target) -> Settings:
    entry: dict[str, Any] = {"limit": {"context": target.context, "output": target.reply_tokens}}
    if target.sees:  # or else OpenCode sends no images
        entry["modalities"] = {"input": ["text", "image"], "output": ["text"]}
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "name": "Headrace",
        "options": {"baseURL": f"{target.url}/v1", "apiKey": "{env:HEADRACE_API_KEY}"},
        "models": {target.model: entry},
    }
    model = f"headrace/{target.model}"
    config = json.dumps({"model": model, "small_model": model, "provider": {"headrace": provider}})
    return Settings("opencode-ai", "HEADRACE_API_KEY", {"OPENCODE_CONFIG_CONTENT": config}, [])


_SETTINGS: dict[Agent, Callable[[Target], Settings]] = {
    Agent.claude: _claude,
    Agent.codex: _codex,
    Agent.opencode: _opencode,
}


def _find_target(url: str, key: str | None, wanted: str | None) -> Target:
    import httpx

    from headrace.handoff.client import client_options

    try:
        with httpx.Client(**client_options(url, key, None)) as client:
            model = _choose(_get(client, "/v1/models")["data"], wanted)
            properties = _get(client, "/props", model=model)  # a router loads the model for this
            sees = properties.get("modalities", {}).get("vision") is True
            return Target(url, model, int(properties["default_generation_settings"]["n_ctx"]), sees)
    except httpx.TransportError as error:
        raise HeadraceError(f"no server answers at {url}; start `headrace serve`, or give --url") from error
    except (ValueError, LookupError, TypeError) as error:
        raise HeadraceError(f"the server at {url} is neither Headrace nor llama-server") from error


def _get(client: "httpx.Client", path: str, **params: str) -> Any:
    """Waits while the model loads."""
    response = client.get(path, params=params)
    if "Loading model" in response.text and response.status_code == 503:
        say("Waiting for the model to load...")
        while "Loading model" in (response := client.get(path, params=params)).text and response.is_error:
            time.sleep(POLL_SECONDS)
    if response.status_code == 401:
        raise HeadraceError("the server's API key is missing or wrong; give --api-key, or set LLAMA_API_KEY")
    if response.is_error:
        raise HeadraceError(f"the server answers: {response.json()['error']['message']}")
    return response.json()


def _choose(models: list[dict[str, Any]], wanted: str | None) -> str:
    """The model that is asked for, or else the only one, or else the only one that is loaded."""
    if wanted:
        choices = [model for model in models if wanted in (model["id"], *model.get("aliases", ()))]
    else:
        choices = [model for model in models if model.get("status", {}).get("value") == "loaded"] or models
    if len(choices) != 1:
        fault = f"the server has no model {wanted!r}" if wanted else "choose a model with -m"
        raise HeadraceError(f"{fault}; it has {', '.join(model['id'] for model in models) or 'none'}")
    return str(choices[0]["id"])
