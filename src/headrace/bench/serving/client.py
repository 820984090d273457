"""A client for llama-server's /completion, or else OpenAI's completions."""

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
from headrace.bench.workloads import Workload
from headrace.errors import HeadraceError

Json = dict[str, Any]

TOP_TOKENS = 5

_COUNTERS = {"headrace:expert_bytes": "bytes_moved", "headrace:disk_bytes": "disk_bytes"}

# llama-server 9222 does all the work for a reply that is not UTF-8, and then says this.
_NOT_UTF8 = "Failed to parse input at pos 0: "


class RefusedError(HeadraceError):
    def __init__(self, where: str, status: int, body: str, seconds: float) -> None:
        self.status, self.seconds = status, seconds
        self.message: str = find(parsed(body), str, "error", "message") or body
        super().__init__(f"{where} answered {status}: {one_line(self.message[:300])}")


@dataclass(frozen=True)
class Reply:
    seconds: float  # by the client's clock
    text: str
    ids: list[int]  # OpenAI's dialect gives none
    reused: int  # of the prompt's tokens
    written: int
    likeliest: list[str]  # first tokens, if asked for


@dataclass(frozen=True)
class Identity:
    """What a server says of itself."""

    build: str
    model: str
    vocabulary: int | None
    emulated: bool | None


class Client:
    """Connects directly, since a proxy would be timed too."""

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

    def identify(self) -> Identity:
        props, model, version = (self._ask(path) for path in ("/props", "/v1/models", "/version"))
        model = find(model, dict, "data", 0) or {}
        self._model = find(model, str, "id") or find(props, str, "model_alias") or "unknown"
        build = find(props, str, "build_info") or find(version, str, "version") or "unknown"
        return Identity(
            build, self._model, find(model, int, "meta", "n_vocab"), find(props, bool, "emulated")
        )

    def complete(self, prompt: str | Sequence[int], count: int, cache: bool, greedy: bool = False) -> Reply:
        """Exactly `count` tokens. Timed ones are sampled, since a loop over a few experts is too fast."""
        body = {"prompt": prompt, "cache_prompt": cache, "ignore_eos": True, "top_k": 40, "seed": 1}
        body["temperature"] = 0 if greedy else 1
        if self._native:
            try:
                return self._complete_native(body | {"n_predict": count, "n_probs": TOP_TOKENS * greedy})
            except RefusedError as error:
                if error.message.startswith(_NOT_UTF8):
                    return Reply(error.seconds, error.message.removeprefix(_NOT_UTF8), [], 0, count, [])
                if error.status not in (404, 405):
                    raise
                self._native = False
        return self._complete_openai(
            body | {"max_tokens": count} | ({"logprobs": TOP_TOKENS} if greedy else {})
        )

    def abandon(self, prompt: Sequence[int], count: int, seconds: float, *, stream: bool) -> None:
        """Hangs up after so long, or at a stream's first line."""
        body = {
            "prompt": prompt,
            "max_tokens": count,
            "ignore_eos": True,
            "stream": stream,
            "model": self._model,
        }
        with suppress(OSError, HTTPException), self._connected(seconds) as connection:
            connection.request("POST", self._root + self._route, json.dumps(body).encode(), self._headers)
            with connection.getresponse() as response:
                response.readline()

    def refuses(self, prompt: object) -> bool:
        try:
            self.fetch(self._route, {"prompt": prompt, "max_tokens": 1, "model": self._model})
        except RefusedError:
            return True
        return False

    def chat(self, body: Json) -> Any:
        return parsed(self.fetch("/v1/chat/completions", {"model": self._model} | body)[0])

    def traffic(self) -> dict[str, int]:
        """The bytes of experts that a Headrace server has moved and read so far, by their fields in a row."""
        return {_COUNTERS[name]: value for name, value in self.metrics().items() if name in _COUNTERS}

    def metrics(self) -> dict[str, int]:
        """Headrace's own, which other servers lack."""
        with suppress(HeadraceError, ValueError, IndexError):
            families = text_string_to_metric_families(self.fetch("/metrics")[0])
            return {f.name: int(f.samples[0].value) for f in families if f.name.startswith("headrace:")}
        return {}

    def fetch(self, path: str, body: Json | None = None) -> tuple[str, float]:
        """The reply's text, and the seconds that it took."""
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
            raise RefusedError(f"{self.url}: {path}", response.status, text, seconds)
        return text, seconds

    @property
    def _route(self) -> str:
        return "/completion" if self._native else "/v1/completions"

    def _connected(self, timeout: float) -> "closing[HTTPConnection]":
        return closing(self._connection(self.host, self._port, timeout=timeout))

    def _complete_native(self, body: Json) -> Reply:
        text, seconds = self.fetch(self._route, body | {"return_tokens": True})
        reply = parsed(text)
        likeliest = find(reply, list, "completion_probabilities", 0, "top_logprobs") or []
        return Reply(
            seconds,
            self._needed(reply, str, "content"),
            find(reply, list, "tokens") or [],
            find(reply, int, "timings", "cache_n") or 0,
            find(reply, int, "tokens_predicted") or self._needed(reply, int, "timings", "predicted_n"),
            [find(entry, str, "token") for entry in likeliest],
        )

    def _complete_openai(self, body: Json) -> Reply:
        text, seconds = self.fetch(self._route, body | {"model": self._model})
        reply = parsed(text)
        return Reply(
            seconds,
            self._needed(reply, str, "choices", 0, "text"),
            [],
            find(reply, int, "usage", "prompt_tokens_details", "cached_tokens") or 0,
            self._needed(reply, int, "usage", "completion_tokens"),
            list(find(reply, dict, "choices", 0, "logprobs", "top_logprobs", 0) or {}),
        )

    def _ask(self, path: str) -> Any:
        with suppress(RefusedError):  # few servers have all of these routes
            return parsed(self.fetch(path)[0])

    def _needed(self, reply: Any, kind: type, *path: str | int) -> Any:
        if (value := find(reply, kind, *path)) is None:
            raise HeadraceError(f"{self.url} gave a completion with no {'.'.join(map(str, path))}")
        return value


def find(value: Any, kind: type, *path: str | int) -> Any:
    """What is at `path`, if it is there and of that kind."""
    try:
        for key in path:
            value = value[key]
    except (LookupError, TypeError):
        return None
    return value if isinstance(value, kind) else None


def parsed(text: str) -> Any:
    """None if it is not JSON."""
    with suppress(ValueError):
        return from_json(text)


# MERGED: A workload as requests, and the probe of a server's answers.
DEFAULT_VOCABULARY = 32000
SALT = 4  # ids
PROBE = "A mill stands where a river falls. To bring the water to its wheel, the miller first has to"
PROBE_TOKENS = 32


def play(client: Client, workload: Workload, source: random.Random, vocabulary: int) -> Iterator[Reply]:
    """The replies to the timed requests. A server that does less work than it was asked to is an error."""

    def draw(count: int) -> list[int]:
        return source.choices(range(vocabulary), k=count)

    history: list[int] = []
    for step in (Workload(workload.depth, 0, 0),) * bool(workload.depth) + workload.steps:
        held, count = len(history), max(1, step.generated)
        history += draw(max(1, step.prompt))
        if not held and (workload.depth or workload.turns):
            # The next request has the cache on, and must not find an earlier run in it.
            history[:SALT] = random.choices(range(vocabulary), k=min(SALT, len(history)))
        reply = client.complete(history, count, cache=held > 0)
        if reply.reused > held:
            raise HeadraceError(f"{client.url} reused {reply.reused - held} new tokens; turn its cache off")
        if reply.written != count:
            advice = "it must honour ignore_eos, and have room in its context"
            raise HeadraceError(f"{client.url} wrote {reply.written} tokens of {count}; {advice}")
        unseen = draw(step.generated)  # drawn either way, so that every server gets the same ids next
        history += reply.ids if len(reply.ids) == step.generated else unseen
        if held or not workload.depth:
            yield reply


def probe(client: Client, prompt: str | list[int] = PROBE, count: int = PROBE_TOKENS) -> Reply:
    return client.complete(prompt, count, cache=False, greedy=True)
