"""The fields of llama-server's /completion that every API shares: sampling settings, progress and timings."""

import math
import reprlib
from dataclasses import fields
from operator import countOf
from typing import Annotated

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
from headrace.engine.request import Finished, PrefillProgress, Request
from headrace.engine.sampler import SamplingParams
from headrace.errors import HeadraceError
from headrace.server.json_io import Items, Json
from headrace.text.grammar import from_gbnf, from_json_schema

# Settings that would change the reply and are not implemented, and the values that turn them off.
_OFF_WHEN_EMPTY = (
    *("logit_bias", "lora", "image_data", "preserved_tokens"),
    *("post_sampling_probs", "timings_per_token"),
)
_OFF_RANGES = {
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


def _is_off(name: str, value: object) -> bool:
    if name in _OFF_RANGES:
        low, high = _OFF_RANGES[name]
        return isinstance(value, int | float) and low <= value <= high
    if name == "samplers":
        return isinstance(value, list) and [one for one in value if one in _SAMPLER_ORDER] == _SAMPLER_ORDER
    return name not in _OFF_WHEN_EMPTY or not value


def as_list(value: object) -> object:
    return [value] if isinstance(value, str) else value


def _single_prompt(value: object) -> object:
    """Unwraps a list of one prompt. To llama-server, a list with no id in it is a list of prompts."""
    if isinstance(value, list) and value and all(isinstance(part, str | list) for part in value):
        if len(value) > 1:
            raise HeadraceError("prompt: several prompts in one request are not implemented")
        value = value[0]
    return as_list(value)


def _limit_strings(parts: list[int | str], info: ValidationInfo) -> list[int | str]:
    strings = countOf(map(type, parts), str)
    limits.check(str(info.field_name), strings, limits.PROMPT_STRINGS, "strings among the token ids")
    return parts


def _limit_depth(path: str) -> str:
    limits.check("response_fields", path.count("/") + 1, limits.RESPONSE_FIELD_DEPTH, "levels in a path")
    return path


PromptParts = Annotated[Items[StrictInt | StrictStr], AfterValidator(_limit_strings)]
_Path = Annotated[str, AfterValidator(_limit_depth)]
_Stop = Annotated[str, Field(max_length=limits.STOP_CHARACTERS)]
Stops = Annotated[Items[_Stop], Field(max_length=limits.STOP_STRINGS)]


class CompletionBody(BaseModel):
    prompt: Annotated[PromptParts, BeforeValidator(_single_prompt)]
    n_predict: int = Field(
        -1, ge=-1, validation_alias=AliasChoices("n_predict", "max_completion_tokens", "max_tokens")
    )
    stop: Annotated[Stops, BeforeValidator(as_list)] = []
    ignore_eos: bool = False
    n_probs: int = Field(0, validation_alias=AliasChoices("n_probs", "logprobs"))
    cache_prompt: bool = True
    id_slot: int = Field(-1, ge=-1)
    grammar: str = ""
    json_schema: Json | None = None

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
        Items[_Path], Field(max_length=limits.RESPONSE_FIELDS), BeforeValidator(as_list)
    ] = []

    @model_validator(mode="before")
    @classmethod
    def _reject_unimplemented(cls, given: Json) -> Json:
        for name, value in given.items():
            if not _is_off(name, value):
                raise HeadraceError(f"{name} is not implemented, so it cannot be {reprlib.repr(value)}")
        return given

    @property
    def has_grammar(self) -> bool:
        return bool(self.grammar) or self.json_schema is not None

    @property
    def num_logprobs(self) -> int:
        """How many top log-probabilities the engine reports for each token."""
        return self.n_probs

    def request(self, prompt: list[int]) -> Request:
        sampling = {field.name: getattr(self, field.name) for field in fields(SamplingParams)}
        return Request(
            prompt,
            max_tokens=self._max_tokens(),
            sampling=SamplingParams(**sampling),
            stop=self.stop,
            ignore_eos=self.ignore_eos,
            n_probs=self.num_logprobs,
            cache_prompt=self.cache_prompt,
            grammar=self._lark_grammar(),
            slot=None if self.id_slot < 0 else self.id_slot,
        )

    def _max_tokens(self) -> int | None:
        """Caps `n_predict` at the limit on a reply's log-probabilities.

        Chat clients name a length that they do not expect to reach, so they are not refused for it.
        """
        asked = None if self.n_predict < 0 else self.n_predict
        if self.num_logprobs <= 0:
            return asked
        if self.num_logprobs > limits.TOP_LOGPROBS:
            count = self.num_logprobs * (asked or 1)
            limits.check("n_probs times n_predict", count, limits.REPLY_LOGPROBS, "log-probabilities")
        room = limits.REPLY_LOGPROBS // self.num_logprobs
        return room if asked is None else min(asked, room)

    def _lark_grammar(self) -> str | None:
        if self.json_schema is None:
            return from_gbnf(self.grammar) if self.grammar else None
        if self.grammar:
            raise HeadraceError("give either json_schema or grammar, not both")
        return from_json_schema(self.json_schema or {"type": "object"})  # as llama-server reads an empty one


def prompt_progress(progress: PrefillProgress) -> Json:
    counts = {"total": progress.total, "cache": progress.cached, "processed": progress.done}
    return {"prompt_progress": counts | {"time_ms": int(progress.seconds * 1e3)}}


def timings(end: Finished) -> Json:
    def rates(name: str, count: int, steps: int, seconds: float) -> Json:
        return {
            f"{name}_n": count,
            f"{name}_ms": 1e3 * seconds,
            f"{name}_per_token_ms": 1e3 * seconds / steps if steps > 0 else 0.0,
            f"{name}_per_second": steps / seconds if seconds > 0 else 0.0,
        }

    return {
        "cache_n": end.cached,
        **rates("prompt", end.prefilled, end.prefilled, end.prefill_seconds),
        **rates("predicted", end.generated, end.generated - 1, end.decode_seconds),
        **({"draft_n": end.drafted, "draft_n_accepted": end.accepted} if end.drafted else {}),
    }
