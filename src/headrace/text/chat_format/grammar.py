"""Grammars for tool calls."""

from collections.abc import Iterator, Mapping
from itertools import takewhile

from headrace.text.chat_format.argument_grammar import GemmaRules, NestedRules, PythonRules, TagRules
from headrace.text.chat_format.harmony import CHANNEL, CONSTRAIN, MESSAGE
from headrace.text.chat_format.lark import LarkBuilder, either, optional, quoted
from headrace.text.chat_format.syntax import (
    CallSyntax,
    Element,
    Field,
    JsonCall,
    NestedArguments,
    TaggedArguments,
)
from headrace.text.json_schema import enforceable
from headrace.text.schemas import Schema

_ID = "/[A-Za-z0-9]{9}/"  # Mistral's templates reject any other id
_INDEX = "/[0-9]{1,6}/"


def marker_calls(lark: LarkBuilder, syntax: CallSyntax, tools: Mapping[str, Schema], prompt: str) -> str:
    first, *inner, last = syntax.call
    options = [
        list(_call(lark, inner, name, _object(lark, parameters))) for name, parameters in tools.items()
    ]
    # What all tools start with is written once, so that the matcher follows each tool only from its name on.
    columns = takewhile(lambda column: len(set(column)) == 1, zip(*options, strict=True))
    shared = [column[0] for column in columns]
    choice = either(lark.named(" ".join(option[len(shared) :])) for option in options) if options[1:] else ""
    call = lark.named(f"{' '.join(shared)} {choice} {lark.markup(str(last))}")
    lead = "" if prompt.endswith(syntax.lead) else lark.markup(syntax.lead)
    more = f"({lark.markup(syntax.separator + str(first))} {call})*" if syntax.parallel else ""
    return f"{lead} {call} {more} {lark.markup(syntax.closing)}"


def harmony_call(lark: LarkBuilder, tools: Mapping[str, Schema]) -> str:
    """Allows the recipient before the channel, as the template has it, or after, as the model mostly does."""
    channel, recipient = lark.literal(CHANNEL + "commentary"), lark.literal(" to=functions.")
    bodies = {
        quoted(name): lark.named(harmony_json(lark, _object(lark, schema))) for name, schema in tools.items()
    }
    before = lark.named(either(lark.named(f"{name} {channel} {body}") for name, body in bodies.items()))
    after = lark.named(either(lark.named(f"{name} {body}") for name, body in bodies.items()))
    return either([f"{recipient} {before}", f"{channel} {recipient} {after}"])


def harmony_json(lark: LarkBuilder, schema: Schema) -> str:
    content_type = lark.named(f'" "? ({lark.literal(CONSTRAIN)} " "?)? "json"')
    return f"{content_type}? {lark.literal(MESSAGE)} {lark.json(schema)}"


def _call(lark: LarkBuilder, elements: list[Element], name: str, parameters: Schema) -> Iterator[str]:
    for element, following in zip(elements, [*elements[1:], None], strict=True):
        match element:
            case str() if following is Field.ID:  # models often leave out an id that follows the name
                yield optional(f"{lark.markup(element)} {_ID}")
            case str():
                yield lark.markup(element)
            case Field.NAME:
                yield quoted(name)
            case Field.NUMBERED_NAME:
                yield f"{quoted(f'functions.{name}:')} {_INDEX}"
            case Field.ID:
                yield "/[A-Za-z0-9_-]{1,40}/" if element is elements[0] else ""
            case Field.INDEX:
                yield _INDEX
            case Field.JSON:
                yield lark.json(parameters)
            case Field.GEMMA:
                yield GemmaRules(lark, parameters).arguments()
            case Field.PYTHON:
                yield PythonRules(lark, parameters).arguments()
            case TaggedArguments():
                yield TagRules(lark, parameters, element).arguments()
            case NestedArguments(prefix):
                yield NestedRules(lark, parameters, prefix).arguments()
            case JsonCall():
                yield from _envelope(lark, element, name, parameters)


def _envelope(lark: LarkBuilder, envelope: JsonCall, name: str, parameters: Schema) -> Iterator[str]:
    """Written out, because a schema nested in another would lose the root of its references."""
    values = {Field.NAME: quoted(quoted(name)), Field.JSON: lark.json(parameters)}
    values |= {Field.ID: f'"\\"" {_ID} "\\""', Field.INDEX: f'("\\"" {_INDEX} "\\"" | {_INDEX})'}
    for at, (key, field) in enumerate(envelope.members or [(name, Field.JSON)]):
        head = quoted(f"{',' + envelope.space if at else '{'}{quoted(key)}:{envelope.space}")
        yield from (
            [optional(f"{head} {values[field]}")] if field is Field.ID and at else [head, values[field]]
        )
    yield '"}"'


def _object(lark: LarkBuilder, parameters: Schema) -> Schema:
    """The schema of a tool's arguments. A tool that declares no parameters takes none."""
    return enforceable({**(parameters or {"properties": {}}), "type": "object"}, lark.budget)
