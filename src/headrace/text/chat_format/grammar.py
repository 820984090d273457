"""Grammars that force a reply to be calls, or a JSON answer, after any reasoning."""

import json
import re
from collections.abc import Iterator, Mapping

from headrace.errors import HeadraceError
from headrace.text.chat_format.calls import PYTHON_WORDS
from headrace.text.chat_format.lark import Lark, either, optional, quoted
from headrace.text.chat_format.parser import CHANNEL, END, MESSAGE, START
from headrace.text.chat_format.schemas import Schema, alternatives, as_list, as_schema, properties
from headrace.text.chat_format.syntax import (
    GEMMA_QUOTE,
    Calls,
    Element,
    Envelope,
    Field,
    Maybe,
    Tags,
    Thinking,
)

_PADDING = '("\\n" "\\n"?)?'
_ID = "/[A-Za-z0-9]{9}/"  # Mistral's templates refuse any other


def reasoning(lark: Lark, thinking: Thinking, prompt: str, without: tuple[str, ...]) -> str:
    """It may not hold the markers `without`, at which the parser would take it to be over."""
    if thinking.is_over(prompt):
        return _PADDING
    rest = f"{lark.text_through(thinking.closing, without=without)} {_PADDING}"
    if thinking.is_open(prompt):
        return rest
    return f"{_PADDING} {optional(f'{lark.literal(thinking.opening)} {rest}')}"


def calls(lark: Lark, syntax: Calls, tools: Mapping[str, Schema]) -> str:
    options = [
        lark.named(" ".join(_element(lark, element, name, _object(parameters)) for element in syntax.call))
        for name, parameters in tools.items()
    ]
    call = lark.rule("call", lambda: either(options))
    more = f"({optional(lark.literal(syntax.between))} {call})*" if syntax.parallel else ""
    lead = " ".join(optional(lark.literal(divider)) for divider in syntax.dividers)
    return f"{lead} {lark.literal(syntax.opening)} {call} {more} {lark.literal(syntax.closing)}"


def harmony_reasoning(lark: Lark) -> str:
    body = lark.text_through(END, without=(START, CHANNEL, MESSAGE))
    return optional(
        f"{lark.literal(f'{CHANNEL}analysis{MESSAGE}')} {body} {lark.literal(START + 'assistant')}"
    )


def harmony_answer(lark: Lark, schema: Schema) -> str:
    return f"{lark.literal(CHANNEL + 'final')} {_harmony_json(lark, schema)}"


def harmony_call(lark: Lark, tools: Mapping[str, Schema]) -> str:
    """The template names the recipient before the channel, and the model mostly after it."""
    channel, options = lark.literal(CHANNEL + "commentary"), []
    for name, parameters in tools.items():
        recipient = lark.literal(f" to=functions.{name}")
        header = either([f"{recipient} {channel}", f"{channel} {recipient}"])
        options.append(lark.named(f"{header} {_harmony_json(lark, _object(parameters))}"))
    return either(options)


def _harmony_json(lark: Lark, schema: Schema) -> str:
    content_type = f'" "? {optional(lark.literal("<|constrain|>"))} "json"'
    return f"{optional(content_type)} {lark.literal(MESSAGE)} {lark.json(schema)}"


def _element(lark: Lark, element: Element, name: str, parameters: Schema) -> str:
    match element:
        case str():
            return lark.literal(element)
        case Field.NAME:
            return quoted(name)
        case Field.NUMBERED_NAME:
            return f"{quoted(f'functions.{name}:')} /[0-9]{{1,6}}/"
        case Field.ID:
            return _ID
        case Field.JSON:
            return lark.json(parameters)
        case Field.GEMMA:
            return gemma(lark, parameters, parameters)
        case Tags():
            return tagged(lark, element, parameters)
        case Maybe(marker, field):
            return optional(f"{lark.literal(marker)} {_element(lark, field, name, parameters)}")
        case Envelope(key, identified):
            # Spelled out, because a schema set inside another would lose the root of its references.
            head = quoted(f'{{"name": {quoted(name)}, "{key}": ')
            id = optional(" ".join([quoted(', "id": "'), _ID, quoted('"')])) if identified else ""
            return f'{head} {lark.json(parameters)} {id} "}}"'


def _object(parameters: Schema) -> Schema:
    """A tool that declares no parameters takes none."""
    return {**(parameters or {"properties": {}, "additionalProperties": False}), "type": "object"}


# MERGED: Grammars for arguments that are not written as JSON, which llguidance cannot derive from a schema.
_TYPES = ("string", "number", "boolean", "null", "array", "object")
_UNENFORCED = {"allOf", "not", "if", "prefixItems", "contains", "patternProperties", "minProperties"}


def tagged(lark: Lark, tags: Tags, parameters: Schema) -> str:
    opening = lark.named(f'"\\n"? {_loose(lark, tags.opening)}')
    closing = tags.padding + tags.closing

    def values(schema: object) -> Iterator[str]:
        for option in _options(lark, schema, parameters):
            if option["type"] == "string":
                middle, value = tags.middle, lark.text_through(closing, _string_shapes(option))
            else:
                middle = tags.json_middle or tags.middle
                value = f"{_scalar_or_json(lark, option, parameters)} {lark.literal(closing)}"
            yield f"{_loose(lark, middle)} {lark.literal(tags.padding)} {value}"

    def arguments(shape: Schema) -> Iterator[str]:
        for key, schema, required in _members(lark, shape):
            argument = f"{opening} {_loose(lark, key)} {lark.named(either(values(schema)))}"
            yield argument if required else optional(argument)
        yield _loose(lark, "\n" + tags.end)

    return either(" ".join(arguments(shape)) for shape in _options(lark, parameters, parameters))


def gemma(lark: Lark, schema: object, root: Schema) -> str:
    def body() -> str:
        return either(_gemma_option(lark, option, root) for option in _options(lark, schema, root))

    return lark.rule(json.dumps([schema, lark.root_number(root)]), body)


def _gemma_option(lark: Lark, schema: Schema, root: Schema) -> str:
    match schema["type"]:
        case "string":
            return f"{lark.literal(GEMMA_QUOTE)} {lark.text_through(GEMMA_QUOTE, _string_shapes(schema))}"
        case "array" | "object" if "const" in schema:
            raise HeadraceError("this model's calls cannot be forced to a constant array or object")
        case "array":
            item = gemma(lark, schema.get("items"), root)
            return f'"[" {_listed(item, schema.get("minItems", 0), schema.get("maxItems"))} "]"'
        case "object" if "properties" in schema or schema.get("required"):
            return f'"{{" {_gemma_members(lark, schema, root)} "}}"'
        case "object":
            extra = schema.get("additionalProperties")
            member = f'/[A-Za-z0-9_$.-]+/ ":" {gemma(lark, extra, root)}'
            return f'"{{" {_listed(member, 0, 0 if extra is False else None)} "}}"'
    return _scalar_or_json(lark, schema, root)


def _gemma_members(lark: Lark, schema: Schema, root: Schema) -> str:
    """In the template's order. Any member up to the first required one may lead, and so lack its comma."""
    leading = following = ""
    ordered = sorted(_members(lark, schema), key=lambda member: member[0].lower())
    for key, value, required in reversed(ordered):
        member = f"{quoted(key + ':')} {gemma(lark, value, root)}"
        led, after_comma = f"{member} {following}", f'"," {member}'
        lark.work.step(size=len(led))
        leading = led if required or not leading else either([led, leading])
        following = f"{after_comma if required else optional(after_comma)} {following}"
    return leading if any(required for _, _, required in ordered) else optional(leading)


def _listed(item: str, least: int, most: int | None) -> str:
    if most == 0:
        return ""
    more = "" if most == 1 else f'("," {item}){{{max(least - 1, 0)},{most - 1 if most else ""}}}'
    return f"{item} {more}" if least else optional(f"{item} {more}")


def _options(lark: Lark, schema: object, root: Schema) -> list[Schema]:
    """Its alternatives, each with a type."""
    options: list[Schema] = []
    for option in alternatives(schema, root, lark.work):
        if keywords := _UNENFORCED & option.keys():
            raise HeadraceError(f"this model's calls cannot be forced to a schema with {min(keywords)!r}")
        options += [option] if "type" in option else [{**option, "type": kind} for kind in _TYPES]
    if not options:
        raise HeadraceError("a tool's schema refers only to itself")
    return options


def _members(lark: Lark, schema: Schema) -> list[tuple[str, object, bool]]:
    """Each key, its schema, and whether it is required."""
    listed = as_list(schema.get("required"))
    lark.work.step(len(properties(schema)) + len(listed))
    required = dict.fromkeys(listed)
    schemas = {**properties(schema), **{key: {} for key in required if key not in properties(schema)}}
    return [(key, value, key in required) for key, value in schemas.items() if value is not False]


def _scalar_or_json(lark: Lark, schema: Schema, root: Schema) -> str:
    words = {"boolean": ["true", "false"], "null": ["null"]}.get(schema["type"])
    if words is None:
        definitions = {key: as_schema(root[key]) for key in ("$defs", "definitions") if key in root}
        return lark.json({**definitions, **schema})
    if "const" in schema:
        words = [json.dumps(schema["const"])]
    return either(map(quoted, words + [python for python, word in PYTHON_WORDS.items() if word in words]))


def _string_shapes(schema: Schema) -> Iterator[str]:
    if "const" in schema:
        yield quoted(schema["const"])
    if "minLength" in schema or "maxLength" in schema:
        yield f"/(?s:.{{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}})/"
    if pattern := schema.get("pattern"):
        # llguidance matches whole texts, and a schema's pattern matches anywhere but for its anchors.
        escaped = re.sub(r"\\.|/", lambda match: r"\/" if match[0] == "/" else match[0], pattern)
        head = escaped[1:] if escaped.startswith("^") else f"(?s:.*){escaped}"
        whole = head[:-1] if re.search(r"(?<!\\)\$\Z", head) else f"{head}(?s:.*)"
        yield f"/{whole}/"


def _loose(lark: Lark, text: str) -> str:
    """Templates of one family differ in the newlines between tags."""
    return ' "\\n"? '.join(map(lark.literal, text.split("\n")))
