"""Grammars that force a reply to be calls, or a JSON answer, after any reasoning."""

from collections.abc import Mapping

from headrace.text.replies.arguments import gemma, tagged
from headrace.text.replies.harmony import CHANNEL, END, MESSAGE, START
from headrace.text.replies.lark import Lark, either, optional, quoted
from headrace.text.replies.schemas import Schema
from headrace.text.replies.syntax import Calls, Element, Envelope, Field, Maybe, Tags, Thinking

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
