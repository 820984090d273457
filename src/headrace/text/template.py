"""A model's chat template, rendered in a sandbox and as `transformers` renders it."""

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
from headrace.text.message_checks import check_form, check_rendered
from headrace.text.tokenizer import Tokenizer

_KEY = "tokenizer.chat_template"


class ChatTemplate:
    """Nothing is read until first use, so a model with no sound template still completes plain text."""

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
        """Raises if the template would leave a message out, which `render` does not check."""
        check_form(messages, self.source)
        rendered = self.render(messages, add_generation_prompt, **variables)
        check_rendered(messages, lambda marked: self.render(marked, add_generation_prompt, **variables))
        return self.tokenize(rendered)

    def tokenize(self, rendered: str) -> list[int]:
        """The ids are led by one BOS if the model wants it, whoever writes it."""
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
        environment = BoundedSandbox(
            trim_blocks=True, lstrip_blocks=True, extensions=[ext.loopcontrols, _GenerationTag]
        )
        environment.filters["tojson"] = _to_json
        environment.globals["raise_exception"] = _refuse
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
    """Jinja's own filter sorts keys and escapes HTML; models were not trained on that."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **layout)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


# MERGED: Jinja's sandbox, with limits on the work and the output of one rendering.
class _Steps(threading.local):
    taken = 0


class _BoundedTemplate(jinja2.Template):
    environment: "BoundedSandbox"

    def render(self, *args: Any, **kwargs: Any) -> str:
        self.environment.steps.taken = 0
        output = limits.Budget(limits.TEXT_CHARACTERS, "characters")
        pieces = []
        for piece in self.generate(*args, **kwargs):
            output.spend("the prompt", len(piece))
            pieces.append(piece)
        return "".join(pieces)


class BoundedSandbox(SandboxedEnvironment):
    """A step is one look-up of an attribute or an item, which any loop over messages needs."""

    template_class = _BoundedTemplate

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.steps = _Steps()

    def getattr(self, obj: Any, attribute: str) -> Any:
        self._step()
        return super().getattr(obj, attribute)

    def getitem(self, obj: Any, argument: Any) -> Any:
        self._step()
        return super().getitem(obj, argument)

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        """Long loops poll a namespace's flag. It holds only what the template put there."""
        if type(obj) is Namespace:
            return not attr.startswith("_")
        return super().is_safe_attribute(obj, attr, value)

    def _step(self) -> None:
        self.steps.taken += 1
        if self.steps.taken > limits.TEMPLATE_STEPS:
            raise limits.LimitError("messages", limits.TEMPLATE_STEPS, "steps in the template")
