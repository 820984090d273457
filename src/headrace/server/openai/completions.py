"""/v1/completions, and the response of one choice that chat completions share with it."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import ClassVar, Literal, Self, TypeVar

from pydantic import model_validator
from starlette.routing import Route

from headrace.engine.async_engine import AsyncEngine
from headrace.engine.request import Finished
from headrace.errors import HeadraceError
from headrace.server.chat.protocol import ApiBody, Nested, TopCount
from headrace.server.chat.writer import PartWriter, is_truncated
from headrace.server.json_io import Json, post
from headrace.server.llama_cpp.completion import complete
from headrace.server.protocol import timings
from headrace.text.parts import Reasoning, Text


def routes(async_engine: AsyncEngine) -> list[Route]:
    return [post("/v1/completions", partial(complete, async_engine, TextBody, TextWriter))]


class _StreamOptions(Nested):
    include_usage: bool = False


class ChoiceBody(ApiBody):
    stream_options: _StreamOptions = _StreamOptions()


class TextBody(ChoiceBody):
    unsupported: ClassVar = {"suffix": "text can only be continued"}

    logprobs: TopCount | None = None
    echo: bool = False
    best_of: Literal[1] = 1

    @model_validator(mode="after")
    def _check_prompt(self) -> Self:
        if self.echo and self.logprobs is not None:
            raise HeadraceError("echo with logprobs is not supported: the prompt's tokens are not scored")
        if len(self.prompt) > 1 and str in set(map(type, self.prompt)):
            raise HeadraceError("prompt: give text or token ids, not both")
        return self

    @property
    def num_top_logprobs(self) -> int | None:
        return self.logprobs


_Body = TypeVar("_Body", bound=ChoiceBody)


@dataclass
class ChoiceWriter(PartWriter[_Body]):
    terminator = b"data: [DONE]\n\n"
    id_prefix: ClassVar[str]
    result_object: ClassVar[str]
    chunk_object: ClassVar[str]
    empty_delta: ClassVar[Json]  # a chunk's choice when it adds nothing

    _text: str = ""
    _logprobs: list[Json] = field(default_factory=list)

    @abstractmethod
    def _full_choice(self) -> Json: ...

    @abstractmethod
    def _format_logprobs(self, start: int) -> Json:
        """Returns `_logprobs[start:]` in this route's layout."""

    def keep_alive(self) -> Json:
        return self._wrap(self.chunk_object, self.empty_delta, len(self._logprobs))

    def on_finish(self, end: Finished) -> Iterator[Json]:
        reason = "length" if is_truncated(end) else "tool_calls" if self._has_calls else "stop"
        usage = {
            "prompt_tokens": len(self.prompt),
            "completion_tokens": end.generated,
            "total_tokens": len(self.prompt) + end.generated,
            "prompt_tokens_details": {"cached_tokens": end.cached},
            "completion_tokens_details": {"reasoning_tokens": self._reasoning_tokens},
        }
        self._finish, self._totals = {"finish_reason": reason}, {"usage": usage, "timings": timings(end)}
        last = self._chunk(self.empty_delta | self._finish)
        if self.body.stream_options.include_usage:
            yield last
            yield last | {"choices": []} | self._totals
        else:
            yield last | self._totals

    def result(self) -> Json:
        return self._wrap(self.result_object, self._full_choice() | self._finish, 0) | self._totals

    def _chunk(self, fields: Json) -> Json:
        start = len(self._logprobs)
        self._logprobs += self._pending_logprobs()
        return self._wrap(self.chunk_object, fields, start)

    def _wrap(self, kind: str, fields: Json, first_logprob: int) -> Json:
        logprobs = self._format_logprobs(first_logprob) if first_logprob < len(self._logprobs) else None
        choice = {"index": 0, "logprobs": logprobs, "finish_reason": None, **fields}
        header = {"id": self.id_prefix + self._id, "object": kind, "created": self._created}
        return header | {"model": self.engine.file.path.name, "choices": [choice]}


@dataclass
class TextWriter(ChoiceWriter[TextBody]):
    id_prefix, result_object, chunk_object = "cmpl-", "text_completion", "text_completion"
    empty_delta: ClassVar = {"text": ""}

    _offsets: list[int] = field(default_factory=lambda: [0])

    def on_start(self) -> Iterator[Json]:
        if self.body.echo:
            yield from self.on_part(Text(self.engine.tokenizer.decode(self.prompt)))

    def on_part(self, part: Text | Reasoning) -> Iterator[Json]:
        assert isinstance(part, Text)
        self._text += part.text
        yield self._chunk({"text": part.text})

    def _full_choice(self) -> Json:
        return {"text": self._text}

    def _format_logprobs(self, start: int) -> Json:
        for entry in self._logprobs[len(self._offsets) - 1 :]:
            # A character is counted at its first byte, since a token may hold only some of them.
            self._offsets.append(self._offsets[-1] + sum(byte & 0xC0 != 0x80 for byte in entry["bytes"]))
        entries = self._logprobs[start:]
        return {
            "tokens": [entry["token"] for entry in entries],
            "token_logprobs": [entry["logprob"] for entry in entries],
            "top_logprobs": [
                {top["token"]: top["logprob"] for top in [*entry["top_logprobs"], entry]} for entry in entries
            ],
            "text_offset": self._offsets[start:-1],
        }
