"""The request fields and base classes that OpenAI's and Anthropic's APIs share."""

# ruff: noqa: RUF012 (pydantic copies defaults)

import logging
import re
import reprlib
from abc import abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

from pydantic import (
    AliasChoices,
    AliasPath,
    BaseModel,
    BeforeValidator,
    Field,
    PlainSerializer,
    ValidationInfo,
    model_validator,
)

from headrace import limits
from headrace.errors import HeadraceError
from headrace.server.chat import images
from headrace.server.chat.conversation import Chat, Effort, Message, ToolSet
from headrace.server.json_io import Items, Json, JsonBudget, without_nulls
from headrace.server.protocol import CompletionBody

_log = logging.getLogger(__name__)

_Item = TypeVar("_Item")

_TEXT_TYPES = ("text", "input_text", "output_text", "reasoning_text", "summary_text")
_TEXT_KEYS = dict.fromkeys(_TEXT_TYPES, "text") | {"refusal": "refusal"}
_MEDIA = re.compile(r"(?:input_|output_|computer_)?(image|screenshot|audio|video|file|document)(?:_url)?")


def content_text(content: object, info: ValidationInfo) -> str:
    """Returns the text of a string, a content part of any API, or a list of those."""
    match content:
        case str():
            return content
        case list():
            return "\n".join(content_text(part, info) for part in content)
        case {"type": str(kind), **fields} if kind in _TEXT_KEYS:
            if isinstance(text := fields.get(_TEXT_KEYS[kind]), str):
                return text
            raise ValueError(f"a part of type {kind} needs a string in {_TEXT_KEYS[kind]!r}")
        case {"type": "search_result", "content": inner} | {
            "type": "document",
            "source": {"type": "text", "data": inner} | {"type": "content", "content": inner},
        }:
            return content_text(inner, info)
        case {"type": str(kind)} if media := _MEDIA.fullmatch(kind):
            sees = isinstance(info.context, JsonBudget) and info.context.images
            if sees and media[1] in ("image", "screenshot"):
                return images.inline(_image_source(content))
            # Agents send their whole history with each request, so a refusal would end the conversation.
            return f"[The {media[1]} here was left out: this model reads only text{' and images' * sees}.]"
        case {"type": "encrypted_content" | "container_upload"}:
            return "[The content here was left out: only the API's vendor can read it.]"
        case {"type": str(kind)}:
            raise HeadraceError(f"content of type {kind!r} is not supported")
    raise ValueError("Input should be a string or a list of parts, each with a type")


def _image_source(part: object) -> str:
    match part:
        case {"image_url": {"url": str(source)} | str(source)} | {"source": {"data": str(source)}}:
            return source
    return ""  # a link or a file's id, which is refused once the image has its number


def _parse_arguments(given: object, info: ValidationInfo) -> object:
    """Keeps anything but an object, such as a call that another server cut short, under one key."""
    budget: JsonBudget = info.context or JsonBudget()
    parsed = given
    if isinstance(given, str):
        with suppress(ValueError):
            parsed = budget.parse_string("arguments", given.strip() or "{}")
    return {} if parsed is None else parsed if isinstance(parsed, dict) else {"arguments": given}


def shorthand(expand: Callable[[str], object]) -> BeforeValidator:
    """Lets a string stand for a field's full form."""
    return BeforeValidator(lambda given: expand(given) if isinstance(given, str) else given)


Content = Annotated[str, BeforeValidator(content_text), PlainSerializer(images.as_parts, Any)]
Arguments = Annotated[Json, BeforeValidator(_parse_arguments)]
NameOrEmpty = Annotated[str, Field(max_length=limits.NAME_CHARACTERS)]
Name = Annotated[NameOrEmpty, Field(min_length=1)]
TopCount = Annotated[int, Field(ge=0, le=limits.TOP_LOGPROBS)]
Messages = Annotated[Items[_Item], Field(min_length=1, max_length=limits.MESSAGES)]
Tools = Annotated[Items[_Item], Field(max_length=limits.TOOLS)]


class Nested(BaseModel):
    """An object inside a body. It counts towards the request's budget, and a null field counts as absent."""

    @model_validator(mode="before")
    @classmethod
    def _count_and_drop_nulls(cls, given: Any, info: ValidationInfo) -> Any:
        if isinstance(info.context, JsonBudget):
            info.context.objects.spend("the request's body", 1)
        return without_nulls(given) if isinstance(given, dict) else given


class OutputFormat(Nested):
    type: Literal["text", "json_object", "json_schema"] = "text"
    given_schema: Json | None = Field(default=None, validation_alias="schema")

    @model_validator(mode="before")
    @classmethod
    def _flatten(cls, given: Any) -> Any:
        """Chat completions nest the fields that the other APIs keep flat."""
        inner = given.get("json_schema") if isinstance(given, dict) else None
        return given | {"schema": inner["schema"]} if isinstance(inner, dict) and "schema" in inner else given

    @model_validator(mode="after")
    def _require_schema(self) -> Self:
        if self.type == "json_schema" and self.given_schema is None:
            raise ValueError("the type json_schema needs a schema")
        return self

    @property
    def reply_schema(self) -> Json | None:
        return None if self.type == "text" else self.given_schema or {"type": "object"}


class ApiBody(CompletionBody):
    """A body of OpenAI's or Anthropic's, which also takes llama-server's sampling settings."""

    unsupported: ClassVar[dict[str, str]] = {}  # fields that are refused when set, and why

    @model_validator(mode="before")
    @classmethod
    def _reject_unsupported(cls, given: Json) -> Json:
        for name, reason in cls.unsupported.items():
            if given.get(name):
                raise HeadraceError(f"{name} is not supported: {reason}")
        return given

    @property
    def num_top_logprobs(self) -> int | None:
        """How many alternatives to report beside each generated token. None: no log-probabilities."""
        return None

    @property
    def num_logprobs(self) -> int:
        # The engine reports the generated token's own only if it is asked for at least one alternative.
        return 0 if self.num_top_logprobs is None else max(self.num_top_logprobs, 1)


def _anywhere(*paths: str) -> Any:
    """An optional field that is read from the first of these dotted paths that the body has."""
    return Field(None, validation_alias=AliasChoices(*(AliasPath(*path.split(".")) for path in paths)))


def _read_switch(given: object) -> object:
    """Anthropic's `thinking` has a type. Ollama's `think` is a boolean or a level."""
    if isinstance(given, dict):
        given = given.get("type")
    return given not in ("disabled", "none", "off", "false") if isinstance(given, str) else given


class ChatBody(ApiBody):
    """Clients and gateways mix the APIs' spellings of the settings for reasoning, so each API reads all."""

    chat_template_kwargs: Json = {}
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    parse_special: bool = False

    thinking_switch: Annotated[bool | None, BeforeValidator(_read_switch)] = _anywhere(
        "enable_thinking", "thinking", "think", "reasoning.enabled"
    )
    effort: Effort | None = _anywhere("reasoning_effort", "reasoning.effort", "output_config.effort")
    think: bool | Effort | None = None
    thinking_budget: int | None = _anywhere(
        "thinking.budget_tokens", "reasoning.max_tokens", "thinking_budget", "thinking_token_budget"
    )

    @abstractmethod
    def chat(self) -> Chat: ...

    def _chat(self, messages: Sequence[Message], toolset: ToolSet, output: OutputFormat) -> Chat:
        if self.continue_final_message and self.add_generation_prompt:
            raise HeadraceError("add_generation_prompt and continue_final_message cannot both be true")
        budget = self.thinking_budget
        return Chat(
            messages,
            toolset,
            output.reply_schema,
            effort=self.effort or (self.think if isinstance(self.think, str) else None),
            thinking=self.thinking_switch,
            reasoning_budget=None if budget is None or budget < 0 else budget,
            continue_final=self.continue_final_message,
            add_generation_prompt=self.add_generation_prompt is not False,
            parse_special=self.parse_special,
            template_kwargs=self.chat_template_kwargs,
        )


def warn_of_hosted_tools(kinds: Iterable[str]) -> None:
    if skipped := sorted(set(kinds)):
        _log.warning("Skipped tools that only the API's vendor can define or run: %s", reprlib.repr(skipped))
