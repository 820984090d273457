"""Failures on the wire. llama-server's `{"error": {"code", "type", "message"}}` also suits OpenAI's clients;
Anthropic's have an envelope of their own."""

from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from headrace.engine.async_engine import UnavailableError
from headrace.errors import ContextError, HeadraceError
from headrace.server.json_io import json_response

_MESSAGE_LENGTH = 2000
_SHARED_TYPES = {401: "authentication_error", 403: "permission_error", 404: "not_found_error"}
_TYPES = _SHARED_TYPES | {500: "server_error", 503: "unavailable_error"}
_ANTHROPIC_TYPES = _SHARED_TYPES | {413: "request_too_large", 500: "api_error", 503: "overloaded_error"}


def describe(error: Exception) -> dict[str, Any]:
    match error:
        case ContextError(tokens=tokens, context=context):
            counts = {"type": "exceed_context_size_error", "n_prompt_tokens": tokens, "n_ctx": context}
            return {"code": 400, "message": str(error), **counts}
        case HTTPException():
            code, message = error.status_code, error.detail
        case UnavailableError():
            code, message = 503, str(error)
        case HeadraceError() | ClientDisconnect():
            code, message = 400, str(error)
        case _:
            code, message = 500, str(error)
    if len(message) > _MESSAGE_LENGTH:  # it may quote the request
        message = f"{message[: _MESSAGE_LENGTH // 2]} ... {message[-_MESSAGE_LENGTH // 2 :]}"
    return {"code": code, "message": message, "type": _TYPES.get(code, "invalid_request_error")}


def for_anthropic(error: Exception) -> dict[str, Any]:
    description = describe(error)
    description["type"] = _ANTHROPIC_TYPES.get(description.pop("code"), "invalid_request_error")
    if isinstance(error, ContextError):  # Claude Code knows an overflow by these words
        description["message"] = (
            f"prompt is too long: {error.tokens} tokens > {error.context} maximum; {error}"
        )
    return {"type": "error", "error": description}


def failure(path: str, error: Exception) -> Response:
    """In the dialect that is spoken at `path`."""
    description = describe(error)
    body = for_anthropic(error) if path.startswith("/v1/messages") else {"error": description}
    response = json_response(body, description["code"])
    response.headers.update(error.headers or {} if isinstance(error, HTTPException) else {})
    return response


async def _respond(request: Request, error: Exception) -> Response:
    return failure(request.scope["path"], error)


HANDLERS = dict.fromkeys((HeadraceError, HTTPException, ClientDisconnect, Exception), _respond)
