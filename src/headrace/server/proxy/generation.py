"""Generates through the decode server's /completion, for the prompts that Headrace has made."""

import logging
import math
from collections.abc import AsyncIterator
from dataclasses import asdict, replace

from starlette.exceptions import HTTPException
from starlette.requests import Request as HttpRequest

from headrace.engine.async_engine import AsyncEngine, UnavailableError
from headrace.engine.request import Event, Finished, Reason, Request, Timings, Token
from headrace.errors import ContextError
from headrace.handoff.prefiller import Handoff
from headrace.server.generation import Generation
from headrace.server.json_io import Json, without_nulls
from headrace.server.protocol import CompletionBody
from headrace.server.proxy.dispatcher import Dispatcher, Relay, parse_frame
from headrace.text.detokenizer import StopStrings
from headrace.text.reasoning import AnswerStops, ReasoningTracker

_log = logging.getLogger(__name__)

_REASONS: dict[str, Reason] = {"eos": "stop_token", "word": "stop_string"}


class RemoteGeneration(Generation):
    def __init__(
        self, dispatcher: Dispatcher, async_engine: AsyncEngine, http: HttpRequest, body: CompletionBody
    ) -> None:
        super().__init__(async_engine, http, body)
        self._dispatcher, self._tokenizer = dispatcher, async_engine.engine.tokenizer
        self._relay: Relay | None = None
        self._stops = StopStrings(())  # those that the decode server is not given

    def context(self, has_grammar: bool) -> int:
        return super().context(True) if has_grammar else self._dispatcher.connector.info.context

    async def submit(self, request: Request) -> None:
        if (
            request.grammar is not None
            or request.post_sampling_probs
            or request.infill_sampler
            or request.images
        ):
            _log.info("Headrace decodes this reply itself: the decode server cannot follow its settings")
            await super().submit(request)
            return
        if len(request.prompt) >= (context := self.context(False)):
            raise ContextError(len(request.prompt), context)
        handoff = Handoff(list(request.prompt), request.cache_prompt, request.boundaries, local_tokens=True)
        body = self._body(request)
        if request.stop and request.reasoning:  # the decode server would stop in the reasoning too
            self._stops = AnswerStops(request.stop, ReasoningTracker(request.reasoning))
            body |= {"stop": [], "timings_per_token": True}
        self._relay = Relay(self._dispatcher, self._http, "/completion", body, handoff)
        self.prefilled.set()  # any other choices wait for the decode server's slots

    def __aiter__(self) -> AsyncIterator[Event]:
        return _parse_events(self._relay, self._stops) if self._relay else super().__aiter__()

    def _body(self, request: Request) -> Json:
        stop_texts = {self._tokenizer.decode([id], special=True) for id in self._tokenizer.stop_tokens}
        preserved = set(self._tokenizer.control_texts) - stop_texts
        return {
            **without_nulls(asdict(request.sampling)),
            "prompt": request.prompt,
            "n_predict": -1 if request.max_tokens is None else request.max_tokens,
            "stop": request.stop,
            "ignore_eos": request.ignore_eos,
            "logit_bias": [[id, bias > -math.inf and bias] for id, bias in request.logit_bias.items()],
            "n_indent": request.min_indent,
            "t_max_predict_ms": int(request.max_seconds * 1e3) if request.max_seconds < math.inf else -1,
            "timings_per_token": request.timings_per_token,
            **_budget_fields(request),
            "n_probs": request.n_probs,
            "preserved_tokens": sorted(filter(None, preserved)) if request.special else [],
            "stream": True,
        }


def _budget_fields(request: Request) -> Json:
    if not request.reasoning or request.reasoning_budget is None:
        return {}
    markers = request.reasoning
    return {
        "reasoning_budget_tokens": request.reasoning_budget,
        "reasoning_budget_start_tag": markers.opening,
        "reasoning_budget_end_tag": markers.closing,
        "reasoning_budget_end_tags": [markers.closing, *markers.call_triggers],  # newer builds read this one
        "reasoning_budget_message": request.reasoning_budget_message,
        "generation_prompt": markers.opening if markers.phase == "reasoning" else "",
    }


async def _parse_events(relay: Relay, stops: StopStrings) -> AsyncIterator[Event]:
    end = token = None
    async for frame in relay:
        if frame.startswith(b":"):  # a keep-alive comment
            continue
        match chunk := parse_frame(frame):
            case {"error": {"code": 503, "message": message}}:  # as it loads; clients then try again
                raise UnavailableError(f"the decode server is not ready: {message}")
            case {"error": {"message": message}}:
                raise HTTPException(500, f"the decode server failed: {message}")
            case {"stop": True}:
                reason = _REASONS.get(chunk["stop_type"], "context" if chunk["truncated"] else "max_tokens")
                end = _finished(chunk, reason, chunk["stopping_word"] or None)
            case {"tokens": [*_, id], "content": text}:
                yield (token := _token(chunk, id, stops.push(text)))
                if stops.found:  # the end of the response then cancels the relay
                    yield _finished(chunk, "stop_string", stops.found)
                    return
    if end is None:
        raise UnavailableError("the decode server broke off its reply")
    if token and (held := stops.flush()):
        yield replace(token, text=held)
    yield end


def _token(chunk: Json, id: int, text: str) -> Token:
    token = Token(id, text, timings=_timings(chunk) if "timings" in chunk else None)
    match chunk:
        case {"completion_probabilities": [*_, last]}:
            top_logprobs = [(top["id"], top["logprob"]) for top in last["top_logprobs"]]
            return replace(token, logprob=last["logprob"], top_logprobs=top_logprobs)
    return token


def _finished(chunk: Json, reason: Reason, stop_string: str | None) -> Finished:
    return Finished(reason, stop_string, held=chunk.get("tokens_cached", 0), **_timings(chunk)._asdict())


def _timings(chunk: Json) -> Timings:
    timings = chunk["timings"]
    return Timings(
        cached=timings["cache_n"],
        prefilled=timings["prompt_n"],
        prefill_seconds=timings["prompt_ms"] / 1e3,
        generated=timings["predicted_n"],
        decode_seconds=timings["predicted_ms"] / 1e3,
        drafted=timings.get("draft_n", 0),
        accepted=timings.get("draft_n_accepted", 0),
    )
