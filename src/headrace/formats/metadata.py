"""Typed access to the keys of a GGUF file or a config.json."""

import reprlib
from collections.abc import Iterator, Mapping
from enum import Enum
from pathlib import Path
from typing import Final, TypeVar

import numpy as np

from headrace.errors import ModelError

_Value = TypeVar("_Value")
_Default = TypeVar("_Default")


class _Required(Enum):
    REQUIRED = "required"


REQUIRED: Final = _Required.REQUIRED


class Metadata:
    """Raises, naming the file and key, if a value has another type or a required key is missing."""

    def __init__(self, path: Path, values: Mapping[str, object]) -> None:
        self.path = path
        self._values = values

    def __contains__(self, key: object) -> bool:
        return key in self._values

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def raw(self, key: str) -> object:
        """Returns a Python scalar, a numpy array of numbers, or a list of strings or of arrays."""
        if key not in self._values:
            raise ModelError(f"{self.path} lacks the key {key}")
        return self._values[key]

    def integer(self, key: str, default: _Default | _Required = REQUIRED) -> int | _Default:
        return self._typed(key, default, int, "an integer")

    def real(self, key: str, default: _Default | _Required = REQUIRED) -> float | _Default:
        if type(value := self._values.get(key)) is int:
            return float(value)
        return self._typed(key, default, float, "a number")

    def text(self, key: str, default: _Default | _Required = REQUIRED) -> str | _Default:
        return self._typed(key, default, str, "a string")

    def flag(self, key: str, default: _Default | _Required = REQUIRED) -> bool | _Default:
        if type(value := self._values.get(key)) is int and value in (0, 1):
            return bool(value)
        return self._typed(key, default, bool, "true or false")

    def texts(self, key: str, default: _Default | _Required = REQUIRED) -> list[str] | _Default:
        value = self._values.get(key)
        if isinstance(value, list) and value and not isinstance(value[0], str):
            raise self._mistyped(key, "a list of strings")
        return self._typed(key, default, list, "a list of strings")

    def numbers(self, key: str, default: _Default | _Required = REQUIRED) -> np.ndarray | _Default:
        return self._typed(key, default, np.ndarray, "a list of numbers")

    def _typed(
        self, key: str, default: _Default | _Required, kind: type[_Value], described: str
    ) -> _Value | _Default:
        if key not in self._values and default is not REQUIRED:
            return default
        value = self.raw(key)
        if type(value) is not kind:  # exact, since a bool is an int too
            raise self._mistyped(key, described)
        return value

    def _mistyped(self, key: str, described: str) -> ModelError:
        return ModelError(f"{self.path}: {key} should be {described}, not {reprlib.repr(self._values[key])}")
