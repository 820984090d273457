"""The flags of `serve` that stand in for fields that a request leaves out."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, ClassVar

from typer import Option

from headrace.cli.text_input import read_text
from headrace.errors import HeadraceError

_SAMPLER_LETTERS = {"e": "penalties", "k": "top_k", "p": "top_p", "m": "min_p", "t": "temperature"}
_SAMPLER_NAMES = {
    "temp": "temperature",
    "nucleus": "top_p",
    "topk": "top_k",
    "topp": "top_p",
    "minp": "min_p",
}
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t"}


@dataclass(frozen=True)
class RequestDefaults:
    heading: ClassVar = "Defaults of requests"

    predict: Annotated[
        int,
        Option(
            "-n", "--predict", "--n-predict", min=-1, metavar="N", help="Most tokens to generate; -1: any."
        ),
    ] = -1
    reasoning_budget: Annotated[
        int, Option(min=-1, metavar="N", help="Close the reasoning after N tokens; -1: no limit.")
    ] = -1
    reasoning_budget_message: Annotated[
        str, Option(metavar="TEXT", help="The last words of reasoning that is closed so.")
    ] = ""
    stop: Annotated[
        list[str] | None,
        Option("-r", "--reverse-prompt", metavar="TEXT", help="A stop string. May be repeated."),
    ] = None
    escape: Annotated[
        bool, Option("--escape/--no-escape", "-e", help=r"Read \n, \r and \t in stop strings.")
    ] = True
    ignore_eos: Annotated[bool, Option("--ignore-eos", help="Never end a reply by a stop token.")] = False
    samplers: Annotated[str | None, Option(metavar="NAME;...", help="The samplers to use.")] = None
    sampler_seq: Annotated[
        str | None, Option("--sampler-seq", "--sampling-seq", metavar="LETTERS", help="The same, as in kpmt.")
    ] = None
    logit_bias: Annotated[
        list[str] | None,
        Option("-l", "--logit-bias", metavar="ID+BIAS", help="As in 15+1 or 15-inf. May be repeated."),
    ] = None
    grammar: Annotated[str, Option(metavar="GBNF", help="A grammar that replies must match.")] = ""
    grammar_file: Annotated[Path | None, Option(metavar="FILE", help="The same, from a file.")] = None
    json_schema: Annotated[
        str | None, Option("-j", "--json-schema", metavar="JSON", help="A schema that replies must match.")
    ] = None
    json_schema_file: Annotated[
        Path | None, Option("-jf", "--json-schema-file", metavar="FILE", help="The same, from a file.")
    ] = None
    cache_prompt: Annotated[bool, Option("--cache-prompt/--no-cache-prompt", help="Reuse prefixes.")] = True
    verbose: Annotated[
        bool, Option("-v", "--verbose", "--log-verbose", help="Show the prompt in OpenAI's replies.")
    ] = False

    def fields(self) -> dict[str, Any]:
        """Those that the flags change, checked as a request's would be."""
        from pydantic import ValidationError

        from headrace.server.protocol import CompletionBody

        schema = read_text(self.json_schema_file) if self.json_schema_file else self.json_schema
        by_flag = {
            "--predict": ("n_predict", self.predict),
            "--reasoning-budget": ("reasoning_budget_tokens", self.reasoning_budget),
            "--reasoning-budget-message": ("reasoning_budget_message", self.reasoning_budget_message),
            "--reverse-prompt": ("stop", [_unescape(one) if self.escape else one for one in self.stop or ()]),
            "--ignore-eos": ("ignore_eos", self.ignore_eos),
            "--samplers": ("samplers", self._samplers()),
            "--logit-bias": ("logit_bias", list(map(_bias, self.logit_bias or ()))),
            "--grammar": ("grammar", read_text(self.grammar_file) if self.grammar_file else self.grammar),
            "--json-schema": (
                "json_schema",
                None if schema is None else json_object("--json-schema", schema),
            ),
            "--cache-prompt": ("cache_prompt", self.cache_prompt),
            "--verbose": ("verbose", self.verbose),
        }
        fields, usual = {}, CompletionBody.model_validate({})
        for flag, (name, value) in by_flag.items():
            if value is None or value == getattr(usual, name):
                continue
            try:
                fields[name] = value
                body = CompletionBody.model_validate(fields)
                body.lark_grammar()
            except ValidationError as error:
                reason = error.errors()[0]["msg"].removeprefix("Value error, ")
                raise HeadraceError(f"{flag}: {reason}") from None
            except HeadraceError as error:
                raise HeadraceError(f"{flag}: {error}") from None
            fields[name] = getattr(body, name)
        return fields

    def _samplers(self) -> list[str] | None:
        """The samplers that are not implemented are off, wherever they stand."""
        if self.sampler_seq is not None:
            return [_SAMPLER_LETTERS.get(letter, letter) for letter in self.sampler_seq]
        if self.samplers is None:
            return None
        names = (name.strip().lower().replace("-", "_") for name in self.samplers.split(";"))
        return [_SAMPLER_NAMES.get(name, name) for name in names]


def json_object(flag: str, text: str) -> dict[str, Any]:
    try:
        parsed = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise HeadraceError(f"{flag} is not valid JSON: {error}") from None
    if not isinstance(parsed, dict):
        raise HeadraceError(f"{flag} must be an object, in braces")
    return parsed


def _unescape(text: str) -> str:
    return re.sub(r"""\\([nrt'"\\])""", lambda match: _ESCAPES.get(match[1], match[1]), text)


def _bias(text: str) -> tuple[int, float]:
    from headrace.engine.request import MAX_BIAS

    if not (match := re.fullmatch(r"([0-9]{1,9})([+-][0-9]{1,5}(?:\.[0-9]*)?|-inf)", text.lower())):
        raise HeadraceError(f"--logit-bias {text!r} is not a token's id and a bias, as in 15+1 or 15-inf")
    return int(match[1]), max(float(match[2]), -MAX_BIAS)  # JSON has no infinity
