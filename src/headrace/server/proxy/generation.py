"""The engine's events, made from the decoder's /completion, for dialects whose prompt it will not show."""

import logging
from collections.abc import AsyncIterator
from dataclasses import asdict

from starlette.exceptions import HTTPException
from starlette.requests import Request as Http

from headrace.engine.async_engine import AsyncEngine, UnavailableError
from headrace.engine.request import Event, Finished, Reason, Request, Token
from headrace.errors import ContextError
from headrace.handoff.prefiller import Turn
from headrace.server.generation import Exchange
from headrace.server.json_io import Json
from headrace.server.protocol import CompletionBody
from headrace.server.proxy.dispatcher import Front
from headrace.server.proxy.relay import Relay, content

_log = logging.getLogger(__name__)

_REASONS: dict[str, Reason] = {"eos": "stop_token", "word": "stop_string"}


class DecodedExchange(Exchange):
    def __init__(self, front: Front, async_engine: AsyncEngine, http: Http, body: CompletionBody) -> None:
        super().__init__(async_engine, http, body)
        self._front, self._tokenizer = front, async_engine.engine.tokenizer
        self._relay: Relay | None = None

    def context(self, has_grammar: bool) -> int:
        return super().context(True) if has_grammar else self._front.handover.peer.description.context

    async def submit(self, request: Request) -> None:
        if request.grammar is not None:
            _log.info("Headrace writes this reply itself: the decoder cannot follow its grammar")
            await super().submit(request)
            return
        if len(request.prompt) >= (context := self.context(False)):
            raise ContextError(len(request.prompt), context)
        turn = Turn(list(request.prompt), request.cache_prompt, request.boundaries, own_tokens=True)
        self._relay = Relay(self._front, self._http, "/completion", self._body(request), turn)

    def __aiter__(self) -> AsyncIterator[Event]:
        return self._events_of(self._relay) if self._relay else super().__aiter__()

    def _body(self, request: Request) -> Json:
        tokenizer, sampling = self._tokenizer, asdict(request.sampling)
        spelled = set(tokenizer.control_texts) - {
            tokenizer.decode([id], special=True) for id in tokenizer.stop_tokens
        }
        return {
            **{name: value for name, value in sampling.items() if value is not None},
            "prompt": request.prompt,
            "n_predict": -1 if request.max_tokens is None else request.max_tokens,
            "stop": request.stop,
            "ignore_eos": request.ignore_eos,
            "n_probs": request.n_probs,
            "preserved_tokens": sorted(filter(None, spelled)) if request.special else [],
            "stream": True,
        }

    async def _events_of(self, relay: Relay) -> AsyncIterator[Event]:
        end = None
        async for frame in relay:
            if frame.startswith(b":"):  # a comment that keeps the connection alive
                continue
            match piece := content(frame):
                case {"error": {"code": 503, "message": message}}:  # as it loads; clients then try again
                    raise UnavailableError(f"the decoder is not ready: {message}")
                case {"error": {"message": message}}:
                    raise HTTPException(500, f"the decoder failed: {message}")
                case {"stop": True}:
                    end = _finished(piece)
                case {"tokens": [*_, id], "content": text}:
                    yield _token(id, text, piece.get("completion_probabilities"))
        if end is None:
            raise UnavailableError("the decoder broke off its reply")
        yield end


def _token(id: int, text: str, scores: list[Json] | None) -> Token:
    if not scores:
        return Token(id, text)
    return Token(
        id, text, scores[-1]["logprob"], [(top["id"], top["logprob"]) for top in scores[-1]["top_logprobs"]]
    )


def _finished(piece: Json) -> Finished:
    timings = piece["timings"]
    return Finished(
        _REASONS.get(piece["stop_type"], "context" if piece["truncated"] else "max_tokens"),
        piece["stopping_word"] or None,
        cached=timings["cache_n"],
        prefilled=timings["prompt_n"],
        generated=timings["predicted_n"],
        held=piece["tokens_cached"],
        prefill_seconds=timings["prompt_ms"] / 1e3,
        decode_seconds=timings["predicted_ms"] / 1e3,
        drafted=timings.get("draft_n", 0),
        accepted=timings.get("draft_n_accepted", 0),
    )
