"""/markdown: turns a reply into HTML for the page, as it streams.

HTML in the text stays text, an image becomes a link, and only web and mail addresses are linked.
"""

import re
import time
from typing import NamedTuple

from markdown_it import MarkdownIt
from markdown_it.rules_block import StateBlock
from markdown_it.rules_inline import StateInline
from pydantic import BaseModel, Field
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from headrace import limits
from headrace.server.admission import in_thread
from headrace.server.json_io import json_response, parsed_body, post

_OPEN_BLOCKS = 2  # the last block may yet join the one before, as "2" does by becoming "2. An item"
_LINE_END = re.compile(r"\r\n?|\n")
_FORMULA = re.compile(
    r"\\\([^`]{1,500}?\\\) | \\\[[^`]{1,500}?\\\] | \$\$[^`$]+\$\$ | \$(?!\s)[^`$\n]+(?<![\s*])\$(?!\d)",
    re.VERBOSE,
)


class Rendered(NamedTuple):
    """A text in two parts, so that a stream is not parsed from its start again and again."""

    closed: str  # the HTML of the blocks that no further text can change
    open: str  # the HTML of the rest
    open_text: str  # its source, to be sent again with what follows


class _Body(BaseModel):
    text: str = Field(max_length=limits.MARKDOWN_CHARACTERS)


class _Parser(MarkdownIt):
    def __init__(self) -> None:
        super().__init__("js-default", {"html": False, "breaks": True})
        self.disable(["image", "reference"])  # a reference would make one block depend on another
        self.inline.ruler.before("escape", "formula", _keep_formula)
        self.inline.ruler.before("text", "limits", _check_limits)
        # A table asks the rules that may end a quote about each of its rows.
        self.block.ruler.before("table", "limits", _check_limits, {"alt": ["blockquote"]})

    def validateLink(self, url: str) -> bool:
        return url.lower().startswith(("http://", "https://", "mailto:"))


def _keep_formula(state: StateInline, silent: bool) -> bool:
    """Keeps LaTeX as it was written. Markdown would drop its backslashes, and take `*` for emphasis."""
    formula = _FORMULA.match(state.src, state.pos, state.posMax)
    if formula is None:
        return False
    if not silent:
        state.pending += formula[0]
    state.pos = formula.end()
    return True


def _check_limits(state: StateBlock | StateInline, *_: object) -> bool:
    """A rule that matches nothing."""
    spent = int(1e3 * (time.thread_time() - state.env["started"]))
    limits.check("text", spent, limits.MARKDOWN_MS, "ms to parse")
    limits.check("text", state.level, limits.MARKDOWN_NESTING, "levels of nesting")
    return False


_PARSER = _Parser()


def render(text: str) -> Rendered:
    tokens = _PARSER.parse(text, {"started": time.thread_time()})
    for token in tokens:
        if style := token.attrs.pop("style", None):  # of a table's cell; the page allows no inline style
            token.attrs["class"] = str(style).removeprefix("text-align:")
    blocks = [(index, token.map[0]) for index, token in enumerate(tokens) if token.level == 0 and token.map]
    index, line = blocks[-_OPEN_BLOCKS] if len(blocks) > _OPEN_BLOCKS else (0, 0)
    closed, open = (
        _PARSER.renderer.render(part, _PARSER.options, {}) for part in (tokens[:index], tokens[index:])
    )
    return Rendered(closed, open, _LINE_END.split(text, line)[-1] if line else text)


def routes() -> list[Route]:
    async def markdown(http: Request) -> Response:
        async with parsed_body(http, _Body) as body:
            rendered = await in_thread(lambda: render(body.text))
        return json_response(rendered._asdict())

    return [post("/markdown", markdown)]
