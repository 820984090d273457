"""A timing client for llama-server's /completion, or else OpenAI's completions, and workloads run on it.

It uses `http.client`, because httpx would add about a millisecond to each timed request.
"""

import json
import random
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from time import perf_counter
from typing import Any
from urllib.parse import urlsplit

from prometheus_client.parser import text_string_to_metric_families
from pydantic_core import from_json

from headrace.bench.tables import one_line
from headrace.bench.workloads import Workload, random_runs
from headrace.errors import HeadraceError

Json = dict[str, Any]

TOP_TOKENS = 5
DEFAULT_VOCABULARY = 32000  # if the server reports no size
SALT_TOKENS = 4
PROBE = "A mill stands where a river falls. To bring the water to its wheel, the miller first has to"
PROBE_TOKENS = 32

_COUNTERS = {"headrace:expert_bytes": "bytes_moved", "headrace:disk_bytes": "disk_bytes"}

# llama-server 9222 does all the work for a reply that is not UTF-8, and then fails with this.
_NOT_UTF8 = "Failed to parse input at pos 0: "


class StatusError(HeadraceError):
    """A response with a status other than 200."""

    def __init__(self, where: str, status: int, body: str, seconds: float) -> None:
        self.status, self.seconds = status, seconds
        self.message: str = find(parsed(body), str, "error", "message") or body
        super().__init__(f"{where} answered {status}: {one_line(self.message[:300])}")


@dataclass(frozen=True)
class Completion:
    seconds: float  # by the client's clock
    text: str
    ids: list[int]  # OpenAI's API gives none
    cached: int  # prompt tokens served from the prefix cache
    generated: int
    top_tokens: list[str]  # the likeliest first tokens, of a greedy request


@dataclass(frozen=True)
class ServerInfo:
    """What a server reports about itself. The field names are keys of `ab --json`."""

    build: str
    model: str
    vocabulary: int | None
    emulated: bool | None


class Client:
    """Connects directly, since an HTTP proxy would be timed too."""

    def __init__(self, url: str, api_key: str | None, timeout: float) -> None:
        try:
            parts = urlsplit(url)
            self.host, self._port = parts.hostname or "", parts.port
        except ValueError as error:
            raise HeadraceError(f"{url!r} is not a URL: {error}") from None
        if not self.host or parts.username:
            raise HeadraceError("a server's URL is like http://127.0.0.1:8080; give a key with --api-key")
        self.url, self._root = url, parts.path.rstrip("/").removesuffix("/v1")
        self._connection = HTTPSConnection if parts.scheme == "https" else HTTPConnection
        self._headers = {"Content-Type": "application/json"}
        self._headers |= {"Authorization": f"Bearer {api_key}"} if api_key else {}
        self._timeout, self._native, self._model = timeout, True, "unknown"

    def identify(self) -> ServerInfo:
        props, model, version = (self._get_optional(path) for path in ("/props", "/v1/models", "/version"))
        model = find(model, dict, "data", 0) or {}
        self._model = find(model, str, "id") or find(props, str, "model_alias") or "unknown"
        build = find(props, str, "build_info") or find(version, str, "version") or "unknown"
        return ServerInfo(
            build, self._model, find(model, int, "meta", "n_vocab"), find(props, bool, "emulated")
        )

    def complete(
        self, prompt: str | Sequence[int], count: int, cache: bool, greedy: bool = False
    ) -> Completion:
        """Generates exactly `count` tokens. Timed requests sample, since a greedy loop uses few experts."""
        body = {"prompt": prompt, "cache_prompt": cache, "ignore_eos": True, "top_k": 40, "seed": 1}
        body["temperature"] = 0 if greedy else 1
        if self._native:
            try:
                return self._complete_native(body | {"n_predict": count, "n_probs": TOP_TOKENS * greedy})
            except StatusError as error:
                if error.message.startswith(_NOT_UTF8):
                    return Completion(error.seconds, error.message.removeprefix(_NOT_UTF8), [], 0, count, [])
                if error.status not in (404, 405):
                    raise
                self._native = False
        logprobs = {"logprobs": TOP_TOKENS} if greedy else {}
        return self._complete_openai(body | {"max_tokens": count} | logprobs)

    def abandon(self, prompt: Sequence[int], count: int, seconds: float, *, stream: bool) -> None:
        """Sends a request and disconnects after `seconds`, or at the first line of a stream."""
        body = {"prompt": prompt, "max_tokens": count, "ignore_eos": True, "stream": stream}
        content = json.dumps(body | {"model": self._model}).encode()
        with suppress(OSError, HTTPException), self._connected(seconds) as connection:
            connection.request("POST", self._root + self._route, content, self._headers)
            with connection.getresponse() as response:
                response.readline()

    def refuses(self, prompt: object) -> bool:
        try:
            self.fetch(self._route, {"prompt": prompt, "max_tokens": 1, "model": self._model})
        except StatusError:
            return True
        return False

    def chat(self, body: Json) -> Any:
        return parsed(self.fetch("/v1/chat/completions", {"model": self._model} | body)[0])

    def traffic(self) -> dict[str, int]:
        """A Headrace server's expert bytes transferred and read from disk so far, by their ledger fields."""
        return {_COUNTERS[name]: value for name, value in self.metrics().items() if name in _COUNTERS}

    def metrics(self) -> dict[str, int]:
        """The `headrace:` metrics; none from another server."""
        with suppress(HeadraceError, ValueError, IndexError):
            families = text_string_to_metric_families(self.fetch("/metrics")[0])
            return {f.name: int(f.samples[0].value) for f in families if f.name.startswith("headrace:")}
        return {}

    def fetch(self, path: str, body: Json | None = None) -> tuple[str, float]:
        """GETs `path`, or POSTs `body` to it. Returns the response's text and the seconds that it took."""
        method, content = ("GET", None) if body is None else ("POST", json.dumps(body).encode())
        try:
            with self._connected(self._timeout) as connection:
                start = perf_counter()
                connection.request(method, self._root + path, content, self._headers)
                with connection.getresponse() as response:
                    text, seconds = response.read().decode(errors="replace"), perf_counter() - start
        except (OSError, HTTPException, ValueError) as error:
            raise HeadraceError(f"{self.url}: {path} failed: {one_line(str(error))}") from error
        if response.status != 200:
            raise StatusError(f"{self.url}: {path}", response.status, text, seconds)
        return text, seconds

    @property
    def _route(self) -> str:
        return "/completion" if self._native else "/v1/completions"

    def _connected(self, timeout: float) -> "closing[HTTPConnection]":
        return closing(self._connection(self.host, self._port, timeout=timeout))

    def _complete_native(self, body: Json) -> Completion:
        text, seconds = self.fetch(self._route, body | {"return_tokens": True})
        reply = parsed(text)
        top_tokens = find(reply, list, "completion_probabilities", 0, "top_logprobs") or []
        return Completion(
            seconds,
            self._require(reply, str, "content"),
            find(reply, list, "tokens") or [],
            find(reply, int, "timings", "cache_n") or 0,
            find(reply, int, "tokens_predicted") or self._require(reply, int, "timings", "predicted_n"),
            [find(entry, str, "token") for entry in top_tokens],
        )

    def _complete_openai(self, body: Json) -> Completion:
        text, seconds = self.fetch(self._route, body | {"model": self._model})
        reply = parsed(text)
        return Completion(
            seconds,
            self._require(reply, str, "choices", 0, "text"),
            [],
            find(reply, int, "usage", "prompt_tokens_details", "cached_tokens") or 0,
            self._require(reply, int, "usage", "completion_tokens"),
            list(find(reply, dict, "choices", 0, "logprobs", "top_logprobs", 0) or {}),
        )

    def _get_optional(self, path: str) -> Any:
        with suppress(StatusError):  # few servers have all of these routes
            return parsed(self.fetch(path)[0])

    def _require(self, reply: Any, kind: type, *path: str | int) -> Any:
        if (value := find(reply, kind, *path)) is None:
            raise HeadraceError(f"{self.url} gave a completion with no {'.'.join(map(str, path))}")
        return value


def find(value: Any, kind: type, *path: str | int) -> Any:
    """Returns what is at `path` in parsed JSON, or None if it is missing or of another type."""
    try:
        for key in path:
            value = value[key]
    except (LookupError, TypeError):
        return None
    return value if isinstance(value, kind) else None


def parsed(text: str) -> Any:
    """Parses JSON, or returns None."""
    with suppress(ValueError):
        return from_json(text)


def run_workload(
    client: Client, workload: Workload, rng: random.Random, vocabulary: int
) -> Iterator[Completion]:
    """Yields the completions of the timed requests. A server that skips any of the work is an error."""

    def draw(count: int) -> list[int]:
        return random_runs(rng, vocabulary, count)

    history: list[int] = []
    for request in (Workload(workload.depth, 0, 0),) * bool(workload.depth) + workload.requests:
        sent, count = len(history), max(1, request.generated)
        history += draw(max(1, request.prompt))
        if not sent and (workload.depth or workload.turns):
            # The next request has the cache on, and must not find an earlier run in it.
            history[:SALT_TOKENS] = random.choices(range(vocabulary), k=min(SALT_TOKENS, len(history)))
        reply = client.complete(history, count, cache=sent > 0)
        if reply.cached > sent:
            raise HeadraceError(f"{client.url} reused {reply.cached - sent} new tokens; turn its cache off")
        if reply.generated != count:
            advice = "it must honor ignore_eos, and have room in its context"
            raise HeadraceError(f"{client.url} generated {reply.generated} tokens of {count}; {advice}")
        filler = draw(request.generated)  # drawn even if unused, so that every server gets the same ids next
        history += reply.ids if len(reply.ids) == request.generated else filler
        if sent or not workload.depth:
            yield reply


def greedy_probe(client: Client, prompt: str | list[int] = PROBE, count: int = PROBE_TOKENS) -> Completion:
    return client.complete(prompt, count, cache=False, greedy=True)
