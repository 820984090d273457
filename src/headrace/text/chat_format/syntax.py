"""Describes how a model writes its replies, for both the parser and the grammar.

Strings are as the chat template writes them. The parser takes them as words, any of which may be missing.
"""

import re
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property, lru_cache

GEMMA_QUOTE = '<|"|>'
CDATA = "<![CDATA[", "]]>"

TAG_PREFIX = r"\]<\]\w+\[>\["  # matches the token that MiniMax-M3 puts before each tag

_WORD = re.compile(
    rf"""(?:{TAG_PREFIX})?
        (?: <\|"\|>
          | <\|(?:open|close)\|>[^<"]*(?:<\|sep\|>)?  # Kimi-K3's tags have tokens for brackets
          | <[^<>"\n]*>? )
      | \[/?[A-Z][A-Z_ ]+\] | ```\w* | \w[\w:.=]* | >+ | \s+ | .""",
    re.VERBOSE,
)


def pieces(literal: str) -> list[str]:
    """Splits a literal into markers, other words, punctuation and runs of whitespace."""
    return _WORD.findall(literal)


@lru_cache(256)
def words(literal: str) -> tuple[str, ...]:
    return tuple(piece for piece in pieces(literal) if not piece.isspace())


def is_marker(word: str) -> bool:
    """Whether `word` is a tag or the start of one, which prose hardly ever has."""
    return len(word) > 2 and word[0] in "<[]"


def markers(literal: str) -> tuple[str, ...]:
    return tuple(filter(is_marker, words(literal)))


class Field(Enum):
    NAME = auto()
    NUMBERED_NAME = auto()  # functions.NAME:0, which is also the call's id
    ID = auto()
    INDEX = auto()  # the call's position
    JSON = auto()  # the arguments, as an object
    GEMMA = auto()  # the same, with bare keys, and raw strings between GEMMA_QUOTEs
    PYTHON = auto()  # (key="value", ...)


@dataclass(frozen=True)
class JsonCall:
    """One JSON object for the whole call. With no `members`, the name is the key of the arguments."""

    members: tuple[tuple[str, Field], ...] = (("name", Field.NAME), ("arguments", Field.JSON))
    space: str = " "  # after a colon or comma


@dataclass(frozen=True)
class TaggedArguments:
    """Arguments as raw text, each `opening` KEY middle `padding` VALUE `padding` `closing`."""

    opening: str
    middles: dict[str, str]  # by the value's JSON type, which a few formats mark
    closing: str
    padding: str = ""
    separator: str = ""
    cdata: bool = False  # whether a string may be wrapped in it


@dataclass(frozen=True)
class NestedArguments:
    """Arguments as XML elements named by their keys, at any depth. An array's are named `item`."""

    prefix: str  # of every tag


Element = str | Field | JsonCall | TaggedArguments | NestedArguments


@dataclass(frozen=True)
class CallSyntax:
    """The tool calls of one reply. In `call`, a literal stands on each side of every field."""

    call: tuple[Element, ...]
    opening: str = ""
    separator: str = ""
    closing: str = ""
    parallel: bool = True
    aliases: tuple[str, ...] = ()  # other markers that may come before calls

    @cached_property
    def lead(self) -> str:
        """What comes before the first call's first field."""
        return f"{self.opening}{self.call[0]}"

    @cached_property
    def triggers(self) -> tuple[str, ...]:
        """The markers that announce calls, even inside reasoning."""
        first = words(str(self.call[0]))[:1]
        return (*markers(self.opening), *filter(is_marker, first), *self.aliases)

    @cached_property
    def openers(self) -> tuple[str, ...]:
        """Every marker that may come before a call's name or its JSON."""
        named = (Field.NAME, Field.NUMBERED_NAME)
        last = max(
            (at for at, one in enumerate(self.call) if one in named or isinstance(one, JsonCall)), default=0
        )
        literals = [one for one in self.call[:last] if isinstance(one, str)]
        return (*markers(self.opening), *(word for one in literals for word in markers(one)), *self.aliases)

    @cached_property
    def closers(self) -> tuple[str, ...]:
        """Every marker that may come after a call's arguments."""
        return markers(f"{self.call[-1]}{self.closing}")


@dataclass(frozen=True)
class ReasoningTags:
    opening: str
    closing: str
    other_closings: tuple[str, ...] = ()

    def is_open(self, prompt: str) -> bool:
        return prompt.rstrip().endswith(self.opening)

    def is_over(self, prompt: str) -> bool:
        return prompt.rstrip().endswith(self.closing)


THINK_TAGS = ReasoningTags("<think>", "</think>")


@dataclass(frozen=True)
class ReplySyntax:
    """A reply is reasoning, an answer and calls, each of them optional."""

    calls: CallSyntax | None = None
    reasoning: ReasoningTags | None = None
    header: str = ""  # before each of the three
    answer_openings: tuple[str, ...] = ()  # of an answer alone, and before calls
    answer_closings: tuple[str, ...] = ()  # before calls, and before the stop token
