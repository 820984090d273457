"""A reply as a message of content blocks."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from headrace.engine.request import Finished
from headrace.server import envelope
from headrace.server.chat.conversation import public_id
from headrace.server.chat.reply import Reply, arguments_text
from headrace.server.messages.body import MessagesBody
from headrace.server.native_replies import timings
from headrace.server.wire import Json
from headrace.text.parts import Part, Text, ToolCall

if TYPE_CHECKING:
    from headrace.engine.engine import Engine

_STOP_REASONS = {
    "stop_token": "end_turn",
    "stop_string": "stop_sequence",
    "max_tokens": "max_tokens",
    "context": "model_context_window_exceeded",
}
_SIGNATURE = "unsigned"  # the API promises one, and nothing here checks it
_PING_CYCLE = 24  # four minutes; only so rare a wait meets an event that a client might take for the end


class MessagesReply(Reply[MessagesBody]):
    id_prefix = "msg_"

    def __init__(self, engine: "Engine", body: MessagesBody, prompt: list[int]) -> None:
        super().__init__(engine, body, prompt)
        self._blocks: list[Json] = []
        self._fillers = 0
        self._open: str | None = None  # the type of the last block, until it is stopped
        self._outcome: Json = {"stop_reason": None, "stop_sequence": None, "usage": self._usage(0, 0)}

    def opening(self) -> Iterator[Json]:
        yield {"type": "message_start", "message": self.whole()}

    def part(self, part: Part) -> Iterator[Json]:
        if isinstance(part, ToolCall):
            yield from self._start(
                {"type": "tool_use", "id": public_id(part), "name": part.name, "input": {}}
            )
            self._blocks[-1]["input"] = part.arguments
            yield self._delta("input_json", partial_json=arguments_text(part))
            yield from self._stop()
            return
        kind = "text" if isinstance(part, Text) else "thinking"
        if self._open != kind:
            yield from self._start({"type": kind, kind: ""} | ({} if kind == "text" else {"signature": ""}))
        self._blocks[-1][kind] += part.text
        yield self._delta(kind, **{kind: part.text})

    def closing(self, end: Finished) -> Iterator[Json]:
        yield from self._stop()
        reason = "tool_use" if self._called and end.reason == "stop_token" else _STOP_REASONS[end.reason]
        stop = {"stop_reason": reason, "stop_sequence": end.stop_string}
        totals = {"usage": self._usage(end.cached, end.generated), "timings": timings(end)}
        self._outcome = stop | totals
        yield {"type": "message_delta", "delta": stop, **totals}
        yield {"type": "message_stop"}

    def whole(self) -> Json:
        heading = {"id": self._id, "type": "message", "role": "assistant", "model": self._model}
        return heading | {"content": self._blocks} | self._outcome

    def keep_alive(self) -> Json:
        """Claude Code gives up after ten minutes of nothing but pings, so now and then it is more."""
        self._fillers += 1
        if self._fillers % _PING_CYCLE:
            return {"type": "ping"}
        if self._open:
            return self._delta(self._open, **{self._open: ""})
        stop = {"stop_reason": None, "stop_sequence": None}
        return {"type": "message_delta", "delta": stop, "usage": {"output_tokens": 0}}

    def failure(self, error: Exception) -> Json:
        return envelope.for_anthropic(error)

    def _usage(self, cached: int, written: int) -> Json:
        """Here the input leaves out what was cached."""
        return {
            "input_tokens": len(self._prompt) - cached,
            "cache_read_input_tokens": cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": written,
        }

    def _start(self, block: Json) -> Iterator[Json]:
        yield from self._stop()
        self._blocks.append(dict(block))
        self._open = block["type"]
        yield self._event("start", content_block=block)

    def _stop(self) -> Iterator[Json]:
        if self._open == "thinking":
            self._blocks[-1]["signature"] = _SIGNATURE
            yield self._delta("signature", signature=_SIGNATURE)
        if self._open:
            self._open = None
            yield self._event("stop")

    def _delta(self, kind: str, **fields: str) -> Json:
        return self._event("delta", delta={"type": f"{kind}_delta", **fields})

    def _event(self, stage: str, **fields: Json) -> Json:
        return {"type": f"content_block_{stage}", "index": len(self._blocks) - 1, **fields}
