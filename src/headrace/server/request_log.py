"""Logs one line for each request, and keeps the recent ones. Neither holds any text of a prompt or reply."""

import logging
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING
from urllib.parse import quote

from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from headrace.engine.request import Event, Finished, PrefillProgress, Timings, Token
from headrace.offload.stats import ExpertUses

if TYPE_CHECKING:
    from headrace.engine.engine import Engine

_log = logging.getLogger(__name__)

RECENT_REQUESTS = 50
_ROUTE_CHARACTERS = 100
_POLLING = ("GET", "HEAD", "OPTIONS")  # supervisors and the page send these all the time
_PAGE_ROUTE = "/markdown"  # posted to many times for each reply
_LOG_KEY, _REPLIES_KEY = "headrace.request_log", "headrace.replies"


@dataclass(frozen=True)
class RequestRecord:
    """A request that has ended. The timings of several replies are added up."""

    started: float  # Unix time
    route: str
    status: int | None  # None if the client left before the response began
    seconds: float
    timings: Timings | None = None  # None if it did not reach the engine
    outcome: str | None = None  # a `Reason`, "cancelled" or "error"
    first_token_seconds: float | None = None  # from its arrival, so with any wait for a slot
    decode_rate: float | None = None  # tokens a second, of one reply
    hit_rate: float | None = None  # of the expert cache, if some experts are offloaded
    diverged_at: int | None = None  # the token at which the prompt differs from the nearest cached one

    @property
    def prefill_rate(self) -> float | None:
        return _ratio(self.timings.prefilled, self.timings.prefill_seconds) if self.timings else None

    def __str__(self) -> str:
        return " | ".join(self._parts())

    def _parts(self) -> Iterator[str]:
        ending = f", {self.outcome}" if self.outcome else ""
        yield f"{self.route} {self.status or '-'} in {self.seconds:.2f} s{ending}"
        if not (timings := self.timings):
            return
        differs = "" if self.diverged_at is None else f", first difference at token {self.diverged_at}"
        yield f"cached {timings.cached}{differs}"
        yield f"prefilled {timings.prefilled}{_at(self.prefill_rate)}"
        if self.first_token_seconds is not None:
            yield f"first token {self.first_token_seconds:.2f} s"
        yield f"generated {timings.generated}{_at(self.decode_rate)}"
        if self.hit_rate is not None:
            yield f"expert hits {self.hit_rate:.0%}"
        if timings.drafted:
            yield f"drafts accepted {timings.accepted}/{timings.drafted}"


@dataclass
class ReplyMeter:
    """Follows one reply's events on the engine's thread, so that it has figures even if it never ends."""

    engine: "Engine"
    timings: Timings = field(default=Timings(0, 0, 0.0))
    outcome: str = "cancelled"
    diverged_at: int | None = None
    first_token_at: float | None = None
    earlier_uses: ExpertUses | None = None  # at the first token

    def attach(self, http: Request) -> None:
        http.scope[_REPLIES_KEY].append(self)

    def observe(self, event: Event | Exception) -> None:
        match event:
            case PrefillProgress(cached=cached, done=done):
                self.timings = Timings(cached, done - cached, event.seconds)
                self.diverged_at = event.diverged_at
            case Token():
                now = time.perf_counter()
                if self.first_token_at is None:
                    self.first_token_at, self.earlier_uses = now, self.engine.tiers.uses
                generated, seconds = self.timings.generated + 1, now - self.first_token_at
                self.timings = self.timings._replace(generated=generated, decode_seconds=seconds)
            case Finished():
                self.timings = Timings._make(getattr(event, name) for name in Timings._fields)
                self.outcome = event.reason
            case Exception():
                self.outcome = "error"

    def hit_rate(self) -> float | None:
        """Since the first token, with whatever else the engine has run meanwhile."""
        tiers = self.engine.tiers
        if self.earlier_uses is None or not (tiers.ram_bytes or tiers.disk_bytes):
            return None
        uses = tiers.uses.since(self.earlier_uses)
        return uses.hit_rate if any(uses) else None


class RequestLog:
    """Middleware. `recent` has the requests that reached the engine, the oldest first."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self.recent: deque[RequestRecord] = deque(maxlen=RECENT_REQUESTS)

    @staticmethod
    def of(http: Request) -> "RequestLog":
        log: RequestLog = http.scope[_LOG_KEY]
        return log

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        replies: list[ReplyMeter] = []
        arrival, status = time.perf_counter(), None

        async def send_noting_status(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await self._app({**scope, _LOG_KEY: self, _REPLIES_KEY: replies}, receive, send_noting_status)
        finally:
            if scope["method"] not in _POLLING and scope["path"] != _PAGE_ROUTE:
                record = _summarize(quote(scope["path"])[:_ROUTE_CHARACTERS], status, arrival, replies)
                _log.info("%s %s", scope["method"], record)
                if record.timings:
                    self.recent.append(record)


def _summarize(route: str, status: int | None, arrival: float, replies: list[ReplyMeter]) -> RequestRecord:
    seconds = time.perf_counter() - arrival
    head = time.time() - seconds, route, status, seconds
    if not replies:
        return RequestRecord(*head)
    timings = Timings._make(map(sum, zip(*(reply.timings for reply in replies), strict=True)))
    firsts = [reply.first_token_at - arrival for reply in replies if reply.first_token_at is not None]
    outcomes = [reply.outcome for reply in replies]
    return RequestRecord(
        *head,
        timings,
        outcome=next((worst for worst in ("error", "cancelled") if worst in outcomes), outcomes[0]),
        first_token_seconds=min(firsts, default=None),
        decode_rate=_ratio(timings.generated - len(firsts), timings.decode_seconds),
        hit_rate=replies[0].hit_rate(),
        diverged_at=replies[0].diverged_at,
    )


def _ratio(tokens: int, seconds: float) -> float | None:
    return tokens / seconds if tokens > 0 and seconds > 0 else None


def _at(rate: float | None) -> str:
    return "" if rate is None else f" at {rate:.1f} t/s"
