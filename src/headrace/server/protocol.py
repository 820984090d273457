"""The fields of llama-server's /completion that every API shares: sampling settings, progress and timings."""

import math
import re
import reprlib
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import fields
from functools import partial
from operator import countOf
from typing import TYPE_CHECKING, Annotated, Any, cast

from pydantic import (
    AfterValidator,
    AliasChoices,
    BaseModel,
    BeforeValidator,
    Field,
    StrictFloat,
    StrictInt,
    StrictStr,
    ValidationInfo,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    model_validator,
)

from headrace import limits
from headrace.engine.request import Event, Finished, PrefillProgress, Request, Timings, Token
from headrace.engine.sampler import SamplingParams
from headrace.errors import ContextError, HeadraceError
from headrace.formats.image import read_images
from headrace.server.json_io import Items, Json
from headrace.server.media import MediaPrompt
from headrace.server.tokenization import check_context, encode_parts
from headrace.text.grammar import from_gbnf, from_json_schema
from headrace.text.tokenizer import Tokenizer
from headrace.vision.tokens import Prompt

if TYPE_CHECKING:
    from headrace.engine.engine import Engine

# Settings that would change the reply and are not implemented, and the values that turn them off.
_OFF_WHEN_EMPTY = ("lora", "image_data", "preserved_tokens")
_OFF_RANGES = {
    "adaptive_target": (-math.inf, -math.ulp(0)),
    "dry_multiplier": (0, 0),
    "dynatemp_range": (-math.inf, 0),
    "min_keep": (0, 1),
    "mirostat": (0, 0),
    "top_n_sigma": (-math.inf, 0),
    "typical_p": (1, math.inf),
    "xtc_probability": (-math.inf, 0),
}
_TOKEN_ID = re.compile(r"-?[0-9]{1,18}")
# In the order in which they apply, each with the setting that turns it off if `samplers` leaves it out.
_SAMPLERS: dict[str, Json] = {
    "penalties": {"repeat_last_n": 0},
    "top_k": {"top_k": 0},
    "top_p": {"top_p": 1.0},
    "min_p": {"min_p": 0.0},
    "temperature": {"temperature": 1.0},
    "infill": {},
}


def _is_off(name: str, value: object) -> bool:
    if name in _OFF_RANGES:
        low, high = _OFF_RANGES[name]
        return isinstance(value, int | float) and low <= value <= high
    return name not in _OFF_WHEN_EMPTY or not value


def as_list(value: object) -> object:
    return [value] if isinstance(value, str) else value


def _is_several(prompt: object) -> bool:
    """To llama-server, a list with no id in it is a list of prompts."""
    return (
        isinstance(prompt, list)
        and bool(prompt)
        and all(isinstance(one, str | list | dict) for one in prompt)
    )


def _prompt_parts(prompt: object) -> object:
    return as_list(prompt.get("prompt_string", prompt) if isinstance(prompt, dict) else prompt)


def _read_prompt(prompt: object, read_parts: ValidatorFunctionWrapHandler) -> object:
    has_media = isinstance(prompt, dict) and prompt.get("multimodal_data")
    return MediaPrompt.model_validate(prompt) if has_media else read_parts(_prompt_parts(prompt))


def _bias_pairs(given: object) -> object:
    """Turns OpenAI's object, whose keys are ids or text, into llama-server's list."""
    if not isinstance(given, dict):
        return given
    return [(int(key) if _TOKEN_ID.fullmatch(key) else key, bias) for key, bias in given.items()]


def _known_samplers(names: list[str]) -> list[str]:
    known = [name for name in names if name in _SAMPLERS]
    if known != [name for name in _SAMPLERS if name in known]:
        raise ValueError(f"only the order {', '.join(_SAMPLERS)} is implemented")
    if names and not known:
        raise ValueError("none of them is implemented")
    return known


def _limit_strings(parts: list[int | str], info: ValidationInfo) -> list[int | str]:
    strings = countOf(map(type, parts), str)
    limits.check(str(info.field_name), strings, limits.PROMPT_STRINGS, "strings among the token ids")
    return parts


def _limit_depth(path: str) -> str:
    limits.check("response_fields", path.count("/") + 1, limits.RESPONSE_FIELD_DEPTH, "levels in a path")
    return path


PromptParts = Annotated[Items[StrictInt | StrictStr], AfterValidator(_limit_strings)]
_Prompt = Annotated[PromptParts, WrapValidator(_read_prompt)]  # or a `MediaPrompt`
_Bias = Annotated[StrictFloat, BeforeValidator(lambda bias: -math.inf if bias is False else bias)]
_Path = Annotated[str, AfterValidator(_limit_depth)]
_Stop = Annotated[str, Field(max_length=limits.STOP_CHARACTERS)]
Stops = Annotated[Items[_Stop], Field(max_length=limits.STOP_STRINGS)]


class CompletionBody(BaseModel):
    """The defaults here stand until `set_defaults` has put the server's in their place."""

    model: Any = Field("", exclude=True)  # then the name of the model that answers
    n: int = Field(1, ge=1, le=limits.CHOICES, validation_alias=AliasChoices("n_cmpl", "n"))
    n_predict: int = Field(
        -1, ge=-1, validation_alias=AliasChoices("n_predict", "max_completion_tokens", "max_tokens")
    )
    stop: Annotated[Stops, BeforeValidator(as_list)] = []
    n_indent: int = Field(0, ge=0)
    t_max_predict_ms: float = -1
    reasoning_budget_tokens: int = Field(
        -1, ge=-1, validation_alias=AliasChoices("reasoning_budget_tokens", "thinking_budget_tokens")
    )
    reasoning_budget_message: str = Field("", max_length=limits.STOP_CHARACTERS)
    ignore_eos: bool = False
    n_probs: int = Field(0, validation_alias=AliasChoices("n_probs", "logprobs"))
    post_sampling_probs: bool = False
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
    samplers: Annotated[Items[str], AfterValidator(_known_samplers)] = list(_SAMPLERS)[:-1]
    logit_bias: Annotated[Items[tuple[StrictInt | StrictStr, _Bias]], BeforeValidator(_bias_pairs)] = []

    stream: bool = False
    return_progress: bool = False
    return_tokens: bool = False
    timings_per_token: bool = False
    verbose: bool = False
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

    def set_defaults(self, model: str, defaults: Json) -> None:
        """Fills the fields that were left out. As in llama-server, a count of -1 counts as left out."""
        self.model = model
        for name, value in defaults.items():
            unlimited = name in ("n_predict", "reasoning_budget_tokens") and getattr(self, name) == -1
            if unlimited or name not in self.model_fields_set:
                setattr(self, name, value)

    def requests(self, prompts: list[Prompt], tokenizer: Tokenizer) -> list[Request]:
        """One for each prompt, which stands for all of its `n` choices."""
        limits.check("the prompts times n", replies := len(prompts) * self.n, limits.CHOICES, "replies")
        sampling = {field.name: getattr(self, field.name) for field in fields(SamplingParams)}
        for name, off in _SAMPLERS.items():
            sampling |= {} if name in self.samplers else off
        self.logit_bias = list((logit_bias := self._logit_bias(tokenizer)).items())
        request = partial(
            Request,
            max_tokens=self._max_tokens(replies),
            sampling=SamplingParams(**sampling),
            logit_bias=logit_bias,
            infill_sampler="infill" in self.samplers,
            stop=self.stop,
            min_indent=self.n_indent,
            max_seconds=self.t_max_predict_ms / 1e3 if self.t_max_predict_ms > 0 else math.inf,
            ignore_eos=self.ignore_eos,
            n_probs=self.num_logprobs,
            post_sampling_probs=self.post_sampling_probs,
            timings_per_token=self.timings_per_token and self.stream,
            cache_prompt=self.cache_prompt,
            grammar=self.lark_grammar(),
            reasoning_budget=None if self.reasoning_budget_tokens < 0 else self.reasoning_budget_tokens,
            reasoning_budget_message=self.reasoning_budget_message,
            slot=None if self.id_slot < 0 else self.id_slot,
        )
        return [request(prompt.ids, images=prompt.images) for prompt in prompts]

    def _logit_bias(self, tokenizer: Tokenizer) -> dict[int, float]:
        """A text stands for each of its tokens, and the biases of one token add up."""
        size = sum(len(key) + 1 for key, _ in self.logit_bias if isinstance(key, str))
        limits.check("logit_bias", size, limits.LOGIT_BIAS_CHARACTERS, "characters")
        total: dict[int, float] = {}
        for key, bias in self.logit_bias:
            for token in encode_parts(tokenizer, [key], add_special=False, parse_special=False):
                total[token] = total.get(token, 0.0) + bias
        return total

    def _max_tokens(self, replies: int) -> int | None:
        """Caps `n_predict` at the limit on a response's log-probabilities.

        Chat clients name a length that they do not expect to reach, so they are not refused for it.
        """
        asked = None if self.n_predict < 0 else self.n_predict
        if self.num_logprobs <= 0:
            return asked
        if self.num_logprobs > limits.TOP_LOGPROBS:
            count = replies * self.num_logprobs * (asked or 1)
            limits.check("n_probs times n_predict", count, limits.REPLY_LOGPROBS, "log-probabilities")
        room = limits.REPLY_LOGPROBS // (replies * self.num_logprobs)
        return room if asked is None else min(asked, room)

    def lark_grammar(self) -> str | None:
        if self.json_schema is None:
            return from_gbnf(self.grammar) if self.grammar else None
        if self.grammar:
            raise HeadraceError("give either json_schema or grammar, not both")
        return from_json_schema(self.json_schema or {"type": "object"})  # as llama-server reads an empty one


class RawBody(CompletionBody):
    """A body whose prompts go through no chat template."""

    @property
    def is_quick(self) -> bool:
        """Whether its requests are made sooner than a thread would wake. Text or a grammar takes longer."""
        return False

    @abstractmethod
    def encode(self, engine: "Engine", context: int) -> list[Prompt]: ...


class PromptsBody(RawBody):
    # One of the two is empty. They are apart so that an error names the right place in the body.
    prompt: Annotated[_Prompt, BeforeValidator(lambda given: [] if _is_several(given) else given)] = Field(
        exclude=True
    )
    several: Annotated[Items[_Prompt], BeforeValidator(lambda given: given if _is_several(given) else [])] = (
        Field(validation_alias="prompt", max_length=limits.CHOICES, exclude=True)
    )

    @property
    def prompts(self) -> Sequence[list[int | str] | MediaPrompt]:
        return self.several or [self.prompt]

    @property
    def is_quick(self) -> bool:
        is_ids = isinstance(self.prompt, list) and str not in set(map(type, self.prompt))
        return is_ids and not (self.has_grammar or self.logit_bias or self.several)

    def encode(self, engine: "Engine", context: int) -> list[Prompt]:
        if self.is_quick:
            return [Prompt(cast(list[int], self.prompt))]
        encoded, with_media = [], (own for own in self.prompts if isinstance(own, MediaPrompt))
        images = iter(read_images([source for own in with_media for source in own.multimodal_data]))
        for parts in self.prompts:
            if isinstance(parts, MediaPrompt):
                encoded.append(parts.encode(engine, images, context))
            else:
                check_context(engine.tokenizer, parts, context)
                encoded.append(Prompt(encode_parts(engine.tokenizer, parts)))
            if len(encoded[-1].ids) >= context:
                raise ContextError(len(encoded[-1].ids), context)
        return encoded


def prompt_progress(progress: PrefillProgress) -> Json:
    counts = {"total": progress.total, "cache": progress.cached, "processed": progress.done}
    return {"prompt_progress": counts | {"time_ms": int(progress.seconds * 1e3)}}


def running_timings(event: Event) -> Json:
    """The field that `timings_per_token` adds to a stream's events. The last has it in any case."""
    match event:
        case Token(timings=Timings() as so_far):
            return {"timings": timings(so_far)}
        case PrefillProgress(cached=cached, done=done):
            return {
                "timings": timings(Timings(cached, done - cached, event.seconds if done > cached else 0.0))
            }
    return {}


def as_probabilities(entry: Json) -> Json:
    """A token's log-probabilities in the form that `post_sampling_probs` asks for."""
    converted = {name: value for name, value in entry.items() if "logprob" not in name}
    converted["prob"] = math.exp(entry["logprob"])
    if "top_logprobs" in entry:
        converted["top_probs"] = list(map(as_probabilities, entry["top_logprobs"]))
    return converted


def timings(end: Finished | Timings) -> Json:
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
