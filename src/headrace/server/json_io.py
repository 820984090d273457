"""JSON in and out, for every dialect."""

import codecs
import reprlib
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import Annotated, Any, TypeVar

import pydantic
import pydantic_core
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from headrace import limits
from headrace.errors import HeadraceError
from headrace.limits import LimitError
from headrace.server.admission import admitted, in_thread
from headrace.sizes import KIB

_PARSED_INLINE = 16 * KIB  # sooner than a thread would wake

Json = dict[str, Any]

_Body = TypeVar("_Body", bound=pydantic.BaseModel)
_Item = TypeVar("_Item")

Items = Annotated[list[_Item], pydantic.Field(fail_fast=True)]
"""For every list in a body. A plain one makes an error for each bad item, and there may be millions."""


@asynccontextmanager
async def preparing(http: Request, shape: type[_Body]) -> AsyncIterator[_Body]:
    """Gives the body. Few requests are inside at once, so turn it into a prompt here, and answer outside."""
    async with admitted(http) as data:
        small = len(data) <= _PARSED_INLINE
        yield _parse(data, shape) if small else await in_thread(lambda: _parse(data, shape))


async def read_body(http: Request, shape: type[_Body]) -> _Body:
    async with preparing(http, shape) as body:
        return body


def _parse(data: bytes, shape: type[_Body]) -> _Body:
    """The body is JSON whatever its content type says. A field that is null counts as left out."""
    tally = Tally()
    try:
        fields = tally.read_body(data.removeprefix(codecs.BOM_UTF8))
    except ValueError as error:
        raise HeadraceError(f"the request's body is not valid JSON: {error}") from error
    if not isinstance(fields, dict):
        raise HeadraceError(f"the request's body must be a JSON object, not {reprlib.repr(fields)}")
    try:
        return shape.model_validate(without_nulls(fields), context=tally)
    except pydantic.ValidationError as error:
        raise HeadraceError(_reason(error.errors()[0])) from error


def _reason(fault: pydantic_core.ErrorDetails) -> str:
    path = ".".join(str(step) for step in fault["loc"] if step not in ("int", "str"))  # arms of a union
    if fault["type"] in ("too_long", "string_too_long"):
        what = "entries" if fault["type"] == "too_long" else "characters"
        return str(LimitError(path, fault["ctx"]["max_length"], what))
    given = "" if fault["type"] == "missing" else f", not {reprlib.repr(fault['input'])}"
    return f"{path}: {fault['msg'].removeprefix('Value error, ')}{given}"


def without_nulls(fields: Json) -> Json:
    return {name: value for name, value in fields.items() if value is not None}


def post(path: str, answer: Callable[[Request], Awaitable[Response]]) -> Route:
    return Route(path, answer, methods=["POST"])


def json_response(content: object, status: int = 200) -> Response:
    return Response(pydantic_core.to_json(content), status, media_type="application/json; charset=utf-8")


# MERGED: Counts what a body holds. Its size says little: three bytes of JSON can become a kilobyte of objects.
_TOKEN_FIELDS = ("prompt", "content", "tokens")  # lists of ids, which have their own limits
_VALUES = "JSON values in one request"


class Tally:
    """For one request. Validators get it as pydantic's context. Bad JSON raises ValueError."""

    def __init__(self) -> None:
        self._values = limits.Budget(limits.JSON_VALUES, _VALUES)
        self._objects = limits.Budget(limits.CHAT_OBJECTS, "messages, content blocks, calls and tools")

    def read_body(self, data: bytes) -> object:
        _check_unparsed("the request's body", data)
        body = pydantic_core.from_json(data, allow_inf_nan=False)
        if isinstance(body, dict):
            self._values.spend("the request's body", len(body))
            for name, value in body.items():
                if name not in _TOKEN_FIELDS and isinstance(value, dict | list):
                    self._count_members(name if name.isidentifier() else reprlib.repr(name), value)
        return body

    def read_string(self, field: str, text: str) -> object:
        """For JSON that the body holds in a string."""
        _check_unparsed(field, data := text.encode())
        self._count_members(field, value := pydantic_core.from_json(data))
        return value

    def count_object(self) -> None:
        self._objects.spend("the request's body", 1)

    def _count_members(self, field: str, value: object) -> None:
        level, depth = [value], 1
        while containers := [each for each in level if isinstance(each, (dict, list))]:
            depth += 1
            weight = 1 + depth // limits.JSON_LEVELS_PER_VALUE
            self._values.spend(field, weight * sum(map(len, containers)))
            level = [
                one for each in containers for one in (each.values() if isinstance(each, dict) else each)
            ]


def _check_unparsed(field: str, data: bytes) -> None:
    """Refuses JSON with so many strings or brackets that parsing it would be the harm."""
    if len(data) <= limits.JSON_VALUES:
        return
    unescaped = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    strings = unescaped.count(b'"') // 2
    limits.check(field, strings // 2, limits.JSON_VALUES, _VALUES)  # up to half are keys
    outside = b"".join(unescaped.split(b'"')[::2])
    limits.check(field, outside.count(b"[") + outside.count(b"{") - 1, limits.JSON_VALUES, _VALUES)
