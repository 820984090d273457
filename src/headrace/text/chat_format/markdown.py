"""Follows a reply into and out of Markdown's code blocks and spans, where a call may be only quoted."""

import re

_FENCE = re.compile(r"[ \t]*(`{3,}(?=[^`]*\Z)|~{3,})(.*)")
_BACKTICKS = re.compile("`+")


class CodeTracker:
    def __init__(self) -> None:
        self._fence = ""  # of the open block
        self._line = ""  # the last, so far

    def add(self, text: str) -> None:
        *lines, self._line = (self._line + text).split("\n")
        for found in filter(None, map(_FENCE.match, lines)):
            if not self._fence:
                self._fence = found[1]
            elif found[1].startswith(self._fence) and not found[2].strip():
                self._fence = ""

    @property
    def delimiter(self) -> str:
        """What would close the code that the text ends in, or ""."""
        if self._fence:
            return self._fence
        opening = ""
        for run in _BACKTICKS.findall(self._line):
            opening = "" if run == opening else opening or run
        return opening

    @property
    def in_block(self) -> bool:
        return bool(self._fence)
