"""Counts what a body holds. Its size says little: three bytes of JSON can become a kilobyte of objects."""

import reprlib

import pydantic_core

from headrace import limits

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
