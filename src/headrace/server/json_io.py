"""Parses JSON request bodies within the limits, and makes JSON responses."""

import codecs
import re
import reprlib
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import partial
from typing import Annotated, Any, TypeVar

import pydantic
import pydantic_core
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from headrace import limits
from headrace.errors import HeadraceError
from headrace.server.admission import Admission, in_thread
from headrace.sizes import KIB

_INLINE_PARSE_BYTES = 16 * KIB  # parsed sooner than a thread would wake
_TOKEN_FIELDS = ("prompt", "content", "tokens")  # lists of ids, which have their own limits
_VALUES = "JSON values in one request"
# JavaScript clients cut strings anywhere, even between the halves of a pair.
_LONE_SURROGATE = re.compile(rb"(?i)\\ud(?:[89ab]..(?!\\ud[c-f])|(?<!\\ud[89ab]..\\ud)[c-f]..)")

_Body = TypeVar("_Body", bound=pydantic.BaseModel)
_Item = TypeVar("_Item")

Json = dict[str, Any]
# For every list in a body. A plain list makes an error for each bad item, and there may be millions.
Items = Annotated[list[_Item], pydantic.Field(fail_fast=True)]


def post(path: str, handler: Callable[[Request], Awaitable[Response]]) -> Route:
    return Route(path, handler, methods=["POST"])


def json_response(content: object, status: int = 200) -> Response:
    return Response(pydantic_core.to_json(content), status, media_type="application/json; charset=utf-8")


@asynccontextmanager
async def parsed_body(http: Request, body_type: type[_Body], *, images: bool = False) -> AsyncIterator[_Body]:
    """Yields the validated body. Few requests are admitted at once: tokenize inside, and respond outside."""
    async with Admission.body(http) as data:
        parse = partial(_parse, data, body_type, JsonBudget(images=images))
        body = parse() if len(data) <= _INLINE_PARSE_BYTES else await in_thread(parse)
        http.state.body = body  # for a route whose errors depend on it
        yield body


async def read_body(http: Request, body_type: type[_Body]) -> _Body:
    async with parsed_body(http, body_type) as body:
        return body


def without_nulls(fields: Json) -> Json:
    return {name: value for name, value in fields.items() if value is not None}


def _parse(data: bytes, body_type: type[_Body], budget: "JsonBudget") -> _Body:
    """Parses the body as JSON whatever its content type says. A null field counts as absent."""
    try:
        fields = budget.parse_body(data.removeprefix(codecs.BOM_UTF8))
    except ValueError as error:
        raise HeadraceError(f"the request's body is not valid JSON: {error}") from error
    if not isinstance(fields, dict):
        raise HeadraceError(f"the request's body must be a JSON object, not {reprlib.repr(fields)}")
    return validate(fields, body_type, budget)


def validate(fields: Json, body_type: type[_Body], budget: "JsonBudget") -> _Body:
    try:
        return body_type.model_validate(without_nulls(fields), context=budget)
    except pydantic.ValidationError as error:
        raise HeadraceError(_message(error.errors()[0])) from error


def _message(error: pydantic_core.ErrorDetails) -> str:
    path = ".".join(str(step) for step in error["loc"] if step not in ("int", "str"))  # members of a union
    if error["type"] in ("too_long", "string_too_long"):
        unit = "entries" if error["type"] == "too_long" else "characters"
        return str(limits.LimitError(path, error["ctx"]["max_length"], unit))
    given = "" if error["type"] == "missing" else f", not {reprlib.repr(error['input'])}"
    return f"{path}: {error['msg'].removeprefix('Value error, ')}{given}"


class JsonBudget:
    """Counts the values in one request, since three bytes of JSON can become a kilobyte of objects.

    Validators get it as pydantic's context. Invalid JSON raises ValueError.
    """

    def __init__(self, *, images: bool = False) -> None:
        self.images = images  # whether a chat's are kept
        self._values = limits.Budget(limits.JSON_VALUES, _VALUES)
        self.objects = limits.Budget(limits.CHAT_OBJECTS, "messages, content blocks, calls and tools")

    def parse_body(self, data: bytes) -> object:
        _check_before_parsing("the request's body", data)
        body = _from_json(data)
        if isinstance(body, dict):
            self._values.spend("the request's body", len(body))
            for name, value in body.items():
                if name not in _TOKEN_FIELDS and isinstance(value, dict | list):
                    self._count_members(name if name.isidentifier() else reprlib.repr(name), value)
        return body

    def parse_string(self, field: str, text: str) -> object:
        """Parses JSON that the body holds in a string."""
        _check_before_parsing(field, data := text.encode())
        self._count_members(field, value := _from_json(data))
        return value

    def _count_members(self, field: str, value: object) -> None:
        level, depth = [value], 1
        while nodes := [node for node in level if isinstance(node, (dict, list))]:
            depth += 1
            weight = 1 + depth // limits.JSON_LEVELS_PER_VALUE
            self._values.spend(field, weight * sum(map(len, nodes)))
            level = [child for node in nodes for child in (node.values() if isinstance(node, dict) else node)]


def _from_json(data: bytes) -> object:
    """Reads a lone surrogate as U+FFFD."""
    try:
        return pydantic_core.from_json(data, allow_inf_nan=False)
    except ValueError:
        if not _LONE_SURROGATE.search(data):
            raise
    plain = data.replace(b"\\\\", rb"\u005c")  # so that every backslash starts an escape
    return pydantic_core.from_json(_LONE_SURROGATE.sub(rb"\\ufffd", plain), allow_inf_nan=False)


def _check_before_parsing(field: str, data: bytes) -> None:
    """Refuses JSON with so many strings or brackets that parsing it would already cost too much."""
    if len(data) <= limits.JSON_VALUES:
        return
    unescaped = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    strings = unescaped.count(b'"') // 2
    limits.check(field, strings // 2, limits.JSON_VALUES, _VALUES)  # up to half are keys
    outside = b"".join(unescaped.split(b'"')[::2])
    limits.check(field, len(outside), limits.OUTSIDE_STRINGS_BYTES, "bytes outside strings")
    limits.check(field, outside.count(b"[") + outside.count(b"{") - 1, limits.JSON_VALUES, _VALUES)
