"""Parses one tool call, and repairs it where only one reading is plain."""

from collections.abc import Callable, Mapping
from typing import Any

from headrace.text.chat_format.elements import ElementReader
from headrace.text.chat_format.reader import MalformedError, Parsing, Reader
from headrace.text.chat_format.syntax import (
    CallSyntax,
    Element,
    Field,
    JsonCall,
    NestedArguments,
    TaggedArguments,
    is_marker,
    markers,
    words,
)
from headrace.text.chat_format.tags import TagReader
from headrace.text.chat_format.values import ArgumentStream, ValueReader, check_last_brace, declared_keys
from headrace.text.parts import PartialCall, ToolCall
from headrace.text.schemas import Schema, as_list

NAME_CHARACTERS = r"[\w.:/-]"
# What has been streamed cannot be taken back, so a short call waits until it is known to be well formed.
STREAM_AFTER = 64  # characters of arguments

_NAMES = (Field.NAME, Field.NUMBERED_NAME)
_USUAL_KEYS = {"name": Field.NAME, "id": Field.ID, "type": Field.INDEX}
_USUAL_KEYS |= dict.fromkeys(("arguments", "parameters"), Field.JSON)


class CallReader:
    """A call that is damaged or has no marker must name an offered tool: only that tells it from text."""

    def __init__(
        self,
        reader: Reader,
        syntax: CallSyntax,
        tools: Mapping[str, Schema],
        send: Callable[[PartialCall], None] | None,
    ) -> None:
        self._reader, self._syntax, self._tools, self._send = reader, syntax, tools, send
        # The caller may set these four from what came before.
        self.name = ""
        self.marked = False  # it has a marker
        self.announced = False  # a call is due here, marked or not
        self.first = False  # it begins the answer, so it needs no marker if it also ends it
        self.streamed = False
        self._damaged = False
        self._id = ""
        self._arguments: dict[str, Any] | None = None
        self._delimited = True  # the arguments end with a bracket of their own
        self._unsent = ""
        self._stream = ArgumentStream(self._on_arguments)
        self._values = ValueReader(reader, self._stream, syntax.closers, Field.GEMMA in syntax.call)

    @property
    def _parameters(self) -> Schema:
        return self._tools.get(self.name, {})

    @property
    def _declared(self) -> set[str]:
        return declared_keys(self._parameters)

    def read(self) -> Parsing[ToolCall]:
        reader, syntax = self._reader, self._syntax
        while (yield from reader.accept_word(*syntax.aliases)):
            self.marked = True
        lead = yield from reader.skip(syntax.opening)
        self.marked |= any(map(is_marker, lead))
        lead += yield from self._skip(str(syntax.call[0]))
        self.announced |= self.marked or (bool(lead) and lead == words(syntax.lead))
        for at, element in enumerate(syntax.call[1:-1], 1):
            yield from self._read_element(element, at)
            if self._arguments is not None:
                break
        self._check_name()
        if not self.name or self._arguments is None:
            raise MalformedError
        yield from self._read_end(self._arguments)
        return ToolCall(self.name, self._arguments, self._id or None)

    def _read_element(self, element: Element, at: int) -> Parsing[None]:
        reader = self._reader
        match element:
            case str():
                yield from self._skip(element)
                yield from self._skip_repeated_name(at)
            case Field.NAME | Field.NUMBERED_NAME | Field.ID | Field.INDEX:
                if not self.name and (yield from reader.peek_word("{", "[{", "[\n", "[ ")):
                    self._damaged = True
                    yield from self._read_envelope(JsonCall())
                else:
                    yield from self._read_word(element)
            case JsonCall():
                yield from self._read_envelope(element)
            case _:
                if not self.name:
                    raise MalformedError
                self._check_name()
                self._arguments = yield from self._read_arguments(element)

    def _read_arguments(self, element: Element) -> Parsing[dict[str, Any]]:
        reader, syntax, parameters = self._reader, self._syntax, self._parameters
        opening = yield from reader.peek_word("{", "(", '"')
        if opening == "{" or (opening and isinstance(element, Field)):
            return (yield from self._values.read_arguments(parameters))
        self._delimited, start = False, reader.position
        arguments: dict[str, Any] = {}
        if isinstance(element, TaggedArguments):
            tags = TagReader(reader, self._stream, syntax, element, parameters, self._at_call)
            arguments = yield from tags.read()
        elif isinstance(element, NestedArguments):
            arguments = yield from ElementReader(reader, syntax, element, parameters).read(self._stream)
        self.marked |= reader.position > start
        return arguments

    def _read_envelope(self, envelope: JsonCall) -> Parsing[None]:
        """Parses a call that is one JSON object. Models mix up its keys, and may put it in a list."""
        reader, values = self._reader, ValueReader(self._reader, ArgumentStream(), self._syntax.closers)
        yield from reader.accept_word("[")
        if not (yield from reader.accept_word("{")):
            raise MalformedError
        fields, seen, braces = _USUAL_KEYS | dict(envelope.members), set[Field](), "}"
        while not seen or ((yield from reader.accept_word(",")) and not (yield from reader.peek_word("}"))):
            key = yield from values.read_key()
            if key == "function" and braces == "}" and (yield from reader.accept_word("{")):
                key, braces = (yield from values.read_key()), "}}"  # nested, as in OpenAI's API
            if not envelope.members and not seen and (key in self._tools or key not in fields):
                self.name, fields = key, {key: Field.JSON}
                self._check_name()
            # Any other key is ignored, unless it may be an argument that a stray brace has shut out.
            ignorable = Field.JSON in seen and self._declared and key not in self._declared
            if (field := fields.get(key, Field.INDEX if ignorable else None)) is None:
                raise MalformedError
            if field in seen - {Field.INDEX}:
                raise MalformedError
            seen.add(field)
            if field is Field.JSON:
                self._arguments = yield from self._values.read_arguments(self._parameters)
            elif isinstance(value := (yield from values.read_value()), str):
                self._set(field, value)
                self._check_name()
        if "".join((yield from reader.skip(braces))) != braces:
            if self._arguments is None or reader.truncated:
                raise MalformedError
            self._damaged = True
            check_last_brace(self._arguments, self._parameters)
            if (self._arguments.keys() & fields.keys()) - self._declared:
                raise MalformedError
        self._arguments = self._arguments or {}

    def _read_end(self, arguments: dict[str, Any]) -> Parsing[None]:
        """Consumes the closing markers. With none, what follows must show that the call is over."""
        reader, syntax, closing = self._reader, self._syntax, str(self._syntax.call[-1])
        while self._delimited and (yield from reader.accept_word("}")):
            if arguments.keys() - self._declared:  # the stray brace may have closed an inner object early
                raise MalformedError
        listed = self._delimited and (yield from reader.accept_word("]"))
        found = yield from self._skip(closing)
        if reader.truncated and found != words(closing):
            raise MalformedError
        if any(map(is_marker, found)) or (yield from reader.peek_word(*syntax.closers)):
            self.marked = True
        elif not (yield from reader.look_ahead(self._is_over(arguments, bool(listed)))):
            raise MalformedError
        self._check_name()

    def _is_over(self, arguments: dict[str, Any], listed: bool) -> Parsing[bool]:
        reader = self._reader
        if not (self.marked or (self._delimited and (self.first or self.announced))):
            return False
        separator = yield from reader.accept_word(",", ";")
        yield from reader.spaces()
        # Raw arguments could have gone on, so they must at least be those that the tool requires.
        required = as_list(self._parameters.get("required"))
        if not (self._delimited or all(isinstance(key, str) and key in arguments for key in required)):
            return False
        if not separator and (yield from reader.at_end()):
            return self._delimited or (len(self._syntax.closers) <= 1 and not reader.truncated)
        if (self._delimited and (yield from reader.peek("{"))) or (yield from self._at_call()):
            return True
        stray = (separator and not listed) or (yield from reader.peek('"', "'", ":", "}", ")"))
        return self._delimited and self.announced and (reader.truncated or not stray)

    def _at_call(self) -> Parsing[bool]:
        """Whether the start of a call to an offered tool comes next."""

        def read_name() -> Parsing[bool]:
            yield from self._reader.skip(self._syntax.separator)
            other = CallReader(self._reader, self._syntax, self._tools, self._send)
            for element in (self._syntax.opening, *self._syntax.call):
                if isinstance(element, str):
                    yield from other._skip(element)
                elif element in (*_NAMES, Field.ID) and not other.name:
                    yield from other._read_word(element)
                else:
                    break
            opens = other.marked or (yield from self._reader.accept_word("{", "("))
            return bool(opens) and other.name in self._tools

        return (yield from self._reader.look_ahead(read_name()))

    def _skip(self, literal: str) -> Parsing[tuple[str, ...]]:
        found = yield from self._reader.skip(literal)
        self.marked |= any(map(is_marker, found))
        self._damaged |= found != words(literal)
        return found

    def _skip_repeated_name(self, at: int) -> Parsing[None]:
        """Consumes a second `<function=NAME>`, after the literal at `at` has ended the first."""
        before = str(self._syntax.call[at - 2]) if at >= 2 else ""
        if self.name and (tag := markers(before)[-1:]):
            ending = str(self._syntax.call[at]).rstrip()
            yield from self._reader.accept_word(before[before.rindex(tag[0]) :] + self.name + ending)

    def _read_word(self, field: Element) -> Parsing[None]:
        yield from self._reader.spaces()
        # An offered tool's name may have any characters.
        offered = (yield from self._reader.accept(*self._tools)) if field is Field.NAME else ""
        self._set(field, offered + (yield from self._reader.read_while(NAME_CHARACTERS)))

    def _set(self, field: Element, word: str) -> None:
        if field is Field.NUMBERED_NAME:
            self._id, self.name = word, word.removeprefix("functions.").rsplit(":", 1)[0]
        elif field is Field.NAME:
            self.name = word or self.name
        elif field is Field.ID:
            self._id = word

    def _check_name(self) -> None:
        if self.name and self.name not in self._tools and (self._damaged or not self.marked):
            raise MalformedError

    def _on_arguments(self, text: str) -> None:
        self._unsent += text
        expected = self.name in self._tools and (self.marked or self.announced)
        if self._send and (self.streamed or (expected and len(self._unsent) >= STREAM_AFTER)):
            self._send(PartialCall(self.name, self._unsent, self._id or None))
            self.streamed, self._unsent = True, ""
