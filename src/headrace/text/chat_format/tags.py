"""Parses arguments that are written as raw text between tags.

Nothing is escaped, so a tag inside a value may be the value's own, or show that a closing tag is missing.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from difflib import SequenceMatcher
from enum import Enum, auto
from typing import Any

from headrace.text.chat_format.raw_value import RawValue
from headrace.text.chat_format.reader import MAX_REPEATS, MalformedError, Parsing, Reader, Stops
from headrace.text.chat_format.syntax import (
    CDATA,
    CallSyntax,
    TaggedArguments,
    markers,
    words,
)
from headrace.text.chat_format.values import (
    ArgumentStream,
    add_member,
    allows,
    begin_member,
    declared_keys,
    member_options,
)
from headrace.text.schemas import Schema, alternatives

_STRING: list[Schema] = [{"type": "string"}]
_ANY: list[Schema] = [{}]
_TAG_LENGTH = 30  # at most
_MAX_UNPAIRED = 8  # opening tags after a value that lacks its closing one. More show that the model loops


@dataclass(frozen=True)
class _Head:
    """The tags before a value."""

    key: str
    options: list[Schema]
    expected: bool  # the tool has this parameter, and the call has not given it yet
    lost: str  # the last word of the tags, if it is missing


@dataclass(frozen=True)
class _Ending:
    """A place where a value may end."""

    position: int  # the reader's
    pieces: int  # of the value
    closed: bool  # by its own tag
    before_call: bool  # with no closing marker at all


@dataclass
class _Scan:
    """The markup that one value has had so far."""

    value: RawValue
    wrapped: bool  # in CDATA
    unpaired: int = 0  # opening tags
    in_example: bool = False  # it has the start of a call
    suspect: bool = False  # it has markup that only a well-formed end can show to be its own
    fallback: _Ending | None = None  # unless such an end comes

    @property
    def is_plain(self) -> bool:
        return not (self.in_example or self.suspect or self.fallback)

    def fall_back_to(self, position: int, closed: bool = False, before_call: bool = False) -> None:
        self.fallback = self.fallback or _Ending(position, len(self.value.pieces), closed, before_call)


class _Next(Enum):
    END = auto()  # closing markers, and then another call or nothing
    MAYBE_END = auto()  # closing markers, and then text
    OTHER = auto()


class TagReader:
    """Parses one call's arguments. `at_call` looks ahead for the start of a call to an offered tool."""

    def __init__(
        self,
        reader: Reader,
        stream: ArgumentStream,
        syntax: CallSyntax,
        tags: TaggedArguments,
        parameters: Schema,
        at_call: Callable[[], Parsing[bool]],
    ) -> None:
        self._reader, self._stream, self._syntax, self._tags = reader, stream, syntax, tags
        self._parameters, self._at_call = parameters, at_call
        self._declared = declared_keys(parameters)
        self._arguments: dict[str, Any] = {}
        self._key = ""
        self._cut_at_opening = False  # a value has ended at an opening tag, which may have been its own
        # What a closing tag may pair with inside a value: an argument's tag, or XML of the same name.
        self._inner_openings = words(tags.opening)[0], tags.closing.replace("/", "").removesuffix(">")
        self._stops = Stops([tags.closing, *self._inner_openings, *syntax.closers, *syntax.openers])

    def read(self) -> Parsing[dict[str, Any]]:
        reader = self._reader
        while head := (yield from self._read_head()):
            self._key, start = head.key, reader.position
            if not (again := (yield from self._read_head())) or again.key != head.key:
                reader.rewind(start)
            begin_member(self._arguments, head.key, self._stream)
            add_member(self._arguments, head.key, (yield from self._read_value(head)))
        return self._arguments

    def _read_head(self) -> Parsing[_Head | None]:
        """Consumes the tags before a value, or nothing. Damaged ones must name an expected parameter."""
        reader, tags, start = self._reader, self._tags, self._reader.position
        opened = (yield from reader.skip(tags.opening)) == words(tags.opening)
        yield from reader.spaces()
        key = (yield from reader.read_while(r'[^<>"\n]')).strip()
        missing = {}  # how many words of each middle that may be here
        for middle in dict.fromkeys(tags.middles.values()):
            found, wanted = (yield from reader.look_ahead(reader.skip(middle))), words(middle)
            if found[-1:] == wanted[-1:] or (opened and found == wanted[:-1]):
                missing[middle] = len(wanted) - len(found)
        fresh = key != self._key and key not in self._arguments
        expected = fresh and (key in self._declared or (opened and not self._declared))
        if not (key and missing and (expected or (opened and 0 in missing.values()))):
            reader.rewind(start)
            return None
        middle = min(missing, key=missing.__getitem__)
        lost = "" if (yield from reader.skip(middle))[-1:] == words(middle)[-1:] else words(middle)[-1]
        if lost and "\n" in middle:
            yield from reader.accept("\n")
        options = member_options(alternatives(self._parameters, self._parameters), key, self._parameters)
        if len(set(tags.middles.values())) > 1 and not missing[middle]:
            options = _STRING if middle == tags.middles["string"] else _ANY
        return _Head(key, options, expected, lost)

    def _read_value(self, head: _Head) -> Parsing[Any]:
        reader, tags = self._reader, self._tags
        yield from reader.accept(tags.padding)
        wrapped = tags.cdata and bool((yield from reader.accept(CDATA[0])))
        raw = RawValue(self._stream, _STRING if wrapped else head.options)
        text = yield from self._read_text(raw, wrapped)
        if (tags.cdata and wrapped != text.endswith(CDATA[1])) or self._holds_neighbour(text):
            raise MalformedError
        if head.lost and (head.lost in text[:3] or _resembles(text[:_TAG_LENGTH], head.lost)):
            raise MalformedError
        value = raw.finish(text.removesuffix(CDATA[1]) if wrapped else text)
        # A value of the wrong type stays text, unless that looks like its neighbour's.
        if isinstance(value, str) and not allows(head.options, "string"):
            scalar = not allows(head.options, "array", "object")
            if self._stops.pattern.search(value) or (scalar and "\n" in value.strip()):
                raise MalformedError
        return value

    def _holds_neighbour(self, text: str) -> bool:
        """Whether `text` has another parameter's key, beside a tag of its own but without the opening one."""
        tags, keys = self._tags, self._declared - {self._key, *self._arguments}
        if not (keys and (middle := markers(tags.middles["string"]))):
            return False
        key, after = ("|".join(map(re.escape, options)) for options in (keys, middle))
        return bool(
            re.search(
                rf"(?<!{re.escape(tags.opening)})({key})\s*({after})|{re.escape(tags.closing)}\s*({key})",
                text,
            )
        )

    def _read_text(self, value: RawValue, wrapped: bool) -> Parsing[str]:
        """Reads a value and its closing tag. Where it could end either way, paired tags decide."""
        reader, scan = self._reader, _Scan(value, wrapped)
        while (yield from reader.stream_until(self._stops, value.add)):
            start = reader.position
            if (yield from reader.accept(self._tags.closing)):
                text = yield from self._after_closing(scan)
            elif (yield from reader.peek(*self._inner_openings)):
                text = yield from self._at_opening(scan)
            else:
                text = yield from self._at_call_marker(scan)
            if text is not None:
                return text
            if scan.fallback or scan.suspect:
                self._stream.stop()
            if reader.position == start:
                yield from reader.character()
            value.add(reader.text_since(start))
        if scan.fallback is None or (reader.truncated and not scan.fallback.closed):
            raise MalformedError
        return self._end_at(scan.fallback, value)

    # Each of these three returns the value's text if it ends here.

    def _after_closing(self, scan: _Scan) -> Parsing[str | None]:
        reader, tags = self._reader, self._tags
        if not scan.unpaired and (yield from reader.skip(tags.closing)) and self._cut_at_opening:
            raise MalformedError
        head = yield from reader.look_ahead(self._read_head())
        following = yield from reader.look_ahead(self._read_closers())
        if not scan.unpaired and (head or following is _Next.END):
            return self._closed(scan.value)
        if head and head.expected and scan.is_plain:
            return self._closed(scan.value)
        if following is not _Next.OTHER and not (scan.suspect and scan.unpaired):
            scan.fall_back_to(reader.position, closed=True)
        elif not (scan.unpaired or scan.wrapped):
            # Where one tag opens an argument, the next argument may have lost it, and its key too.
            one_tag = len(markers(tags.middles["string"])) < 2
            if (yield from reader.peek(tags.separator)) if tags.separator else one_tag:
                raise MalformedError
        scan.suspect |= not scan.unpaired
        scan.unpaired = max(scan.unpaired - 1, 0)
        return None

    def _at_opening(self, scan: _Scan) -> Parsing[str | None]:
        reader, tags, start = self._reader, self._tags, self._reader.position
        if head := (yield from self._read_head()):
            # As the template would put it, and not inside a line.
            in_place = (
                not tags.separator or scan.value.at_line_start or (yield from reader.peek(tags.padding))
            )
            if head.expected and not (scan.in_example or scan.fallback):
                if scan.suspect or scan.unpaired or not in_place:
                    raise MalformedError
                reader.rewind(start)
                self._cut_at_opening = True
                return self._unclosed(scan.value)
            if in_place and scan.fallback and not scan.fallback.before_call:  # it is a later call's
                return self._end_at(scan.fallback, scan.value)
            scan.suspect |= bool(in_place)
        scan.unpaired += 1
        if scan.unpaired > _MAX_UNPAIRED and scan.fallback and not scan.fallback.closed:
            scan.fallback, scan.suspect = None, True
        return None

    def _at_call_marker(self, scan: _Scan) -> Parsing[str | None]:
        reader = self._reader
        if not (yield from reader.peek(*self._syntax.closers)):
            if (
                scan.is_plain
                and "\n" not in "".join(scan.value.pieces).strip()
                and (yield from self._at_call())
            ):
                scan.fall_back_to(reader.position, before_call=True)
            scan.in_example = True
        elif (yield from reader.look_ahead(self._ends_value())):
            scan.suspect = True
        elif (yield from reader.look_ahead(self._read_closers())) is _Next.END and not scan.in_example:
            if scan.is_plain:
                return self._unclosed(scan.value)
            scan.suspect = True
            if scan.fallback and not scan.fallback.closed:  # now there are two such places
                scan.fallback = None
        elif scan.is_plain and (scan.value.at_line_start or not self._tags.separator):
            scan.fall_back_to(reader.position)
        return None

    def _ends_value(self) -> Parsing[bool]:
        """Whether the closing markers here are the end of a value, since the call's own all follow."""
        reader, closers = self._reader, self._syntax.closers
        for _ in closers:
            yield from reader.accept_word(*closers)
        return bool(
            (yield from reader.accept_word(self._tags.closing)) and (yield from reader.peek_word(closers[0]))
        )

    def _read_closers(self) -> Parsing[_Next]:
        reader, found = self._reader, False
        for _ in range(MAX_REPEATS + len(self._syntax.closers)):
            if not (yield from reader.accept_word(*self._syntax.closers, self._tags.closing * found)):
                break
            found = True
        yield from reader.spaces()
        if (yield from reader.at_end()) or (yield from self._at_call()):
            return _Next.END
        return _Next.MAYBE_END if found else _Next.OTHER

    def _end_at(self, ending: _Ending, value: RawValue) -> str:
        self._reader.rewind(ending.position)
        del value.pieces[ending.pieces :]
        return self._closed(value) if ending.closed else self._unclosed(value)

    def _closed(self, value: RawValue) -> str:
        return "".join(value.pieces).removesuffix(self._tags.padding)

    def _unclosed(self, value: RawValue) -> str:
        """The tag's line may be gone too, or be left blank. Only a value of several lines keeps a newline."""
        tags = self._tags
        text = "".join(value.pieces).removesuffix(tags.separator or tags.padding)
        if _resembles(text[-_TAG_LENGTH:], tags.closing) or text.rstrip().endswith(f"</{self._key}>"):
            raise MalformedError
        return text if "\n" in text.rstrip("\n") else text.rstrip("\n")


def _resembles(text: str, tag: str) -> bool:
    """Whether `text` may hold a misspelling of `tag`."""
    return bool({"<", ">"} & set(text)) and SequenceMatcher(None, text, tag).find_longest_match().size >= 5
