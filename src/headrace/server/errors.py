"""Turns exceptions into error responses: llama-server's, which also suit OpenAI's clients, or Anthropic's."""

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from headrace.engine.async_engine import UnavailableError
from headrace.errors import ContextError, HeadraceError, WorkerError
from headrace.server.json_io import Json, json_response

_MAX_MESSAGE_LENGTH = 2000
_SHARED_TYPES = {401: "authentication_error", 403: "permission_error", 404: "not_found_error"}
_TYPES = _SHARED_TYPES | {500: "server_error", 501: "not_supported_error", 503: "unavailable_error"}
_ANTHROPIC_TYPES = _SHARED_TYPES | {413: "request_too_large", 500: "api_error", 503: "overloaded_error"}


def error_details(error: Exception) -> Json:
    match error:
        case ContextError(tokens=tokens, context=context):
            counts = {"type": "exceed_context_size_error", "n_prompt_tokens": tokens, "n_ctx": context}
            return {"code": 400, "message": str(error), **counts}
        case HTTPException():
            code, message = error.status_code, error.detail
        case UnavailableError() | WorkerError():
            code, message = 503, str(error)
        case HeadraceError() | ClientDisconnect():
            code, message = 400, str(error)
        case _:
            code, message = 500, str(error)
    if len(message) > _MAX_MESSAGE_LENGTH:  # it may quote the request
        message = f"{message[: _MAX_MESSAGE_LENGTH // 2]} ... {message[-_MAX_MESSAGE_LENGTH // 2 :]}"
    return {"code": code, "message": message, "type": _TYPES.get(code, "invalid_request_error")}


def anthropic_error(error: Exception) -> Json:
    details = error_details(error)
    details["type"] = _ANTHROPIC_TYPES.get(details.pop("code"), "invalid_request_error")
    if isinstance(error, ContextError):  # Claude Code recognizes an overflow by these words
        details["message"] = f"prompt is too long: {error.tokens} tokens > {error.context} maximum; {error}"
    return {"type": "error", "error": details}


def error_response(path: str, error: Exception) -> Response:
    """Makes the response in the format of the API at `path`."""
    details = error_details(error)
    body = anthropic_error(error) if path.startswith("/v1/messages") else {"error": details}
    response = json_response(body, details["code"])
    response.headers.update(error.headers or {} if isinstance(error, HTTPException) else {})
    return response


async def _handle(http: Request, error: Exception) -> Response:
    return error_response(http.scope["path"], error)


HANDLERS = dict.fromkeys((HeadraceError, HTTPException, ClientDisconnect, Exception), _handle)
