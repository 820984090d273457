"""A model's chat template, which turns messages into a prompt and its token ids."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from datetime import date
from functools import cached_property, partial
from typing import Any

import jinja2

from headrace.errors import HeadraceError, ModelError
from headrace.formats.metadata import Metadata
from headrace.text.escaping import Escaper, tag_names, unescape
from headrace.text.jinja import compile_template
from headrace.text.message_checks import Message, check_rendered, check_structure
from headrace.text.tokenizer import Tokenizer

_KEY = "tokenizer.chat_template"
_TOOL_USE_KEY = f"{_KEY}.tool_use"
_READS_FUNCTIONS = re.compile(r"\+ functions\b")  # FireFunction's takes the tools as text
_DELETES = re.compile(r"""replace\(['"](.)[^'"]*['"], *(?:''|"")\)""")  # as SmolLM3's does /no_think
_LOOKED_UP = re.compile(r"""[.'"](\w+)""")  # attributes, keys, and words that may be compared

# For each common variable, what some templates read in its place.
_ALIASES: dict[str, Callable[[Any], dict[str, Any]]] = {
    "enable_thinking": lambda on: {
        "thinking": on,
        "thinking_mode": "enabled" if on else "disabled",
        "thinking_budget": -1 if on else 0,
        "disable_reasoning": not on,
    },
    "reasoning_effort": lambda effort: {"reasoning_strength": effort, "thinking_effort": effort},
    "preserve_reasoning": lambda keep: {
        "preserve_thinking": keep,
        **dict.fromkeys(("clear_thinking", "drop_thinking", "truncate_history_thinking"), not keep),
    },
}

_ROLES = ("system", "developer", "user", "assistant", "tool")
_QUESTION, _ANSWER = ({"role": role, "content": f"MARK_{role}"} for role in ("user", "assistant"))
_CALL = {"id": "abcdefghi", "type": "function", "function": {"name": "look", "arguments": {"at": "it"}}}
_TOOL_ROUND: list[Message] = [
    {**_ANSWER, "reasoning_content": "Hm.", "tool_calls": [_CALL]},
    {"role": "tool", "tool_call_id": _CALL["id"], "content": "Seen."},
]


class ChatTemplate:
    """Compiled on first use, so that a model without a valid template can still complete plain text."""

    def __init__(self, metadata: Metadata, tokenizer: Tokenizer, source: str | None = None) -> None:
        """`source` replaces all of the file's templates."""
        self._metadata, self._tokenizer, self._source = metadata, tokenizer, source
        self.present = source is not None or _KEY in metadata or _TOOL_USE_KEY in metadata

    @property
    def source(self) -> str:
        if not self.present:
            raise ModelError(
                f"{self._metadata.path} has no chat template, so it can only continue plain text"
            )
        if self._source is not None:
            return self._source
        return self._metadata.text(_KEY if _KEY in self._metadata else _TOOL_USE_KEY)

    @cached_property
    def for_tools(self) -> "ChatTemplate":
        """The template for chats with tools, of which some files have a separate one."""
        if self._source is not None or _TOOL_USE_KEY not in self._metadata:
            return self
        return ChatTemplate(self._metadata, self._tokenizer, self._metadata.text(_TOOL_USE_KEY))

    @property
    def end_tokens(self) -> dict[str, str]:
        """The texts of `bos_token` and `eos_token`, for those that the model has."""
        tokens = {"bos_token": self._tokenizer.bos, "eos_token": self._tokenizer.eos}
        return {
            name: self._tokenizer.decode([t], special=True) for name, t in tokens.items() if t is not None
        }

    def check(self) -> None:
        """Raises if there is no template, or it does not compile."""
        _ = self._compiled

    def encode(
        self,
        messages: Sequence[Message],
        add_generation_prompt: bool = True,
        parse_special: bool = False,
        **variables: Any,
    ) -> list[int]:
        """Tokenizes `prompt`. Raises if the template would leave a message out."""
        template = self.for_tools if variables.get("tools") else self
        check_structure(messages, template.source)
        prompt = partial(
            template.prompt,
            add_generation_prompt=add_generation_prompt,
            parse_special=parse_special,
            variables=variables,
        )
        rendered = prompt(messages)
        check_rendered(messages, prompt)
        return self.tokenize(rendered)

    def prompt(
        self,
        messages: Sequence[Message],
        variables: Mapping[str, Any],
        add_generation_prompt: bool = True,
        parse_special: bool = False,
    ) -> str:
        """Renders for `tokenize`, with llama.cpp's defaults. Unless `parse_special`, all input is escaped."""
        if parse_special:
            messages, variables = deepcopy((messages, self._with_defaults(variables)))
        else:
            messages = [{key: self._escaper(one, key)(one[key]) for key in one} for one in messages]
            variables = {name: self._escape(value) for name, value in self._with_defaults(variables).items()}
        text = self._render(messages, add_generation_prompt, variables)
        # After calls that came with text, Gemma 4's ends the model's turn and opens no other.
        if add_generation_prompt and self._turn_end.strip() and text.endswith(self._turn_end):
            closed, opened = (
                self._sample([_QUESTION], add_generation_prompt=add, **variables) for add in (False, True)
            )
            text += opened[len(closed) :] if opened.startswith(closed) else ""
        return text

    def render(
        self, messages: Sequence[Message], add_generation_prompt: bool = True, **variables: Any
    ) -> str:
        """Renders as `transformers` does. `variables` are such as `tools` or `enable_thinking`."""
        return self._render(deepcopy(messages), add_generation_prompt, deepcopy(variables))

    def spells_tokens(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> bool:
        """Whether the input holds the spelling of a token that `prompt` would keep as text."""
        found = (self._escaper(one, key).finds(one[key]) for one in messages for key in one)
        return any(found) or self._escape.finds(variables)

    def tokenize(self, prompt: str) -> list[int]:
        """Encodes a rendered prompt, and adds BOS if the model needs one that the template did not write."""
        tokenizer = self._tokenizer
        ids = tokenizer.encode_escaped(prompt)
        if tokenizer.adds_bos and tokenizer.bos is not None and ids[:1] != [tokenizer.bos]:
            return [tokenizer.bos, *ids]
        return ids

    def _render(self, messages: Sequence[Message], add_generation_prompt: bool, variables: Message) -> str:
        template, today = self._compiled, date.today()
        defaults = {"tools": None, "documents": None, "datetime": f"{today:%b %d %Y}", **self.end_tokens}
        if _READS_FUNCTIONS.search(self.source):
            defaults["functions"] = json.dumps(variables.get("tools") or [], ensure_ascii=False, indent=2)
        try:
            return template.render(
                {**defaults, **variables}, messages=messages, add_generation_prompt=add_generation_prompt
            )
        except Exception as error:  # a template is a program from the file, and can fail in any way
            raise HeadraceError(
                f"the chat template of {self._metadata.path} failed on these messages: {unescape(str(error))}"
            ) from error

    @cached_property
    def _compiled(self) -> jinja2.Template:
        try:
            return compile_template(self.source)
        except (jinja2.TemplateError, SyntaxError, RecursionError) as error:
            raise ModelError(f"the chat template of {self._metadata.path} is broken: {error}") from error

    def _with_defaults(self, variables: Mapping[str, Any]) -> dict[str, Any]:
        given = {"preserve_reasoning": True, "date_string": f"{date.today():%d %b %Y}", **variables}
        aliases = (expand(given[name]) for name, expand in _ALIASES.items() if given.get(name) is not None)
        aliased = {name: value for alias in aliases for name, value in alias.items()}
        return {"enable_thinking": self._thinks, **aliased, **given}

    @cached_property
    def _thinks(self) -> bool:
        """Whether the template shows how reasoning is marked. If not, it would be taken for the answer."""
        on, off = (self._sample([_QUESTION], enable_thinking=switch) for switch in (True, False))
        ends = {sample.partition(_QUESTION["content"])[2] for sample in (on, off)}
        return len(ends) > 1 or "reasoning_content" in self.source

    @cached_property
    def _turn_end(self) -> str:
        """What follows a finished answer."""
        sample = self._sample([_QUESTION, _ANSWER], add_generation_prompt=False)
        return sample.partition(_ANSWER["content"])[2]

    def _escaper(self, message: Message, key: str) -> Escaper:
        is_reply = message.get("role") == "assistant" and key != "tool_calls"
        return self.escape_reply if is_reply else self._escape

    @cached_property
    def _escape(self) -> Escaper:
        """Escapes control tokens, and the user-defined ones that the template writes, such as `<tool_call>`.

        Other user-defined tokens are ordinary vocabulary, such as runs of spaces or HTML tags.
        """
        sample = self._sample([_QUESTION, *_TOOL_ROUND])  # some templates assemble their tokens from parts
        spellings = self._spellings(self.source + sample)
        names = tag_names(spellings).difference(_LOOKED_UP.findall(self.source), _ROLES)
        return Escaper(spellings, _DELETES.findall(self.source), names)

    @cached_property
    def escape_reply(self) -> Escaper:
        """Escapes control tokens, and those between turns. A `<think>` in a reply is the model's token."""
        after_answer = self._sample([_QUESTION, _ANSWER, _QUESTION]).partition(_ANSWER["content"])[2]
        between_turns = after_answer.partition(_QUESTION["content"])[0]
        return Escaper(self._spellings(between_turns), cuts="<")  # templates cut reasoning out, tags and all

    def _spellings(self, markup: str) -> frozenset[str]:
        specials = self._tokenizer.special_ids
        used = (text for text in specials if text in markup and text.strip() and not text.isalnum())
        return self._tokenizer.reserved_texts.union(used)

    def _sample(self, messages: Sequence[Message], **variables: Any) -> str:
        with suppress(HeadraceError):
            return self.render(messages, **variables)
        return ""
