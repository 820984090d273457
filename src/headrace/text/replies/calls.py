"""Reading one tool call, as its format declares it."""

from collections.abc import Mapping, Sequence
from typing import Any

from headrace.text.parts import ToolCall
from headrace.text.replies.reader import MalformedError, PrefillProgress, Reader
from headrace.text.replies.schemas import Schema
from headrace.text.replies.syntax import Element, Envelope, Field, Maybe, Tags, words
from headrace.text.replies.values import decode, read_gemma, read_json, typed


def read_call(
    reader: Reader, elements: Sequence[Element], tools: Mapping[str, Schema]
) -> PrefillProgress[ToolCall]:
    name: Any = None
    arguments: Any = None
    id: Any = None
    for element in elements:
        if isinstance(element, Maybe):
            yield from reader.spaces()
            if not (yield from reader.accept(element.marker)):
                continue
            element = element.field
        match element:
            case str():
                yield from reader.expect(element)
            case Field.NAME:
                name = yield from _read_word(reader)
            case Field.NUMBERED_NAME:
                id = yield from _read_word(reader)
                name = id.removeprefix("functions.").rsplit(":", 1)[0]
            case Field.ID:
                id = yield from _read_word(reader)
            case Field.JSON:
                arguments = yield from read_json(reader)
            case Field.GEMMA:
                arguments = yield from read_gemma(reader)
            case Tags():
                arguments = yield from _read_tags(reader, element, tools.get(name, {}))
            case Envelope():
                envelope = yield from read_json(reader)
                name, id = envelope.get("name"), envelope.get("id")
                arguments = _arguments_in(envelope)
    if not (name and isinstance(name, str) and isinstance(arguments, dict)):
        raise MalformedError
    return ToolCall(name, arguments, id if isinstance(id, str) else None)


def _read_word(reader: Reader) -> PrefillProgress[str]:
    yield from reader.spaces()
    return (yield from reader.run(r"[\w.:/-]"))


def _arguments_in(envelope: dict[str, Any]) -> Any:
    """Models mix the two keys up, and some quote the object as OpenAI's API does."""
    for key in ("arguments", "parameters"):
        if key in envelope:
            return decode(envelope[key]) if isinstance(envelope[key], str) else envelope[key]
    return {} if envelope.keys() <= {"name", "id", "type"} else None


def _read_tags(reader: Reader, tags: Tags, parameters: Schema) -> PrefillProgress[dict[str, Any]]:
    arguments = {}
    yield from reader.spaces()
    while (yield from reader.accept(tags.opening)):
        first, *rest = words(tags.middle)
        key = (yield from reader.through(first)).strip()
        is_json = None
        if tags.json_middle:
            yield from reader.spaces()
            is_json = yield from reader.accept(*words(tags.json_middle)[1:])
        if not is_json:
            yield from reader.expect("".join(rest))
        pieces = [(yield from reader.through(tags.closing))]
        gap = yield from reader.spaces()
        # Nothing is escaped, so a closing tag that leads nowhere is part of the value.
        while not (yield from reader.peek(tags.opening, tags.end)):
            pieces += [tags.closing, gap, (yield from reader.through(tags.closing))]
            gap = yield from reader.spaces()
        text = "".join(pieces).removeprefix(tags.padding).removesuffix(tags.padding)
        if tags.json_middle:
            arguments[key] = typed(text, key, {"properties": {key: {}}}) if is_json else text
        else:
            arguments[key] = typed(text, key, parameters)
    yield from reader.expect(tags.end)
    return arguments
