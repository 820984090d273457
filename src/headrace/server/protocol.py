"""The bodies that llama-server's own routes take."""

import math
import reprlib
from dataclasses import fields
from operator import countOf
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    AliasChoices,
    BaseModel,
    BeforeValidator,
    Field,
    StrictInt,
    StrictStr,
    ValidationInfo,
    model_validator,
)

from headrace import limits
from headrace.engine.request import Request
from headrace.engine.sampler import SamplingParams
from headrace.errors import HeadraceError
from headrace.server.json_io import Items
from headrace.text.grammar import from_gbnf, from_json_schema

# Settings that would change the reply and are not implemented, by the values at which they do nothing.
_IDLE_WHEN_EMPTY = (
    *("logit_bias", "lora", "image_data", "preserved_tokens"),
    *("post_sampling_probs", "timings_per_token"),
)
_IDLE_RANGES = {
    "adaptive_target": (-math.inf, -math.ulp(0)),
    "dry_multiplier": (0, 0),
    "dynatemp_range": (-math.inf, 0),
    "min_keep": (0, 1),
    "mirostat": (0, 0),
    "n": (1, 1),
    "n_cmpl": (1, 1),
    "n_indent": (0, 0),
    "reasoning_budget_tokens": (-1, -1),
    "t_max_predict_ms": (-math.inf, 0),
    "top_n_sigma": (-math.inf, 0),
    "typical_p": (1, math.inf),
    "xtc_probability": (-math.inf, 0),
}
_SAMPLER_ORDER = ["penalties", "top_k", "top_p", "min_p", "temperature"]


def _is_idle(name: str, value: object) -> bool:
    if name in _IDLE_RANGES:
        low, high = _IDLE_RANGES[name]
        return isinstance(value, int | float) and low <= value <= high
    if name == "samplers":
        return (
            isinstance(value, list) and [step for step in value if step in _SAMPLER_ORDER] == _SAMPLER_ORDER
        )
    return name not in _IDLE_WHEN_EMPTY or not value


def _as_list(value: object) -> object:
    return [value] if isinstance(value, str) else value


def _one_prompt(value: object) -> object:
    """To llama-server, a list with no id in it is a list of prompts."""
    if isinstance(value, list) and value and all(isinstance(part, str | list) for part in value):
        if len(value) > 1:
            raise HeadraceError("prompt: several prompts in one request are not implemented")
        value = value[0]
    return _as_list(value)


def _few_strings(parts: list[int | str], info: ValidationInfo) -> list[int | str]:
    strings = countOf(map(type, parts), str)
    limits.check(str(info.field_name), strings, limits.PROMPT_STRINGS, "strings among the token ids")
    return parts


def _shallow(path: str) -> str:
    limits.check("response_fields", path.count("/") + 1, limits.RESPONSE_FIELD_DEPTH, "levels in a path")
    return path


_Parts = Annotated[Items[StrictInt | StrictStr], AfterValidator(_few_strings)]
_Path = Annotated[str, AfterValidator(_shallow)]
_Stop = Annotated[str, Field(max_length=limits.STOP_CHARACTERS)]
Stops = Annotated[Items[_Stop], Field(max_length=limits.STOP_STRINGS)]


class TokenizeBody(BaseModel):
    content: Annotated[_Parts, BeforeValidator(_as_list)] = []
    add_special: bool = False
    parse_special: bool = True
    with_pieces: bool = False


class DetokenizeBody(BaseModel):
    tokens: Items[StrictInt] = []


class CompletionBody(BaseModel):
    prompt: Annotated[_Parts, BeforeValidator(_one_prompt)]
    n_predict: int = Field(
        -1, ge=-1, validation_alias=AliasChoices("n_predict", "max_completion_tokens", "max_tokens")
    )
    stop: Annotated[Stops, BeforeValidator(_as_list)] = []
    ignore_eos: bool = False
    n_probs: int = Field(0, validation_alias=AliasChoices("n_probs", "logprobs"))
    cache_prompt: bool = True
    id_slot: int = Field(-1, ge=-1)
    grammar: str = ""
    json_schema: dict[str, Any] | None = None

    temperature: float = SamplingParams.temperature
    top_k: int = SamplingParams.top_k
    top_p: float = SamplingParams.top_p
    min_p: float = SamplingParams.min_p
    repeat_penalty: float = SamplingParams.repeat_penalty
    repeat_last_n: int = SamplingParams.repeat_last_n
    presence_penalty: float = SamplingParams.presence_penalty
    frequency_penalty: float = SamplingParams.frequency_penalty
    seed: int = -1

    stream: bool = False
    return_progress: bool = False
    return_tokens: bool = False
    response_fields: Annotated[
        Items[_Path], Field(max_length=limits.RESPONSE_FIELDS), BeforeValidator(_as_list)
    ] = []

    @model_validator(mode="before")
    @classmethod
    def _refuse_unimplemented(cls, given: dict[str, Any]) -> dict[str, Any]:
        for name, value in given.items():
            if not _is_idle(name, value):
                raise HeadraceError(f"{name} is not implemented, so it cannot be {reprlib.repr(value)}")
        return given

    @property
    def has_grammar(self) -> bool:
        return bool(self.grammar) or self.json_schema is not None

    @property
    def scored(self) -> int:
        """How many of the likeliest tokens the engine is to report at each step."""
        return self.n_probs

    def request(self, prompt: list[int]) -> Request:
        return Request(
            prompt,
            max_tokens=self._max_tokens(),
            sampling=SamplingParams(
                **{setting.name: getattr(self, setting.name) for setting in fields(SamplingParams)}
            ),
            stop=self.stop,
            ignore_eos=self.ignore_eos,
            n_probs=self.scored,
            cache_prompt=self.cache_prompt,
            grammar=self._lark(),
            slot=None if self.id_slot < 0 else self.id_slot,
        )

    def _max_tokens(self) -> int | None:
        """A reply also ends at the limit on its log-probabilities.

        Chat clients name a length that they do not expect to reach, so they are not refused for it.
        """
        asked = None if self.n_predict < 0 else self.n_predict
        if self.scored <= 0:
            return asked
        if self.scored > limits.TOP_LOGPROBS:
            count = self.scored * (asked or 1)
            limits.check("n_probs times n_predict", count, limits.REPLY_LOGPROBS, "log-probabilities")
        room = limits.REPLY_LOGPROBS // self.scored
        return room if asked is None else min(asked, room)

    def _lark(self) -> str | None:
        if self.json_schema is None:
            return from_gbnf(self.grammar) if self.grammar else None
        if self.grammar:
            raise HeadraceError("give either json_schema or grammar, not both")
        return from_json_schema(self.json_schema or {"type": "object"})  # as llama-server reads an empty one
