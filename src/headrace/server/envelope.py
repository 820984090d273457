"""Failures as llama-server words them: `{"error": {"code", "type", "message"}}`."""

from typing import Any

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from headrace.engine.scheduler import UnavailableError
from headrace.errors import ContextError, HeadraceError
from headrace.server.wire import json_response

_TYPES = {404: "not_found_error", 500: "server_error", 503: "unavailable_error"}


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
    return {"code": code, "message": message, "type": _TYPES.get(code, "invalid_request_error")}


def install(app: FastAPI) -> None:
    async def respond(request: Request, error: Exception) -> Response:
        description = describe(error)
        return json_response({"error": description}, description["code"])

    for kind in (HeadraceError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, respond)
