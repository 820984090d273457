"""gpt-oss's reply: messages whose headers name a channel, and for a call a recipient."""

import re
from collections.abc import Mapping

from headrace.text.parts import Reasoning, Text, ToolCall
from headrace.text.replies.parser import Parser, Prose
from headrace.text.replies.reader import MalformedError, PrefillProgress
from headrace.text.replies.schemas import Schema
from headrace.text.replies.values import read_json

START, CHANNEL, MESSAGE, END = "<|start|>", "<|channel|>", "<|message|>", "<|end|>"

_HEADS = (START, CHANNEL, MESSAGE)
_ENDS = (END, "<|call|>", "<|return|>")
_RECIPIENT = re.compile(r"\bto=(?:functions\.)?([^\s<]+)")


class HarmonyParser(Parser):
    def __init__(self, prompt: str, tools: Mapping[str, Schema]) -> None:
        super().__init__(tools)
        self._begun = open_header(prompt)

    def _read(self) -> PrefillProgress[None]:
        reader, header = self._reader, self._begun
        if not header and (yield from reader.peek(" to=", "to=")):
            header = yield from self._read_header()
        while (yield from self._read_body(header)):
            self._drop_markup()
            header = "" if (yield from reader.accept(*_ENDS)) else (yield from self._read_header())

    def _read_header(self) -> PrefillProgress[str]:
        pieces: list[str] = []
        yield from self._reader.pass_on((MESSAGE, *_ENDS), pieces.append)
        header = "".join(pieces)
        if (yield from self._reader.accept(MESSAGE)):
            return header
        if _RECIPIENT.search(header):
            self._say(Text, header)
        return ""

    def _read_body(self, header: str) -> PrefillProgress[str | None]:
        kind = _kind(header)
        if self._tools and (recipient := _RECIPIENT.search(header)):
            try:
                self._call(ToolCall(recipient[1], (yield from read_json(self._reader))))
                yield from self._reader.spaces()
            except MalformedError:
                self._say(kind, self._reader.taken())
        return (yield from self._read_prose(kind, _HEADS + _ENDS))


def open_header(prompt: str) -> str:
    """That of the message in which `prompt` ends, if it ends in one."""
    last = prompt.rpartition(START)[2]
    return last.partition(MESSAGE)[0] if MESSAGE in last and END not in last else ""


def _kind(header: str) -> Prose:
    return Reasoning if CHANNEL + "analysis" in header and not _RECIPIENT.search(header) else Text
