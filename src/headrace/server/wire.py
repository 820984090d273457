"""JSON in and out, for every dialect."""

import codecs
import reprlib
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import pydantic
import pydantic_core
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from headrace.errors import HeadraceError
from headrace.sizes import MIB, format_size

BODY_LIMIT = 8 * MIB

Json = dict[str, Any]

_Body = TypeVar("_Body", bound=pydantic.BaseModel)


async def read_body(http: Request, shape: type[_Body]) -> _Body:
    """The body is JSON whatever its content type says. A field that is null counts as left out."""
    body = bytearray()
    async for chunk in http.stream():
        body += chunk
        if len(body) > BODY_LIMIT:
            raise HTTPException(413, f"the request's body is larger than {format_size(BODY_LIMIT)}")
    try:
        fields = pydantic_core.from_json(body.removeprefix(codecs.BOM_UTF8), allow_inf_nan=False)
    except ValueError as error:
        raise HeadraceError(f"the request's body is not valid JSON: {error}") from error
    if not isinstance(fields, dict):
        raise HeadraceError(f"the request's body must be a JSON object, not {reprlib.repr(fields)}")
    try:
        return shape.model_validate(without_nulls(fields))
    except pydantic.ValidationError as error:
        fault = error.errors()[0]
        given = "" if fault["type"] == "missing" else f", not {reprlib.repr(fault['input'])}"
        path = ".".join(str(step) for step in fault["loc"] if step not in ("int", "str"))  # arms of a union
        raise HeadraceError(f"{path}: {fault['msg'].removeprefix('Value error, ')}{given}") from error


def without_nulls(fields: Json) -> Json:
    return {name: value for name, value in fields.items() if value is not None}


def post(path: str, answer: Callable[[Request], Awaitable[Response]]) -> Route:
    return Route(path, answer, methods=["POST"])


def json_response(content: object, status: int = 200) -> Response:
    return Response(pydantic_core.to_json(content), status, media_type="application/json; charset=utf-8")
