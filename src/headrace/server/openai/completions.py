"""/v1/completions, and the response of choices that chat completions share with it."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import ClassVar, Literal, Self, TypeVar

from pydantic import model_validator
from starlette.routing import Route

from headrace.engine.async_engine import AsyncEngine
from headrace.engine.request import Finished
from headrace.errors import HeadraceError
from headrace.server.chat.protocol import ApiBody, Nested, TopCount
from headrace.server.chat.writer import PartWriter, is_truncated
from headrace.server.choices import Choice
from headrace.server.json_io import Json, post
from headrace.server.llama_cpp.completion import complete, generation_settings
from headrace.server.protocol import PromptsBody, timings
from headrace.text.parts import Reasoning, Text
from headrace.version import build_info
from headrace.vision.tokens import text_tokens


def routes(async_engine: AsyncEngine) -> list[Route]:
    return [post("/v1/completions", partial(complete, async_engine, TextBody, TextWriter))]


class _StreamOptions(Nested):
    include_usage: bool = False


class ChoiceBody(ApiBody):
    stream_options: _StreamOptions = _StreamOptions()


class TextBody(ChoiceBody, PromptsBody):
    unsupported: ClassVar = {"suffix": "text can only be continued"}

    logprobs: TopCount | None = None
    echo: bool = False
    best_of: Literal[1] = 1

    @model_validator(mode="after")
    def _check_prompt(self) -> Self:
        if self.echo and self.logprobs is not None:
            raise HeadraceError("echo with logprobs is not supported: the prompt's tokens are not scored")
        if any(
            len(parts) > 1 and str in set(map(type, parts))
            for parts in self.prompts
            if isinstance(parts, list)
        ):
            raise HeadraceError("prompt: give text or token ids, not both")
        return self

    @property
    def num_top_logprobs(self) -> int | None:
        return self.logprobs


_Body = TypeVar("_Body", bound=ChoiceBody)


@dataclass
class ChoiceWriter(PartWriter[_Body], Choice):
    terminator = b"data: [DONE]\n\n"
    id_prefix: ClassVar[str]
    result_object: ClassVar[str]
    chunk_object: ClassVar[str]
    empty_delta: ClassVar[Json]  # a chunk's choice when it adds nothing

    _text: str = ""
    _end: Finished | None = None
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
        self._end, self._finish = end, {"finish_reason": reason}
        last = self._chunk(self.empty_delta | self._finish)
        if not all(writer._end for writer in self.group):
            yield last
        elif self.body.stream_options.include_usage:
            yield last
            yield last | {"choices": []} | self._totals
        else:
            yield last | self._totals

    def result(self) -> Json:
        return self._wrap(self.result_object, self._full_choice() | self._finish, 0) | self._totals

    def group_result(self) -> Json:
        results = [writer.result() for writer in self.group]
        return results[0] | {"choices": [result["choices"][0] for result in results]}

    @cached_property
    def _totals(self) -> Json:
        """Once all choices have finished. A prompt counts once, and the timings are the first choice's."""
        writers = self.group or (self,)
        ends = [writer._end for writer in writers if writer._end]
        prompt = sum(len(writer.prompt) for writer in writers[:: self.body.n])
        generated = sum(end.generated for end in ends)
        usage = {
            "prompt_tokens": prompt,
            "completion_tokens": generated,
            "total_tokens": prompt + generated,
            "prompt_tokens_details": {"cached_tokens": sum(end.cached for end in ends[:: self.body.n])},
            "completion_tokens_details": {"reasoning_tokens": sum(one._reasoning_tokens for one in writers)},
        }
        totals = {"usage": usage, "timings": timings(ends[0])}
        if self.body.verbose:
            tokenizer = self.engine.tokenizer
            text, settings = (
                tokenizer.decode(text_tokens(writers[0].prompt), special=True),
                generation_settings(self.body, tokenizer),
            )
            totals["__verbose"] = {"prompt": text, "generation_settings": settings}
        return totals

    def _chunk(self, fields: Json) -> Json:
        start = len(self._logprobs)
        self._logprobs += self._pending_logprobs()
        return self._wrap(self.chunk_object, fields, start)

    def _wrap(self, kind: str, fields: Json, first_logprob: int) -> Json:
        logprobs = self._format_logprobs(first_logprob) if first_logprob < len(self._logprobs) else None
        choice = {"index": self.index, "logprobs": logprobs, "finish_reason": None, **fields}
        first = self.group[0] if self.group else self
        header = {"id": self.id_prefix + first._id, "object": kind, "created": first._created}
        return header | {"model": self.body.model, "system_fingerprint": build_info(), "choices": [choice]}


@dataclass
class TextWriter(ChoiceWriter[TextBody]):
    id_prefix, result_object, chunk_object = "cmpl-", "text_completion", "text_completion"
    empty_delta: ClassVar = {"text": ""}

    _offsets: list[int] = field(default_factory=lambda: [0])

    def on_start(self) -> Iterator[Json]:
        if self.body.echo:
            yield from self.on_part(Text(self.engine.tokenizer.decode(text_tokens(self.prompt))))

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
