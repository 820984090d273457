"""The HTTP client of the decode server, a stock llama-server."""

import os
import time
from dataclasses import dataclass
from typing import Any

import httpx

from headrace.errors import HeadraceError

Json = dict[str, Any]

CONNECT_SECONDS = 5
TIMEOUT_SECONDS = 600  # it answers between batches, and a restore may be of many gigabytes
POLL_SECONDS = 0.2
MEDIA_MARKER = "<__media"  # its template puts this in the place of an image


@dataclass(frozen=True)
class ServerInfo:
    slots: int
    context: int  # of a slot
    model: str
    build: str
    run: object  # differs after a restart, in the builds that draw their media marker at random
    adapters: object  # their scales can be changed while it runs
    outages: int  # so far; each may have been a restart


class DecodeClient:
    def __init__(self, url: str, key: str | None = None) -> None:
        self.url, self._key = url, key
        self._client = httpx.Client(**client_options(url, key, TIMEOUT_SECONDS))
        self._outages = 0

    def streaming_client(self) -> httpx.AsyncClient:
        """Returns a client with no timeout, since a reply may take any time."""
        return httpx.AsyncClient(**client_options(self.url, self._key, None))

    def check(self) -> None:
        """Raises for a wrong address or key, without waiting for the server's model to load."""
        if not self._is_loading():
            self.info()

    def wait_until_loaded(self) -> None:
        while self._is_loading():
            time.sleep(POLL_SECONDS)

    def info(self) -> ServerInfo:
        match self._call("/props"):
            case {
                "total_slots": int(slots),
                "default_generation_settings": {"n_ctx": int(context)},
                "model_path": str(model),
                "build_info": str(build),
                **rest,
            } if slots > 0:
                run, adapters = rest.get("media_marker"), self._send("/lora-adapters").content
                return ServerInfo(slots, context, model, build, run, adapters, self._outages)
        raise HeadraceError(f"the server at {self.url} is not a llama-server with one model")

    def tokenize(self, text: str | list[int | str], add_special: bool = True) -> list[int]:
        return list(self._call("/tokenize", {"content": text, "add_special": add_special})["tokens"])

    def prompt_tokens(self, body: Json, chat: bool) -> list[int]:
        """Returns the tokens that the server will make of a request."""
        prompt = self._call("/apply-template", body)["prompt"] if chat else body.get("prompt")
        if isinstance(prompt, list) and len(prompt) == 1 and isinstance(prompt[0], list | str):
            prompt = prompt[0]
        parts: list[Any] = prompt if isinstance(prompt, list) else [prompt]
        kinds = set(map(type, parts))
        if not kinds or not kinds <= {int, str} or (kinds == {str} and len(parts) > 1):
            raise HeadraceError("the request does not have exactly one prompt of text")
        if body.get("lora") or any(isinstance(part, str) and MEDIA_MARKER in part for part in parts):
            raise HeadraceError("the request has an image or an adapter")
        return self.tokenize(parts) if str in kinds else parts

    def prefill(self, slot: int, tokens: list[int]) -> Json:
        """Makes a slot hold just these tokens. Returns the timings."""
        # It must generate a token, and fails on a part of a character.
        sampling = {"n_predict": 1, "temperature": 0, "logit_bias": [[tokens[-1], 1e4]]}
        body = {"prompt": tokens, "id_slot": slot, "cache_prompt": False, **sampling}
        return dict(self._call("/completion", body)["timings"])

    def slot_action(self, slot: int, action: str, filename: str) -> None:
        self._call(f"/slots/{slot}?action={action}", {"filename": filename})

    def record_outage(self, error: Exception) -> str:
        """Counts an outage, and returns its message."""
        self._outages += 1
        return f"cannot reach the decode server at {self.url}: {str(error) or type(error).__name__}"

    def _is_loading(self) -> bool:
        return self._send("/health").status_code == httpx.codes.SERVICE_UNAVAILABLE

    def _call(self, route: str, body: Json | None = None) -> Json:
        response = self._send(route, body)
        try:
            fields = dict(response.json())
            if response.is_success:
                return fields
            reason = fields["error"]["message"]
        except (ValueError, TypeError, KeyError):
            reason = f"status {response.status_code}, and not in llama-server's format"
        raise HeadraceError(f"the decode server at {self.url} answered {route} with: {reason}")

    def _send(self, route: str, body: Json | None = None) -> httpx.Response:
        try:
            return self._client.request("GET" if body is None else "POST", route, json=body)
        except httpx.HTTPError as error:
            raise HeadraceError(self.record_outage(error)) from error


def client_options(url: str, secret: str | None, timeout: float | None) -> dict[str, Any]:
    """Returns httpx's options for the decode server or the receiver. `timeout` is for each read or write."""
    return {
        "base_url": _base_url(url),
        "headers": {} if secret is None else {b"Authorization": authorization(secret)},
        "limits": httpx.Limits(max_keepalive_connections=0),  # an idle one may close just as it is reused
        "timeout": httpx.Timeout(timeout, connect=CONNECT_SECONDS),
        "trust_env": False,
    }


def authorization(secret: str) -> bytes:
    if not secret or not secret.isprintable() or secret != secret.strip():
        raise HeadraceError("a token or key cannot be empty, unprintable, or begin or end with a space")
    return b"Bearer " + os.fsencode(secret)


def _base_url(text: str) -> httpx.URL:
    """Parses a server's address, which users often give as OpenAI's clients take it, ending in /v1."""
    try:
        url = httpx.URL(text.rstrip("/").removesuffix("/v1"))
    except httpx.InvalidURL:
        url = httpx.URL()
    if url.scheme not in ("http", "https") or not url.host or (url.port or 0) >= 1 << 16:
        raise HeadraceError(f"{text!r} is not an address like http://host:8080")
    return url
