"""Replies that are a list of one choice."""

from abc import abstractmethod
from collections.abc import Iterator
from typing import TYPE_CHECKING, ClassVar, TypeVar

from headrace.engine.request import Finished
from headrace.server.chat.conversation import public_id
from headrace.server.chat.custom_tools import custom_input
from headrace.server.chat.writer import Reply, arguments_text, cut_short
from headrace.server.json_io import Json
from headrace.server.llama_cpp.completion import timings
from headrace.server.openai.chat import ChatCompletionBody, ChoiceBody, TextBody
from headrace.text.parts import Part, Reasoning, Text, ToolCall

if TYPE_CHECKING:
    from headrace.engine.engine import Engine

_Body = TypeVar("_Body", bound=ChoiceBody)


class _ChoiceReply(Reply[_Body]):
    last_words = b"data: [DONE]\n\n"
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, engine: "Engine", body: _Body, prompt: list[int]) -> None:
        super().__init__(engine, body, prompt)
        self._text = self._reasoning = ""
        self._calls: list[Json] = []
        self._scored: list[Json] = []

    @abstractmethod
    def _nothing(self) -> Json:
        """The fields of a chunk's choice when it adds nothing."""

    @abstractmethod
    def _everything(self) -> Json: ...

    @abstractmethod
    def _scores(self, start: int) -> Json:
        """`_scored[start:]`, as this route lays it out."""

    def keep_alive(self) -> Json:
        return self._wrap(self.chunk_object, self._nothing(), len(self._scored))

    def closing(self, end: Finished) -> Iterator[Json]:
        reason = "length" if cut_short(end) else "tool_calls" if self._called else "stop"
        usage = {
            "prompt_tokens": len(self._prompt),
            "completion_tokens": end.generated,
            "total_tokens": len(self._prompt) + end.generated,
            "prompt_tokens_details": {"cached_tokens": end.cached},
            "completion_tokens_details": {"reasoning_tokens": self._reasoning_tokens},
        }
        self._finish, self._totals = {"finish_reason": reason}, {"usage": usage, "timings": timings(end)}
        last = self._chunk(self._nothing() | self._finish)
        if self._body.stream_options.include_usage:
            yield last
            yield last | {"choices": []} | self._totals
        else:
            yield last | self._totals

    def whole(self) -> Json:
        return self._wrap(self.whole_object, self._everything() | self._finish, 0) | self._totals

    def _chunk(self, fields: Json) -> Json:
        start = len(self._scored)
        self._scored += self._logprobs()
        return self._wrap(self.chunk_object, fields, start)

    def _wrap(self, kind: str, fields: Json, first_scored: int) -> Json:
        logprobs = self._scores(first_scored) if first_scored < len(self._scored) else None
        choice = {"index": 0, "logprobs": logprobs, "finish_reason": None, **fields}
        return {
            "id": self._id,
            "object": kind,
            "created": self._created,
            "model": self._model,
            "choices": [choice],
        }


class ChatCompletionReply(_ChoiceReply[ChatCompletionBody]):
    id_prefix, whole_object, chunk_object = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def opening(self) -> Iterator[Json]:
        yield self._chunk({"delta": {"role": "assistant", "content": None}})

    def part(self, part: Part) -> Iterator[Json]:
        delta: Json
        match part:
            case Text(text):
                self._text += text
                delta = {"content": text}
            case Reasoning(text):
                self._reasoning += text
                delta = {"reasoning_content": text}
            case ToolCall():
                self._calls.append(self._call(part))
                delta = {"tool_calls": [{"index": len(self._calls) - 1, **self._calls[-1]}]}
        yield self._chunk({"delta": delta})

    def _call(self, call: ToolCall) -> Json:
        if self._body.is_custom(call.name):
            kind, given = "custom", {"input": custom_input(call)}
        else:
            kind, given = "function", {"arguments": arguments_text(call)}
        return {"id": public_id(call), "type": kind, kind: {"name": call.name, **given}}

    def _nothing(self) -> Json:
        return {"delta": {}}

    def _everything(self) -> Json:
        message: Json = {"role": "assistant", "content": self._text, "refusal": None}
        if self._reasoning:
            message["reasoning_content"] = self._reasoning
        if self._calls:
            message |= {"content": self._text or None, "tool_calls": self._calls}
        return {"message": message}

    def _scores(self, start: int) -> Json:
        return {"content": self._scored[start:], "refusal": None}


class TextReply(_ChoiceReply[TextBody]):
    id_prefix, whole_object, chunk_object = "cmpl-", "text_completion", "text_completion"
    _offsets: list[int]

    def opening(self) -> Iterator[Json]:
        self._offsets = [0]
        if self._body.echo:
            yield from self.part(Text(self._tokenizer.decode(self._prompt)))

    def part(self, part: Part) -> Iterator[Json]:
        assert isinstance(part, Text)
        self._text += part.text
        yield self._chunk({"text": part.text})

    def _nothing(self) -> Json:
        return {"text": ""}

    def _everything(self) -> Json:
        return {"text": self._text}

    def _scores(self, start: int) -> Json:
        for entry in self._scored[len(self._offsets) - 1 :]:
            # A character is counted at its first byte, since a token may hold only some of them.
            self._offsets.append(self._offsets[-1] + sum(byte & 0xC0 != 0x80 for byte in entry["bytes"]))
        entries = self._scored[start:]
        return {
            "tokens": [entry["token"] for entry in entries],
            "token_logprobs": [entry["logprob"] for entry in entries],
            "top_logprobs": [
                {top["token"]: top["logprob"] for top in [*entry["top_logprobs"], entry]} for entry in entries
            ],
            "text_offset": self._offsets[start:-1],
        }
