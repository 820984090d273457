"""The llama-server that decodes, as far as a hand-over talks to it."""

import os
import time
from dataclasses import dataclass
from typing import Any

import httpx

from headrace.errors import HeadraceError

Json = dict[str, Any]

PATIENCE = 600  # seconds; it answers between batches, and a restore may be of many gigabytes
POLL_SECONDS = 0.2
MEDIA_MARKER = "<__media"  # which its template puts in the place of an image


@dataclass(frozen=True)
class Description:
    slots: int
    context: int  # of a slot
    model: str
    build: str
    run: object  # differs after a restart, in the builds that draw their media marker at random
    adapters: object  # their scales can be changed while it runs
    outages: int  # so far. Each may have been a restart


class DecodeClient:
    def __init__(self, url: str, key: str | None = None) -> None:
        self.url, self._key = url, key
        self._client = httpx.Client(**client_options(url, key, PATIENCE))
        self._outages = 0

    def client_for_replies(self) -> httpx.AsyncClient:
        """A reply may take any time."""
        return httpx.AsyncClient(**client_options(self.url, self._key, None))

    def check(self) -> None:
        """Shows a wrong address or key, without waiting for a model to load."""
        if not self._is_loading():
            self.describe()

    def wait(self) -> None:
        while self._is_loading():
            time.sleep(POLL_SECONDS)

    def describe(self) -> Description:
        match self._ask("/props"):
            case {
                "total_slots": int(slots),
                "default_generation_settings": {"n_ctx": int(context)},
                "model_path": str(model),
                "build_info": str(build),
                **rest,
            } if slots > 0:
                run, adapters = rest.get("media_marker"), self._send("/lora-adapters").content
                return Description(slots, context, model, build, run, adapters, self._outages)
        raise HeadraceError(f"what answers at {self.url} is not a llama-server with one model")

    def tokenize(self, text: str | list[int | str], add_special: bool = True) -> list[int]:
        return list(self._ask("/tokenize", {"content": text, "add_special": add_special})["tokens"])

    def prompt_of(self, body: Json, chat: bool) -> list[int]:
        """The tokens that it will make of a request."""
        prompt = self._ask("/apply-template", body)["prompt"] if chat else body.get("prompt")
        if isinstance(prompt, list) and len(prompt) == 1 and isinstance(prompt[0], list | str):
            prompt = prompt[0]
        parts: list[Any] = prompt if isinstance(prompt, list) else [prompt]
        kinds = set(map(type, parts))
        if not kinds or not kinds <= {int, str} or (kinds == {str} and len(parts) > 1):
            raise HeadraceError("the request does not have exactly one prompt of text")
        if body.get("lora") or any(isinstance(part, str) and MEDIA_MARKER in part for part in parts):
            raise HeadraceError("the request has an image or an adapter")
        return self.tokenize(parts) if str in kinds else parts

    def read(self, slot: int, tokens: list[int]) -> Json:
        """Makes a slot hold just these. Returns the timings."""
        # It must write one, and fails on a part of a character.
        writing = {"n_predict": 1, "temperature": 0, "logit_bias": [[tokens[-1], 1e4]]}
        body = {"prompt": tokens, "id_slot": slot, "cache_prompt": False, **writing}
        return dict(self._ask("/completion", body)["timings"])

    def act(self, slot: int, action: str, name: str) -> None:
        self._ask(f"/slots/{slot}?action={action}", {"filename": name})

    def _is_loading(self) -> bool:
        return self._send("/health").status_code == httpx.codes.SERVICE_UNAVAILABLE

    def _ask(self, route: str, body: Json | None = None) -> Json:
        reply = self._send(route, body)
        try:
            answer = dict(reply.json())
            if reply.is_success:
                return answer
            reason = answer["error"]["message"]
        except (ValueError, TypeError, KeyError):
            reason = f"status {reply.status_code}, and not in llama-server's way"
        raise HeadraceError(f"the decoder at {self.url} answered {route} with: {reason}")

    def _send(self, route: str, body: Json | None = None) -> httpx.Response:
        try:
            return self._client.request("GET" if body is None else "POST", route, json=body)
        except httpx.HTTPError as error:
            raise HeadraceError(self.unreachable(error)) from error

    def unreachable(self, error: Exception) -> str:
        """Counts an outage, and puts it in words."""
        self._outages += 1
        return f"cannot reach the decoder at {self.url}: {str(error) or type(error).__name__}"


# MERGED: How the decoder and the receiver are reached.
CONNECT_SECONDS = 5


def client_options(url: str, secret: str | None, seconds: float | None) -> dict[str, Any]:
    """For httpx. It connects directly, and waits `seconds` for each part of a reply."""
    return {
        "base_url": _root(url),
        "headers": {} if secret is None else {b"Authorization": authorization(secret)},
        "limits": httpx.Limits(max_keepalive_connections=0),  # an idle one may close just as it is reused
        "timeout": httpx.Timeout(seconds, connect=CONNECT_SECONDS),
        "trust_env": False,
    }


def authorization(secret: str) -> bytes:
    if not secret or not secret.isprintable() or secret != secret.strip():
        raise HeadraceError("a token or key cannot be empty, unprintable, or begin or end with a space")
    return b"Bearer " + os.fsencode(secret)


def _root(text: str) -> httpx.URL:
    """People know a server by the address that OpenAI's clients take, which ends in /v1."""
    try:
        url = httpx.URL(text.rstrip("/").removesuffix("/v1"))
    except httpx.InvalidURL:
        url = httpx.URL()
    if url.scheme not in ("http", "https") or not url.host or (url.port or 0) >= 1 << 16:
        raise HeadraceError(f"{text!r} is not an address like http://host:8080")
    return url
