"""A reply as a response with a list of output items."""

import itertools
from collections.abc import Iterator
from typing import TYPE_CHECKING

from headrace.engine.request import Finished
from headrace.server import envelope
from headrace.server.chat.conversation import public_id
from headrace.server.chat.custom_tools import custom_input
from headrace.server.chat.reply import Reply, arguments_text, cut_short, fresh_id
from headrace.server.native_replies import timings
from headrace.server.responses.body import ResponsesBody
from headrace.server.wire import Json
from headrace.text.parts import Part, Text, ToolCall

if TYPE_CHECKING:
    from headrace.engine.engine import Engine


class ResponsesReply(Reply[ResponsesBody]):
    """Events share objects with the growing response, so each must be framed before the next is made."""

    id_prefix = "resp_"

    def __init__(self, engine: "Engine", body: ResponsesBody, prompt: list[int]) -> None:
        super().__init__(engine, body, prompt)
        self._items: list[Json] = []
        self._content: Json | None = None  # the last item's, while it grows
        self._outcome: Json = {
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "usage": None,
        }
        self._numbers = itertools.count()

    def frame(self, event: Json) -> bytes:
        return super().frame(event | {"sequence_number": next(self._numbers)})

    def opening(self) -> Iterator[Json]:
        yield self._state("created")
        yield self.keep_alive()

    def part(self, part: Part) -> Iterator[Json]:
        if isinstance(part, ToolCall):
            yield from self._call(part)
            return
        kind = "output_text" if isinstance(part, Text) else "reasoning_text"
        if self._content is None or self._content["type"] != kind:
            yield from self._open(kind)
        assert self._content is not None
        self._content["text"] += part.text
        scores = {"logprobs": self._logprobs()} if isinstance(part, Text) else {}
        if scores:
            self._content["logprobs"] += scores["logprobs"]
        yield self._within(f"{kind}.delta", content_index=0, delta=part.text, **scores)

    def closing(self, end: Finished) -> Iterator[Json]:
        status = "incomplete" if cut_short(end) else "completed"
        yield from self._close(status)
        usage = {
            "input_tokens": len(self._prompt),
            "input_tokens_details": {"cached_tokens": end.cached, "cache_write_tokens": 0},
            "output_tokens": end.generated,
            "output_tokens_details": {"reasoning_tokens": self._reasoning_tokens},
            "total_tokens": len(self._prompt) + end.generated,
        }
        details = {"reason": "max_output_tokens"} if cut_short(end) else None
        self._outcome |= {
            "status": status,
            "incomplete_details": details,
            "usage": usage,
            "timings": timings(end),
        }
        yield self._state(status)

    def whole(self) -> Json:
        body = self._body
        return {
            "id": self._id,
            "object": "response",
            "created_at": self._created,
            "model": self._model,
            "output": self._items,
            "store": False,
            "tools": body.tools_as_given,
            "tool_choice": body.choice_as_given,
            **body.model_dump(
                include={"instructions", "metadata", "parallel_tool_calls", "temperature", "top_p"}
            ),
            **self._outcome,
        }

    def keep_alive(self) -> Json:
        return self._state("in_progress")

    def failure(self, error: Exception) -> Json:
        message = envelope.describe(error)["message"]
        self._outcome |= {"status": "failed", "error": {"code": "server_error", "message": message}}
        return self._state("failed")

    def _open(self, kind: str) -> Iterator[Json]:
        content: Json = {"type": kind, "text": ""}
        if kind == "output_text":
            content |= {"annotations": [], "logprobs": []}
            yield from self._add("msg_", {"type": "message", "role": "assistant", "content": []})
        else:
            yield from self._add("rs_", {"type": "reasoning", "summary": [], "content": []})
        self._content = content
        self._items[-1]["content"].append(content)
        yield self._within("content_part.added", content_index=0, part=content)

    def _close(self, status: str = "completed") -> Iterator[Json]:
        if content := self._content:
            self._content = None
            final = {name: content[name] for name in ("text", "logprobs") if name in content}
            yield self._within(f"{content['type']}.done", content_index=0, **final)
            yield self._within("content_part.done", content_index=0, part=content)
            yield self._done(status)

    def _call(self, call: ToolCall) -> Iterator[Json]:
        tool = self._body.named_tools.get(call.name)
        if tool and tool.type == "custom":
            prefix, kind, field, value = "ctc_", "custom_tool_call", "input", custom_input(call)
        else:
            prefix, kind, field, value = "fc_", "function_call", "arguments", arguments_text(call)
        name = tool.name if tool else call.name
        namespace = {"namespace": tool.namespace} if tool and tool.namespace else {}
        yield from self._add(
            prefix, {"type": kind, "call_id": public_id(call), "name": name, **namespace, field: ""}
        )
        self._items[-1][field] = value
        yield self._within(f"{kind}_{field}.delta", delta=value)
        yield self._within(f"{kind}_{field}.done", name=name, **{field: value})
        yield self._done("completed")

    def _add(self, prefix: str, item: Json) -> Iterator[Json]:
        yield from self._close()
        self._items.append({"id": fresh_id(prefix), "status": "in_progress", **item})
        yield self._event("output_item.added", item=self._items[-1])

    def _done(self, status: str) -> Json:
        self._items[-1]["status"] = status
        return self._event("output_item.done", item=self._items[-1])

    def _state(self, name: str) -> Json:
        return {"type": f"response.{name}", "response": self.whole()}

    def _within(self, event: str, /, **fields: object) -> Json:
        return self._event(event, item_id=self._items[-1]["id"], **fields)

    def _event(self, event: str, /, **fields: object) -> Json:
        return {"type": f"response.{event}", "output_index": len(self._items) - 1, **fields}
