"""A chat reply as reasoning, text and tool calls, in the format that the model's template teaches."""

from headrace.text.replies.catalog import format_of
from headrace.text.replies.format import Format
from headrace.text.replies.parser import Parser

__all__ = ["Format", "Parser", "format_of"]
