"""Jinja as `transformers` sets it up for chat templates, in a sandbox that limits work and output."""

import json
import threading
from collections.abc import Iterator
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2 import ext, nodes, parser
from jinja2.sandbox import SandboxedEnvironment
from jinja2.utils import Namespace

from headrace import limits
from headrace.text.escaping import keep_escapes

_MISSING = object()
_DICT_ATTRIBUTES = frozenset(dir(dict))


def compile_template(source: str) -> jinja2.Template:
    """Kimi-K2's templates change lists, as llama.cpp lets them. So give a template only copies."""
    environment = _BoundedSandbox(
        trim_blocks=True, lstrip_blocks=True, extensions=[ext.loopcontrols, _GenerationTag]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _raise_exception
    environment.globals["strftime_now"] = lambda format: datetime.now().strftime(format)
    return environment.from_string(source)


class _GenerationTag(ext.Extension):
    """`{% generation %}` marks the assistant's text for training, and only passes it through here."""

    tags = {"generation"}  # noqa: RUF012 (jinja2 declares it for instances)

    def parse(self, parser: parser.Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _to_json(value: object, ensure_ascii: bool = False, **layout: Any) -> str:
    """Replaces Jinja's filter, which sorts keys and escapes HTML: models were not trained on that."""
    text = json.dumps(value, ensure_ascii=ensure_ascii, default=_listed, **layout)
    return keep_escapes(text) if ensure_ascii else text


def _listed(value: object) -> list[object]:
    """Filters such as `map` give a generator here, and a list in llama.cpp."""
    if not isinstance(value, Iterator):
        raise TypeError(f"{type(value).__name__} cannot be written as JSON")
    return list(value)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


class _StepCounter(threading.local):
    count = 0


class _BoundedTemplate(jinja2.Template):
    environment: "_BoundedSandbox"

    def render(self, *args: Any, **kwargs: Any) -> str:
        self.environment.steps.count = 0
        output = limits.Budget(limits.TEXT_CHARACTERS, "characters")
        pieces = []
        for piece in self.generate(*args, **kwargs):
            output.spend("the prompt", len(piece))
            pieces.append(piece)
        return "".join(pieces)


class _BoundedSandbox(SandboxedEnvironment):
    """Limits the steps of a rendering: lookups of attributes and items, which any loop needs."""

    template_class = _BoundedTemplate

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.steps = _StepCounter()

    def getattr(self, obj: Any, attribute: str) -> Any:
        """Has fast paths for messages and namespaces, which long loops poll. Both hold only data."""
        self._step()
        if type(obj) is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        if type(obj) is Namespace and not attribute.startswith("_"):
            found = getattr(obj, attribute, _MISSING)
            return self.undefined(obj=obj, name=attribute) if found is _MISSING else found
        return super().getattr(obj, attribute)

    def getitem(self, obj: Any, argument: Any) -> Any:
        self._step()
        return super().getitem(obj, argument)

    def _step(self) -> None:
        self.steps.count += 1
        if self.steps.count > limits.TEMPLATE_STEPS:
            raise limits.LimitError("messages", limits.TEMPLATE_STEPS, "steps in the template")
