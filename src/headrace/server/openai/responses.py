"""/v1/responses: its routes, and its replies."""

import itertools
import time
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass, field

from starlette.requests import Request as HttpRequest
from starlette.responses import Response
from starlette.routing import Route

from headrace.engine.request import Finished
from headrace.errors import ContextError
from headrace.server.chat.writer import PartWriter, is_truncated, random_id
from headrace.server.errors import error_details
from headrace.server.json_io import Json, post
from headrace.server.openai.chat import ChatHandler
from headrace.server.openai.response_store import ResponseStore, identify_client
from headrace.server.openai.responses_body import ResponsesBody
from headrace.server.protocol import timings
from headrace.text.parts import Reasoning, Text, ToolCall

_CALL_TEXT_KEYS = {"function_call": "arguments", "custom_tool_call": "input"}
_IN_PROGRESS: Json = {"status": "in_progress"} | dict.fromkeys(
    ("completed_at", "error", "incomplete_details", "usage")
)
# Codex compacts its history only after a `response.failed` with this code. To it, a 400 is a mere error.
_OVERFLOW = "context_length_exceeded"


def routes(handler: ChatHandler, store: ResponseStore | None = None) -> list[Route]:
    class Body(ResponsesBody):
        responses = store or ResponseStore()

    async def create(http: HttpRequest) -> Response:
        identify_client(http)
        try:
            return await handler.generate(Body, ResponsesWriter, http)
        except ContextError as error:
            if not http.state.body.stream:
                raise
            return ResponsesWriter(handler.engine, http.state.body, []).refuse(error)

    async def count_tokens(http: HttpRequest) -> Response:
        identify_client(http)
        return await handler.count_tokens(Body, http)

    table = []
    for path in ("/v1/responses", "/responses"):
        table += [post(path, create), post(f"{path}/input_tokens", count_tokens)]
    return table


@dataclass
class ResponsesWriter(PartWriter[ResponsesBody]):
    """Events share objects with the growing response, so each must be serialized before the next is made."""

    _items: list[Json] = field(default_factory=list)
    _content: Json | None = None  # the last item's, while it grows
    _outcome: Json = field(default_factory=_IN_PROGRESS.copy)
    _sequence_numbers: Iterator[int] = field(default_factory=itertools.count)

    def frame(self, event: Json) -> bytes:
        return super().frame(event | {"sequence_number": next(self._sequence_numbers)})

    def refuse(self, error: ContextError) -> Response:
        async def events() -> AsyncIterator[Json]:
            yield self._response_event("created")
            yield self.error_event(error)

        return self.stream(events())

    def on_start(self) -> Iterator[Json]:
        yield self._response_event("created")
        yield self.keep_alive()

    def on_part(self, part: Text | Reasoning) -> Iterator[Json]:
        kind = "output_text" if isinstance(part, Text) else "reasoning_text"
        if self._content is None or self._content["type"] != kind:
            yield from self._open_content(kind)
        assert self._content is not None
        self._content["text"] += part.text
        logprobs = {"logprobs": self._pending_logprobs()} if isinstance(part, Text) else {}
        if logprobs:
            self._content["logprobs"] += logprobs["logprobs"]
        yield self._item_event(f"{kind}.delta", content_index=0, delta=part.text, **logprobs)

    def on_call_start(self, name: str, id: str) -> Iterator[Json]:
        prefix, kind = ("ctc_", "custom_tool_call") if self.is_custom(name) else ("fc_", "function_call")
        tool = self.body.tools_by_name.get(name)
        item = {"type": kind, "call_id": id, "name": tool.name if tool else name, _CALL_TEXT_KEYS[kind]: ""}
        return self._add_item(
            prefix, item | ({"namespace": tool.namespace} if tool and tool.namespace else {})
        )

    def on_call_delta(self, text: str) -> Iterator[Json]:
        item = self._items[-1]
        key = _CALL_TEXT_KEYS[item["type"]]
        item[key] += text
        yield self._item_event(f"{item['type']}_{key}.delta", delta=text)

    def on_call_end(self, call: ToolCall | None) -> Iterator[Json]:
        item = self._items[-1]
        key = _CALL_TEXT_KEYS[item["type"]]
        if call:
            yield self._item_event(f"{item['type']}_{key}.done", name=item["name"], **{key: item[key]})
            yield self._finish_item("completed")
        else:
            item["status"] = "incomplete"  # with no event, since Codex runs any call that is done

    def is_custom(self, name: str) -> bool:
        tool = self.body.tools_by_name.get(name)
        return tool is not None and tool.type == "custom"

    def on_finish(self, end: Finished) -> Iterator[Json]:
        status = "incomplete" if is_truncated(end) else "completed"
        yield from self._close_content(status)
        usage = {
            "input_tokens": len(self.prompt),
            "input_tokens_details": {"cached_tokens": end.cached, "cache_write_tokens": 0},
            "output_tokens": end.generated,
            "output_tokens_details": {"reasoning_tokens": self._reasoning_tokens},
            "total_tokens": len(self.prompt) + end.generated,
        }
        self._outcome.update(usage=usage, timings=timings(end))
        if end.reason == "context" and self.body.stream:
            last = self.error_event(ContextError(len(self.prompt) + end.generated, self.engine.context))
        else:
            details = {"reason": "max_output_tokens"} if is_truncated(end) else None
            completed_at = None if details else int(time.time())
            self._outcome.update(status=status, incomplete_details=details, completed_at=completed_at)
            self.body.remember(f"resp_{self._id}", self._items)
            last = self._response_event(status)
        yield last | {"timings": timings(end)}  # where llama-server has them

    def result(self) -> Json:
        return {
            "id": f"resp_{self._id}",
            "object": "response",
            "created_at": self._created,
            "model": self.body.model,
            "output": self._items,
            **self.body.echo,
            **self._outcome,
        }

    def keep_alive(self) -> Json:
        return self._response_event("in_progress")

    def error_event(self, error: Exception) -> Json:
        code = _OVERFLOW if isinstance(error, ContextError) else "server_error"
        self._outcome.update(
            status="failed", error={"code": code, "message": error_details(error)["message"]}
        )
        return self._response_event("failed")

    def _open_content(self, kind: str) -> Iterator[Json]:
        content: Json = {"type": kind, "text": ""}
        if kind == "output_text":
            content |= {"annotations": [], "logprobs": []}
            yield from self._add_item("msg_", {"type": "message", "role": "assistant", "content": []})
        else:
            yield from self._add_item("rs_", {"type": "reasoning", "summary": [], "content": []})
        self._content = content
        self._items[-1]["content"].append(content)
        yield self._item_event("content_part.added", content_index=0, part=content)

    def _close_content(self, status: str = "completed") -> Iterator[Json]:
        if content := self._content:
            self._content = None
            final = {name: content[name] for name in ("text", "logprobs") if name in content}
            yield self._item_event(f"{content['type']}.done", content_index=0, **final)
            yield self._item_event("content_part.done", content_index=0, part=content)
            yield self._finish_item(status)

    def _add_item(self, id_prefix: str, item: Json) -> Iterator[Json]:
        yield from self._close_content()
        self._items.append({"id": id_prefix + random_id(), "status": "in_progress", **item})
        yield self._event("output_item.added", item=self._items[-1])

    def _finish_item(self, status: str) -> Json:
        self._items[-1]["status"] = status
        return self._event("output_item.done", item=self._items[-1])

    def _response_event(self, event: str) -> Json:
        return {"type": f"response.{event}", "response": self.result()}

    def _item_event(self, event: str, /, **fields: object) -> Json:
        return self._event(event, item_id=self._items[-1]["id"], **fields)

    def _event(self, event: str, /, **fields: object) -> Json:
        return {"type": f"response.{event}", "output_index": len(self._items) - 1, **fields}
