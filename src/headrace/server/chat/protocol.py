"""The request fields and base classes that OpenAI's and Anthropic's APIs share."""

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
from headrace.server.json_io import Items, Json, JsonBudget, without_nulls
from headrace.server.protocol import CompletionBody

_log = logging.getLogger(__name__)

_Item = TypeVar("_Item")

_TEXT_TYPES = ("text", "input_text", "output_text", "reasoning_text", "summary_text")
_TEXT_KEYS = dict.fromkeys(_TEXT_TYPES, "text") | {"refusal": "refusal"}


def content_text(content: object) -> str:
    """Returns the text of a string, a content part of any API, or a list of those."""
    match content:
        case str():
            return content
        case list():
            return "\n".join(map(content_text, content))
        case {"type": str(kind), **fields} if kind in _TEXT_KEYS:
            if isinstance(text := fields.get(_TEXT_KEYS[kind]), str):
                return text
            raise ValueError(f"a part of type {kind} needs a string in {_TEXT_KEYS[kind]!r}")
        case {"type": "search_result", "content": inner} | {
            "type": "document",
            "source": {"type": "text", "data": inner} | {"type": "content", "content": inner},
        }:
            return content_text(inner)
        case {"type": str(kind)}:
            raise HeadraceError(f"content of type {kind!r} is not supported: this server reads only text")
    raise ValueError("Input should be a string or a list of parts, each with a type")


def _parse_arguments(given: object, info: ValidationInfo) -> object:
    budget: JsonBudget = info.context or JsonBudget()
    try:
        return budget.parse_string("arguments", given.strip() or "{}") if isinstance(given, str) else given
    except ValueError:
        raise ValueError("Input should be a JSON object") from None


def shorthand(expand: Callable[[str], object]) -> BeforeValidator:
    """Lets a string stand for a field's full form."""
    return BeforeValidator(lambda given: expand(given) if isinstance(given, str) else given)


Content = Annotated[str, BeforeValidator(content_text)]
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
        return inner | given if isinstance(inner, dict) else given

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


class ChatBody(ApiBody):
    prompt: Items[int | str] = []
    chat_template_kwargs: Json = {}

    @abstractmethod
    def chat(self) -> Chat: ...


def warn_of_hosted_tools(kinds: Iterable[str]) -> None:
    if skipped := sorted(set(kinds)):
        _log.warning("Skipped tools that only the API's vendor can define or run: %s", reprlib.repr(skipped))
