"""gpt-oss's format: messages whose headers name a channel and, for a tool call, a recipient."""

import re
from collections.abc import Mapping

from headrace.text.chat_format.calls import NAME_CHARACTERS, CallReader
from headrace.text.chat_format.parser import ReplyParser, TextKind
from headrace.text.chat_format.reader import MalformedError, Parsing, Stops
from headrace.text.chat_format.syntax import CallSyntax, Field
from headrace.text.parts import Reasoning, Text
from headrace.text.schemas import Schema

START, CHANNEL, CONSTRAIN, MESSAGE, END = (
    "<|start|>",
    "<|channel|>",
    "<|constrain|>",
    "<|message|>",
    "<|end|>",
)
_ENDS = (END, "<|call|>", "<|return|>")
_HEADS = (START, CHANNEL, CONSTRAIN, MESSAGE)
_CHANNELS = ("analysis", "commentary", "final")
_STOPS = Stops([START, CHANNEL, MESSAGE, *_ENDS])
_ARGUMENTS = CallSyntax(("", Field.JSON, ""), closing="".join([*_ENDS, START, CHANNEL]))
_RECIPIENT = re.compile(rf"\bto=(?!assistant\b|user\b)(?:functions\.)?({NAME_CHARACTERS}+)")


class HarmonyParser(ReplyParser):
    def __init__(self, prompt: str, tools: Mapping[str, Schema]) -> None:
        super().__init__(tools)
        self._open_header = open_header(prompt)

    def _read(self) -> Parsing[None]:
        header = self._open_header or (yield from self._read_header())
        while (yield from self._read_body(header)):
            header = yield from self._read_header()

    def _read_header(self) -> Parsing[str]:
        """Consumes the end of a message and the next one's header, any of whose markers may be missing."""
        reader = self._reader
        while (yield from reader.accept_word(*_ENDS)):
            pass
        self._drop_markup()
        header = ""
        while not header.endswith(MESSAGE) or (yield from reader.peek(MESSAGE)):
            if (
                word := (yield from reader.accept_word(*_HEADS, *_CHANNELS, "assistant", "json", "to="))
            ) == "to=":
                word = f" to={(yield from reader.read_while(NAME_CHARACTERS))} "
            elif not word and header and (yield from reader.look_ahead(self._skip_unknown_word())):
                yield from self._skip_unknown_word()
            elif not word:
                break
            header += word
        if not ("<" in header or _RECIPIENT.search(header)):
            reader.rewind(0)
            return ""
        if header.endswith(MESSAGE) or not _RECIPIENT.search(header):
            self._drop_markup()
        return header

    def _skip_unknown_word(self) -> Parsing[bool]:
        """Returns whether there is one, such as a content type, and the header goes on after it."""
        yield from self._reader.spaces()
        word = yield from self._reader.read_while(r"[\w.?-]")
        return bool(word and (yield from self._reader.peek_word(*_HEADS[2:], "to=")))

    def _read_body(self, header: str) -> Parsing[bool]:
        """Returns whether a marker follows."""
        reader, recipients = self._reader, _RECIPIENT.findall(header)
        channels = re.findall("|".join(_CHANNELS), _RECIPIENT.sub("", header))
        kind: TextKind = Reasoning if channels[-1:] == ["analysis"] and not recipients else Text
        if recipients and self._tools:
            call = CallReader(reader, _ARGUMENTS, self._tools, self._parts.append)
            call.name, call.marked, call.announced = self._tool_name(recipients[-1]), True, True
            try:
                if not (yield from reader.peek_word("{")):
                    raise MalformedError
                self._emit_call((yield from call.read()))
                yield from reader.spaces()
                reader.take_consumed()
            except MalformedError:
                pass
        self._emit(kind, reader.take_consumed())
        return (yield from self._read_text(kind, _STOPS))

    def _tool_name(self, recipient: str) -> str:
        """Takes off a word of the header that has lost the marker before it."""
        name = re.sub(rf"({'|'.join(_CHANNELS)}|json)\Z", "", recipient)
        return name if name in self._tools and recipient not in self._tools else recipient


def open_header(prompt: str) -> str:
    """The header of the unfinished message at the end of `prompt`, or "" if there is none."""
    last = prompt.rpartition(START)[2]
    return last.partition(MESSAGE)[0] if MESSAGE in last and END not in last else ""
