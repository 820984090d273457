"""Grammars for tool calls. Arguments that are not JSON need rules of their own, derived from the schema."""

import json
import re
from collections.abc import Iterator, Mapping

from headrace.errors import HeadraceError
from headrace.text.chat_format.calls import PYTHON_WORDS
from headrace.text.chat_format.lark import LarkBuilder, either, optional, quoted
from headrace.text.chat_format.parser import CHANNEL, MESSAGE
from headrace.text.chat_format.schemas import Schema, alternatives, as_list, as_schema, properties
from headrace.text.chat_format.syntax import (
    GEMMA_QUOTE,
    CallSyntax,
    Element,
    Field,
    JsonCall,
    OptionalField,
    TaggedArguments,
)

_ID = "/[A-Za-z0-9]{9}/"  # Mistral's templates reject any other id
_TYPES = ("string", "number", "boolean", "null", "array", "object")
_UNENFORCED = {"allOf", "not", "if", "prefixItems", "contains", "patternProperties", "minProperties"}


def marker_calls(lark: LarkBuilder, syntax: CallSyntax, tools: Mapping[str, Schema]) -> str:
    options = [
        lark.named(" ".join(_element(lark, element, name, _object(parameters)) for element in syntax.call))
        for name, parameters in tools.items()
    ]
    call = lark.rule("call", lambda: either(options))
    more = f"({optional(lark.literal(syntax.separator))} {call})*" if syntax.parallel else ""
    lead = " ".join(optional(lark.literal(marker)) for marker in syntax.ignored)
    return f"{lead} {lark.literal(syntax.opening)} {call} {more} {lark.literal(syntax.closing)}"


def harmony_call(lark: LarkBuilder, tools: Mapping[str, Schema]) -> str:
    """Allows the recipient before the channel, as the template has it, or after, as the model mostly does."""
    channel, options = lark.literal(CHANNEL + "commentary"), []
    for name, parameters in tools.items():
        recipient = lark.literal(f" to=functions.{name}")
        header = either([f"{recipient} {channel}", f"{channel} {recipient}"])
        options.append(lark.named(f"{header} {harmony_json(lark, _object(parameters))}"))
    return either(options)


def harmony_json(lark: LarkBuilder, schema: Schema) -> str:
    content_type = f'" "? {optional(lark.literal("<|constrain|>"))} "json"'
    return f"{optional(content_type)} {lark.literal(MESSAGE)} {lark.json(schema)}"


def _element(lark: LarkBuilder, element: Element, name: str, parameters: Schema) -> str:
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
            return _gemma_value(lark, parameters, parameters)
        case TaggedArguments():
            return _tagged_arguments(lark, element, parameters)
        case OptionalField(marker, field):
            return optional(f"{lark.literal(marker)} {_element(lark, field, name, parameters)}")
        case JsonCall(key, has_id):
            # Written out, because a schema nested in another would lose the root of its references.
            head = quoted(f'{{"name": {quoted(name)}, "{key}": ')
            id = optional(" ".join([quoted(', "id": "'), _ID, quoted('"')])) if has_id else ""
            return f'{head} {lark.json(parameters)} {id} "}}"'


def _object(parameters: Schema) -> Schema:
    """The schema of a tool's arguments. A tool that declares no parameters takes none."""
    return {**(parameters or {"properties": {}, "additionalProperties": False}), "type": "object"}


def _tagged_arguments(lark: LarkBuilder, tags: TaggedArguments, parameters: Schema) -> str:
    opening = lark.named(f'"\\n"? {_optional_newlines(lark, tags.opening)}')
    closing = tags.padding + tags.closing

    def values(schema: object) -> Iterator[str]:
        for option in _options(lark, schema, parameters):
            if option["type"] == "string":
                middle, value = tags.middle, lark.text_until(closing, _string_patterns(option))
            else:
                middle = tags.json_middle or tags.middle
                value = f"{_scalar_or_json(lark, option, parameters)} {lark.literal(closing)}"
            yield f"{_optional_newlines(lark, middle)} {lark.literal(tags.padding)} {value}"

    def arguments(variant: Schema) -> Iterator[str]:
        for key, schema, required in _members(lark, variant):
            argument = f"{opening} {_optional_newlines(lark, key)} {lark.named(either(values(schema)))}"
            yield argument if required else optional(argument)
        yield _optional_newlines(lark, "\n" + tags.end)

    return either(" ".join(arguments(variant)) for variant in _options(lark, parameters, parameters))


def _gemma_value(lark: LarkBuilder, schema: object, root: Schema) -> str:
    def body() -> str:
        return either(_gemma_option(lark, option, root) for option in _options(lark, schema, root))

    return lark.rule(json.dumps([schema, lark.root_number(root)]), body)


def _gemma_option(lark: LarkBuilder, schema: Schema, root: Schema) -> str:
    match schema["type"]:
        case "string":
            return f"{lark.literal(GEMMA_QUOTE)} {lark.text_until(GEMMA_QUOTE, _string_patterns(schema))}"
        case "array" | "object" if "const" in schema:
            raise HeadraceError("this model's calls cannot be forced to a constant array or object")
        case "array":
            item = _gemma_value(lark, schema.get("items"), root)
            return f'"[" {_comma_separated(item, schema.get("minItems", 0), schema.get("maxItems"))} "]"'
        case "object" if "properties" in schema or schema.get("required"):
            return f'"{{" {_gemma_members(lark, schema, root)} "}}"'
        case "object":
            extra = schema.get("additionalProperties")
            member = f'/[A-Za-z0-9_$.-]+/ ":" {_gemma_value(lark, extra, root)}'
            return f'"{{" {_comma_separated(member, 0, 0 if extra is False else None)} "}}"'
    return _scalar_or_json(lark, schema, root)


def _gemma_members(lark: LarkBuilder, schema: Schema, root: Schema) -> str:
    """Members in the template's order. Any up to the first required one may come first, without a comma."""
    leading = following = ""
    ordered = sorted(_members(lark, schema), key=lambda member: member[0].lower())
    for key, value, required in reversed(ordered):
        member = f"{quoted(key + ':')} {_gemma_value(lark, value, root)}"
        first, after_comma = f"{member} {following}", f'"," {member}'
        lark.budget.spend(size=len(first))
        leading = first if required or not leading else either([first, leading])
        following = f"{after_comma if required else optional(after_comma)} {following}"
    return leading if any(required for _, _, required in ordered) else optional(leading)


def _comma_separated(item: str, minimum: int, maximum: int | None) -> str:
    if maximum == 0:
        return ""
    more = "" if maximum == 1 else f'("," {item}){{{max(minimum - 1, 0)},{maximum - 1 if maximum else ""}}}'
    return f"{item} {more}" if minimum else optional(f"{item} {more}")


def _options(lark: LarkBuilder, schema: object, root: Schema) -> list[Schema]:
    """The schema's alternatives, each with a type."""
    options: list[Schema] = []
    for option in alternatives(schema, root, lark.budget):
        if keywords := _UNENFORCED & option.keys():
            raise HeadraceError(f"this model's calls cannot be forced to a schema with {min(keywords)!r}")
        options += [option] if "type" in option else [{**option, "type": kind} for kind in _TYPES]
    if not options:
        raise HeadraceError("a tool's schema refers only to itself")
    return options


def _members(lark: LarkBuilder, schema: Schema) -> list[tuple[str, object, bool]]:
    """Each property's key and schema, and whether it is required."""
    listed = as_list(schema.get("required"))
    lark.budget.spend(len(properties(schema)) + len(listed))
    required = dict.fromkeys(listed)
    schemas = {**properties(schema), **{key: {} for key in required if key not in properties(schema)}}
    return [(key, value, key in required) for key, value in schemas.items() if value is not False]


def _scalar_or_json(lark: LarkBuilder, schema: Schema, root: Schema) -> str:
    words = {"boolean": ["true", "false"], "null": ["null"]}.get(schema["type"])
    if words is None:
        definitions = {key: as_schema(root[key]) for key in ("$defs", "definitions") if key in root}
        return lark.json({**definitions, **schema})
    if "const" in schema:
        words = [json.dumps(schema["const"])]
    return either(map(quoted, words + [python for python, word in PYTHON_WORDS.items() if word in words]))


def _string_patterns(schema: Schema) -> Iterator[str]:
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


def _optional_newlines(lark: LarkBuilder, text: str) -> str:
    """Matches `text` with or without each newline, in which the templates of one family differ."""
    return ' "\\n"? '.join(map(lark.literal, text.split("\n")))
