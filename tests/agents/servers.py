"""Servers that record what clients ask of them, over a trained model or a scripted one."""

from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace

from server.scripted import ChatEngine, running
from support import llama_cpp
from support.granite import granite_4

import headrace
from headrace.engine.async_engine import AsyncEngine
from headrace.engine.request import Finished, Token
from headrace.formats.gguf import GgufFile
from headrace.formats.metadata import Metadata
from headrace.server.app import listening
from headrace.server.auth import NO_KEY
from headrace.text.template import ChatTemplate
from headrace.text.tokenizer import Tokenizer

GRANITE_CONTEXT = 32768


@dataclass
class Turn:
    """A request that reached the engine."""

    prompt: str
    tokens: int
    reply: str = ""
    end: Finished | None = None


@dataclass
class Exchange:
    """An HTTP request."""

    path: str
    body: bytes = b""
    status: int = 0
    response: bytes = b""

    @property
    def overflowed(self):
        return self.status == 400 or b'"context_length_exceeded"' in self.response


@dataclass
class Server:
    """Records by standing in for the access policy, which wraps the application."""

    url: str = ""
    turns: list[Turn] = field(default_factory=list)
    exchanges: list[Exchange] = field(default_factory=list)
    origins = NO_KEY.origins

    def protect(self, app):
        async def recording(scope, receive, send):
            exchange = Exchange(scope.get("path", ""))
            if scope.get("method") == "POST":
                self.exchanges.append(exchange)

            async def receive_and_record():
                message = await receive()
                exchange.body += message.get("body", b"")
                return message

            async def record_and_send(message):
                exchange.status = message.get("status", exchange.status)
                exchange.response += message.get("body", b"")
                await send(message)

            await NO_KEY.protect(app)(scope, receive_and_record, record_and_send)

        return recording

    @property
    def refusals(self):
        return [(each.path, each.response[:500]) for each in self.exchanges if each.status != 200]


class _RecordingEngine(AsyncEngine):
    """Also samples greedily, so that a run can be repeated."""

    def __init__(self, turns):
        super().__init__()
        self._turns = turns

    def submit(self, request, deliver):
        turn = Turn(self.engine.tokenizer.decode(request.prompt, special=True), len(request.prompt))

        def record(event):
            turn.reply += event.text if isinstance(event, Token) else ""
            turn.end = event if isinstance(event, Finished) else None
            deliver(event)

        state = super().submit(replace(request, sampling=replace(request.sampling, temperature=0)), record)
        self._turns.append(turn)
        return state


class _ScriptedQwen(ChatEngine):
    """Has Qwen3.5's template and vocabulary, so that prompts have their real lengths."""

    def __init__(self, script, context):
        super().__init__(context=context)
        models = llama_cpp.source() / "models"
        with GgufFile(models / "ggml-vocab-qwen35.gguf") as file:
            keys = {key: file.metadata.raw(key) for key in file.metadata}
            keys["tokenizer.chat_template"] = (models / "templates/Qwen3.5-4B.jinja").read_text()
            metadata = Metadata(file.path, keys)
            self.tokenizer = Tokenizer(metadata)
        self.template, self._script = ChatTemplate(metadata, self.tokenizer), script

    def next_token(self, tokens):
        if tokens[:-1] != self._seen:
            prompt = self.tokenizer.decode(tokens, special=True)
            self.say("Let me see.\n</think>\n\n" * prompt.endswith("<think>\n") + self._script(prompt))
        return super().next_token(tokens)


@contextmanager
def _serving(load):
    server = Server()
    async_engine = _RecordingEngine(server.turns)
    with listening(async_engine, "127.0.0.1", 0, server) as server.url, running(async_engine, load):
        yield server


def scripted(script, context):
    """`script` turns a prompt into the reply that follows the reasoning."""
    engine = _ScriptedQwen(script, context)
    return _serving(lambda: nullcontext(engine))


def trained():
    engine = headrace.load(granite_4(), context=GRANITE_CONTEXT, slots=2, threads=1)
    return _serving(lambda: engine)


def call(name, **arguments):
    """A tool call as Qwen3.5 writes it."""
    values = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
    return f"<tool_call>\n<function={name}>\n{values}</function>\n</tool_call>"
