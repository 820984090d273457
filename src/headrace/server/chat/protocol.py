"""Pieces of a request's body that several dialects have."""

# ruff: noqa: RUF012 (pydantic copies defaults)

import logging
import reprlib
from abc import abstractmethod
from collections.abc import Callable, Iterable
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

from pydantic import BaseModel, BeforeValidator, Field, ValidationInfo, model_validator

from headrace import limits
from headrace.errors import HeadraceError
from headrace.server.chat.conversation import Chat
from headrace.server.json_io import Items, Json, Tally, without_nulls
from headrace.server.protocol import CompletionBody

_log = logging.getLogger(__name__)

_Item = TypeVar("_Item")

_TEXT_KEYS = {
    **dict.fromkeys(("text", "input_text", "output_text", "reasoning_text", "summary_text"), "text"),
    "refusal": "refusal",
}


def text_of(content: object) -> str:
    """Of a string, or of one part or a list of them in any dialect."""
    match content:
        case str():
            return content
        case list():
            return "\n".join(map(text_of, content))
        case {"type": str(kind), **fields} if kind in _TEXT_KEYS:
            if isinstance(text := fields.get(_TEXT_KEYS[kind]), str):
                return text
            raise ValueError(f"a part of type {kind} needs a string in {_TEXT_KEYS[kind]!r}")
        case {"type": "search_result", "content": inner} | {
            "type": "document",
            "source": {"type": "text", "data": inner} | {"type": "content", "content": inner},
        }:
            return text_of(inner)
        case {"type": str(kind)}:
            raise HeadraceError(f"content of type {kind!r} is not supported: this server reads only text")
    raise ValueError("Input should be a string or a list of parts, each with a type")


def _arguments(given: object, info: ValidationInfo) -> object:
    tally: Tally = info.context or Tally()
    try:
        return tally.read_string("arguments", given.strip() or "{}") if isinstance(given, str) else given
    except ValueError:
        raise ValueError("Input should be a JSON object") from None


def spelled_out(longhand: Callable[[str], object]) -> BeforeValidator:
    """For a field that a string may abbreviate."""
    return BeforeValidator(lambda given: longhand(given) if isinstance(given, str) else given)


Content = Annotated[str, BeforeValidator(text_of)]
Arguments = Annotated[Json, BeforeValidator(_arguments)]
NameOrEmpty = Annotated[str, Field(max_length=limits.NAME_CHARACTERS)]
Name = Annotated[NameOrEmpty, Field(min_length=1)]
TopCount = Annotated[int, Field(ge=0, le=limits.TOP_LOGPROBS)]
Messages = Annotated[Items[_Item], Field(min_length=1, max_length=limits.MESSAGES)]
Tools = Annotated[Items[_Item], Field(max_length=limits.TOOLS)]


class Shape(BaseModel):
    """An object inside a body. Here too, null counts as left out."""

    @model_validator(mode="before")
    @classmethod
    def _count_and_drop_nulls(cls, given: Any, info: ValidationInfo) -> Any:
        if isinstance(info.context, Tally):
            info.context.count_object()
        return without_nulls(given) if isinstance(given, dict) else given


class OutputFormat(Shape):
    type: Literal["text", "json_object", "json_schema"] = "text"
    given: Json | None = Field(default=None, validation_alias="schema")

    @model_validator(mode="before")
    @classmethod
    def _unwrap(cls, given: Any) -> Any:
        """Chat completions nest what the others keep flat."""
        inner = given.get("json_schema") if isinstance(given, dict) else None
        return inner | given if isinstance(inner, dict) else given

    @model_validator(mode="after")
    def _has_its_schema(self) -> Self:
        if self.type == "json_schema" and self.given is None:
            raise ValueError("the type json_schema needs a schema")
        return self

    @property
    def wanted(self) -> Json | None:
        return None if self.type == "text" else self.given or {"type": "object"}


class Body(CompletionBody):
    """Every dialect takes llama-server's sampling settings beside its own."""

    refused: ClassVar[dict[str, str]] = {}  # fields that cannot be honoured when set, and why

    @model_validator(mode="before")
    @classmethod
    def _refuse(cls, given: Json) -> Json:
        for name, reason in cls.refused.items():
            if given.get(name):
                raise HeadraceError(f"{name} is not supported: {reason}")
        return given

    @property
    def alternatives(self) -> int | None:
        """How many of the likeliest tokens to report beside each one written. None: no log-probabilities."""
        return None

    @property
    def scored(self) -> int:
        """The engine scores the token written only if it is asked for at least one alternative."""
        return 0 if self.alternatives is None else max(self.alternatives, 1)


class ChatBody(Body):
    prompt: Items[int | str] = []
    chat_template_kwargs: Json = {}

    @abstractmethod
    def chat(self) -> Chat: ...


def warn_of_hosted(kinds: Iterable[str]) -> None:
    if skipped := sorted(set(kinds)):
        _log.warning("Skipped tools that only the API's vendor can define or run: %s", reprlib.repr(skipped))
