"""Renders a model's chat template as `transformers` does, in a sandbox that limits work and output."""

import json
import threading
from collections.abc import Mapping, Sequence
from copy import deepcopy
from datetime import datetime
from functools import cached_property
from typing import Any, NoReturn

import jinja2
from jinja2 import ext, nodes, parser
from jinja2.sandbox import SandboxedEnvironment
from jinja2.utils import Namespace

from headrace import limits
from headrace.errors import HeadraceError, ModelError
from headrace.formats.metadata import Metadata
from headrace.text.message_checks import check_rendered, check_structure
from headrace.text.tokenizer import Tokenizer

_KEY = "tokenizer.chat_template"


class ChatTemplate:
    """Compiled on first use, so that a model without a valid template can still complete plain text."""

    def __init__(self, metadata: Metadata, tokenizer: Tokenizer) -> None:
        self._metadata = metadata
        self._tokenizer = tokenizer
        self.present = _KEY in metadata

    def render(
        self, messages: Sequence[Mapping[str, Any]], add_generation_prompt: bool = True, **variables: Any
    ) -> str:
        """`variables` are those that the template knows, such as `tools` or `enable_thinking`."""
        template, defaults = self._template, self.end_tokens
        try:
            return template.render(
                {"tools": None, "documents": None, **defaults, **deepcopy(variables)},
                messages=deepcopy(messages),
                add_generation_prompt=add_generation_prompt,
            )
        except Exception as error:  # a template is a program from the file, and can fail in any way
            raise HeadraceError(
                f"the chat template of {self._metadata.path} failed on these messages: {error}"
            ) from error

    def encode(
        self, messages: Sequence[Mapping[str, Any]], add_generation_prompt: bool = True, **variables: Any
    ) -> list[int]:
        """Renders and tokenizes. Unlike `render`, it raises if the template would leave a message out."""
        check_structure(messages, self.source)
        rendered = self.render(messages, add_generation_prompt, **variables)
        check_rendered(messages, lambda marked: self.render(marked, add_generation_prompt, **variables))
        return self.tokenize(rendered)

    def tokenize(self, rendered: str) -> list[int]:
        """Encodes a rendered prompt, and adds BOS if the model needs one that the template did not write."""
        tokenizer = self._tokenizer
        ids = tokenizer.encode(rendered, add_special=False)
        if tokenizer.adds_bos and tokenizer.bos is not None and ids[:1] != [tokenizer.bos]:
            return [tokenizer.bos, *ids]
        return ids

    @property
    def end_tokens(self) -> dict[str, str]:
        """The texts of `bos_token` and `eos_token`, for those that the model has."""
        tokens = {"bos_token": self._tokenizer.bos, "eos_token": self._tokenizer.eos}
        return {
            name: self._tokenizer.decode([t], special=True) for name, t in tokens.items() if t is not None
        }

    @property
    def source(self) -> str:
        if not self.present:
            raise ModelError(
                f"{self._metadata.path} has no chat template, so it can only continue plain text"
            )
        return self._metadata.text(_KEY)

    @cached_property
    def _template(self) -> jinja2.Template:
        # Kimi-K2's templates change lists, as llama.cpp lets them. So a template is given only copies.
        environment = _BoundedSandbox(
            trim_blocks=True, lstrip_blocks=True, extensions=[ext.loopcontrols, _GenerationTag]
        )
        environment.filters["tojson"] = _to_json
        environment.globals["raise_exception"] = _raise_exception
        environment.globals["strftime_now"] = lambda format: datetime.now().strftime(format)
        try:
            return environment.from_string(self.source)
        except (jinja2.TemplateError, SyntaxError, RecursionError) as error:
            raise ModelError(f"the chat template of {self._metadata.path} is broken: {error}") from error


class _GenerationTag(ext.Extension):
    """`{% generation %}` marks the assistant's text for training, and only passes it through here."""

    tags = {"generation"}  # noqa: RUF012 (jinja2 declares it for instances)

    def parse(self, parser: parser.Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _to_json(value: object, ensure_ascii: bool = False, **layout: Any) -> str:
    """Replaces Jinja's filter, which sorts keys and escapes HTML: models were not trained on that."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **layout)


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
        self._step()
        return super().getattr(obj, attribute)

    def getitem(self, obj: Any, argument: Any) -> Any:
        self._step()
        return super().getitem(obj, argument)

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        """A fast path for namespaces, which long loops poll. They hold only what the template set."""
        if type(obj) is Namespace:
            return not attr.startswith("_")
        return super().is_safe_attribute(obj, attr, value)

    def _step(self) -> None:
        self.steps.count += 1
        if self.steps.count > limits.TEMPLATE_STEPS:
            raise limits.LimitError("messages", limits.TEMPLATE_STEPS, "steps in the template")
