"""Decodes text files as users save them: UTF-8, UTF-16 with a byte-order mark, or Windows-1252."""

import logging
from typing import NamedTuple

from headrace.errors import HeadraceError

log = logging.getLogger(__name__)
logging.getLogger("bs4.dammit").addHandler(logging.NullHandler())  # `decode` reports failures itself


class Decoded(NamedTuple):
    text: str  # without a byte-order mark, and with every line ended by LF
    encoding: str


def decode(content: bytes, name: object) -> Decoded:
    """Decodes `content`, as UTF-8 whenever that is valid. `name` is for messages."""
    from bs4 import UnicodeDammit  # slow to import, and `--help` does not need it

    found = UnicodeDammit(content, user_encodings=["utf-8", "windows-1252"])
    text, encoding = found.unicode_markup, found.original_encoding
    if not (text and encoding):
        return Decoded("", "utf-8")
    is_known = encoding.startswith(("utf", "windows-1252"))
    if "\0" in text or found.contains_replacement_characters or not is_known:
        raise HeadraceError(f"{name} is binary, or is text in an unknown encoding; save it as UTF-8")
    if encoding == "windows-1252":
        log.info("Reading %s as Windows-1252, since it is not UTF-8", name)
    return Decoded(text.replace("\r\n", "\n").replace("\r", "\n"), encoding)
