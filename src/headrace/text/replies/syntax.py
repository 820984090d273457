"""The terms in which a format is declared. The parser and the grammar are two readings of them."""

import re
from dataclasses import dataclass
from enum import Enum, auto

_ATOM = re.compile(r"(<[^<>\s]+>|\[/?[A-Z_]+\]|\s)")

GEMMA_QUOTE = '<|"|>'
DSML = "｜DSML｜"  # noqa: RUF001 (a token that is only part of a tag)


class Field(Enum):
    NAME = auto()
    NUMBERED_NAME = auto()  # functions.NAME:0, which is also the call's id
    ID = auto()
    JSON = auto()  # the arguments, as an object
    GEMMA = auto()  # the same, with bare keys, and raw strings between GEMMA_QUOTEs


@dataclass(frozen=True)
class Envelope:
    """One JSON object that holds the name, the arguments under `key`, and perhaps an id."""

    key: str = "arguments"
    identified: bool = False  # whether the template writes the id


@dataclass(frozen=True)
class Tags:
    """Arguments as raw text, each `opening` KEY `middle` VALUE `closing`, and then `end`."""

    opening: str
    middle: str
    closing: str
    end: str
    padding: str = ""  # on each side of a value
    json_middle: str = ""  # if the format tells values apart: what stands for `middle` before all but strings


@dataclass(frozen=True)
class Maybe:
    marker: str
    field: Field


Element = str | Field | Envelope | Tags | Maybe


@dataclass(frozen=True)
class Calls:
    """Strings are as the template writes them, but any white space will do for theirs."""

    call: tuple[Element, ...]
    opening: str = ""
    between: str = ""
    closing: str = ""
    aliases: tuple[str, ...] = ()  # other spellings of the marker that `opening` starts with
    bare: tuple[str, ...] = ()  # how a call starts where no marker announces it
    dividers: tuple[str, ...] = ()  # markers that say nothing, but that a bare call may follow
    parallel: bool = True

    @property
    def starts(self) -> tuple[str, ...]:
        """What one call starts with."""
        first = self.call[0]
        return (words(first)[0],) if isinstance(first, str) else self.bare or ("{",)

    @property
    def triggers(self) -> tuple[str, ...]:
        """What announces calls in the midst of text."""
        if self.opening:
            return (words(self.opening)[0], *self.aliases)
        return () if self.bare else self.starts


@dataclass(frozen=True)
class Thinking:
    opening: str
    closing: str

    def is_open(self, prompt: str) -> bool:
        return prompt.rstrip().endswith(self.opening)

    def is_over(self, prompt: str) -> bool:
        return prompt.rstrip().endswith(self.closing)


def atoms(literal: str) -> list[str]:
    """Its markers, its white space, and what lies between them."""
    return [atom for atom in _ATOM.split(literal) if atom]


def words(literal: str) -> list[str]:
    return [atom for atom in atoms(literal) if not atom.isspace()]
