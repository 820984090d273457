"""`Reply`, the result of a chat or a completion, and the deltas in which it streams."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Self

from headrace.engine.request import Event, Finished
from headrace.server.json_io import Json
from headrace.server.openai.chat import ChatCompletionWriter
from headrace.text.parts import Reasoning, Text, ToolCall


@dataclass(frozen=True)
class Delta:
    """What a reply has gained. One of the fields is set."""

    text: str = ""
    reasoning: str = ""
    tool_call: ToolCall | None = None


@dataclass
class DeltaWriter(ChatCompletionWriter):
    """Builds a chat completion, and queues a `Delta` for each of its parts."""

    deltas: deque[Delta] = field(default_factory=deque)

    def take(self, event: Event) -> None:
        for _ in self._on_event(event):
            pass

    def on_part(self, part: Text | Reasoning) -> Iterator[Json]:
        self.deltas.append(Delta(part.text) if isinstance(part, Text) else Delta(reasoning=part.text))
        return super().on_part(part)

    def on_call_end(self, call: ToolCall | None) -> Iterator[Json]:
        if call:
            self.deltas.append(Delta(tool_call=replace(call, id=self._calls[-1]["id"])))
        yield from super().on_call_end(call)

    @property
    def message(self) -> Json:
        return {key: value for key, value in self._full_choice()["message"].items() if key != "refusal"}


class Reply:
    """An iterator of `Delta`s, which generates as it is read. Its attributes hold what it has yielded."""

    def __init__(self, writer: DeltaWriter, events: Iterator[Event]) -> None:
        self.text, self.reasoning, self.tool_calls = "", "", list[ToolCall]()
        self.finish_reason: str | None = None  # "stop", "length" or "tool_calls"; None until the end
        self.usage: Json = {}
        self.timings: Json = {}
        self.finished: Finished | None = None  # the engine's own account of the end
        self._writer, self._events = writer, events

    @property
    def message(self) -> Json:
        """The assistant's message in OpenAI's form, to add to the conversation."""
        return self._writer.message

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Delta:
        while not self._writer.deltas:
            if self.finished:
                raise StopIteration
            self._take(next(self._events))
        delta = self._writer.deltas.popleft()
        self.text += delta.text
        self.reasoning += delta.reasoning
        self.tool_calls += filter(None, [delta.tool_call])
        return delta

    def __repr__(self) -> str:
        names = "text", "reasoning", "tool_calls", "finish_reason"
        return f"Reply({', '.join(f'{name}={getattr(self, name)!r}' for name in names)})"

    def _take(self, event: Event) -> None:
        self._writer.take(event)
        if isinstance(event, Finished):
            result, self.finished = self._writer.result(), event
            self.finish_reason = result["choices"][0]["finish_reason"]
            self.usage, self.timings = result["usage"], result["timings"]
