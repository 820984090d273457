"""A model's chat template, rendered in a sandbox and as `transformers` renders it."""

import json
from collections.abc import Mapping, Sequence
from copy import deepcopy
from datetime import datetime
from functools import cached_property
from typing import Any, NoReturn

import jinja2
from jinja2 import ext, nodes, parser

from headrace.errors import HeadraceError, ModelError
from headrace.formats.metadata import Metadata
from headrace.text.messages import check_form, check_rendered
from headrace.text.sandbox import BoundedSandbox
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
