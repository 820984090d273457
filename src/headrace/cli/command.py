"""Makes Typer parse a command line as llama.cpp does, group its help, and report a mistake in one line."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import typer
from typer.core import TyperCommand, TyperGroup, TyperOption

from headrace.cli.console import say

_UsageError: Any = typer.BadParameter.__base__  # Typer does not export it

# The parameters that most people need, which lead a command's help.
_COMMON = {
    "serve": ("context", "vram", "host", "port", "api_key"),
    "run": ("prompt", "file", "system", "context", "vram"),
}
_FLASH_ATTENTION = ("-fa", "--flash-attn")  # it had no value in older builds
_SWITCH_WORDS = {"on", "off", "auto", "enabled", "disabled", "true", "false", "1", "0", "-1"}
_ADDING_UP = ("--api-key", "--alias", "--spec-type")  # lists with commas, which a repeated flag extends
_MODEL_PARAMETERS = ("model", "model_flag", "hf_repo", "hf_file")
# llama-server's variables that are not LLAMA_ARG_ and the flag's name.
_VARIABLES = {
    "--api-key": "LLAMA_API_KEY",
    "--batch-size": "LLAMA_ARG_BATCH",
    "--ubatch-size": "LLAMA_ARG_UBATCH",
    "--parallel": "LLAMA_ARG_N_PARALLEL",
    "--metrics": "LLAMA_ARG_ENDPOINT_METRICS",
    "--props": "LLAMA_ARG_ENDPOINT_PROPS",
    "--slots": "LLAMA_ARG_ENDPOINT_SLOTS",
    "--path": "LLAMA_ARG_STATIC_PATH",
    "--rope-scaling": "LLAMA_ARG_ROPE_SCALING_TYPE",
    "--reasoning-format": "LLAMA_ARG_THINK",
    "--reasoning-budget": "LLAMA_ARG_THINK_BUDGET",
    "--reasoning-budget-message": "LLAMA_ARG_THINK_BUDGET_MESSAGE",
    "--chat-template-kwargs": "LLAMA_CHAT_TEMPLATE_KWARGS",
    "--spec-draft-hf": "LLAMA_ARG_SPEC_DRAFT_HF_REPO",
    "--spec-draft-type-k": "LLAMA_ARG_SPEC_DRAFT_CACHE_TYPE_K",
    "--spec-draft-type-v": "LLAMA_ARG_SPEC_DRAFT_CACHE_TYPE_V",
    "--checkpoint-min-step": "LLAMA_ARG_CHECKPOINT_MIN_SPACING_NT",
    "--checkpoint-every-n-tokens": "LLAMA_ARG_CHECKPOINT_EVERY_NT",
    "--direct-io": "LLAMA_ARG_DIO",
    "--log-file": "LLAMA_LOG_FILE",
    "--offline": "LLAMA_OFFLINE",
}


class Group(TyperGroup):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        with _in_one_line():
            return super().parse_args(ctx, args)

    def invoke(self, ctx: Any) -> Any:
        with _in_one_line():
            return super().invoke(ctx)


@contextmanager
def _in_one_line() -> Iterator[None]:
    try:
        yield
    except _UsageError as error:
        message = error.format_message()
        say(message if message.startswith("Usage:") else f"Error: {' '.join(message.split())}")
        raise typer.Exit(error.exit_code) from None


class Command(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        return super().parse_args(ctx, args if ctx.resilient_parsing else list(self._words(ctx, args)))

    def _words(self, ctx: Any, args: list[str]) -> Iterator[str]:
        """A short flag is a whole word, where Typer would read `-ngl` as `-n gl`. A long one may have `_`."""
        options: dict[str, Any] = {
            flag: option for option in self.get_params(ctx) for flag in (*option.opts, *option.secondary_opts)
        }
        words, lists = args[::-1], dict[str, str]()
        while words and words[-1] != "--":
            flag, equals, value = (word := words.pop()).partition("=")
            flag = flag.replace("_", "-") if flag.startswith("--") else flag
            if not flag.startswith("-") or flag not in options:
                if flag.startswith("-") and flag[1:].replace("-", "").isalpha() and flag[1] != "-":
                    ctx.fail(f"No such option: {flag}")
                yield word
            elif options[flag].is_flag or not (equals or words or flag in _FLASH_ATTENTION):
                yield flag + equals + value
            else:
                if not equals:
                    bare = flag in _FLASH_ATTENTION and not _SWITCH_WORDS.intersection(words[-1:])
                    value = "on" if bare else words.pop()
                if (name := options[flag].opts[-1]) in _ADDING_UP and self.name == "serve":
                    value = lists[name] = f"{lists[name]},{value}" if name in lists else value
                yield from (flag, value)
        yield from reversed(words)

    def format_options(self, ctx: Any, formatter: Any) -> None:
        """Under the headings of `option_group`, after the flags that most people need."""
        common = _COMMON.get(self.name or "", ())
        headings = getattr(self.callback, "headings", {}) | dict.fromkeys(common, "Common options")
        sections: dict[str, list[Any]] = {"Arguments": [], "Common options": [], "Options": []}
        for param in sorted(self.get_params(ctx), key=lambda param: (*common, param.name).index(param.name)):
            heading = "Arguments" if param.param_type_name == "argument" else headings.get(param.name)
            if record := param.get_help_record(ctx):
                sections.setdefault(heading or "Options", []).append(record)
        for heading, records in sections.items():
            if records:
                with formatter.section(heading):
                    formatter.write_dl(records)


class ServeCommand(Command):
    """Also reads llama-server's environment variables. The command line comes first."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        for option in self.params:
            if isinstance(option, TyperOption) and not option.is_eager:
                names = [_variable(flag) for flag in option.opts if flag.startswith("--")]
                option.envvar = names + [_VARIABLES[flag] for flag in option.opts if flag in _VARIABLES]
                option.show_envvar = False

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        opposites = [flag for option in self.params for flag in option.secondary_opts]
        rest = super().parse_args(ctx, [flag for flag in opposites if _variable(flag) in os.environ] + args)
        sources = {name: ctx.get_parameter_source(name).name for name in _MODEL_PARAMETERS}
        if "COMMANDLINE" in (sources[name] for name in _MODEL_PARAMETERS[:-1] if ctx.params.get(name)):
            ctx.params |= {name: None for name, source in sources.items() if source == "ENVIRONMENT"}
        return rest


def _variable(flag: str) -> str:
    return "LLAMA_ARG_" + flag.removeprefix("--").upper().replace("-", "_")
