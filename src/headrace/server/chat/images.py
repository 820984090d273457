"""Carries images through a chat, whose messages are text, and puts them into its prompt.

An image stands in a message as its base64 between two marks, and in the template's input as its number.
"""

import re
import secrets
from collections.abc import Iterable, Sequence
from dataclasses import replace

from headrace.formats.image import ImageFile, read_images
from headrace.server.chat.conversation import Chat
from headrace.server.json_io import Json

_MARK = f"image{secrets.token_hex(16)}"  # no text can foresee it, and no template changes letters and digits


def inline(source: str) -> str:
    return f"{_MARK}{source}{_MARK}"


def as_parts(text: str) -> str | list[Json]:
    """The reverse of reading content: for storing it, since the mark is one process's."""
    if _MARK not in text:
        return text
    parts = (
        {"type": "input_image", "image_url": part} if index % 2 else {"type": "text", "text": part}
        for index, part in enumerate(_split(text))
    )
    return [part for part in parts if part.get("text") != ""]


def take_images(chat: Chat) -> tuple[Chat, list[ImageFile]]:
    """Replaces each image with its number."""
    sources = list[str]()

    def numbered(text: str) -> str:
        parts = _split(text)
        for index in range(1, len(parts), 2):
            sources.append(parts[index])
            parts[index] = inline(str(len(sources) - 1))
        return "".join(parts)

    messages = [
        replace(one, text=numbered(one.text), reasoning=numbered(one.reasoning)) for one in chat.messages
    ]
    return replace(chat, messages=messages), read_images(sources)


def put_images(prompt: str, images: Sequence[ImageFile]) -> Iterable[str | ImageFile]:
    """Splits a rendered prompt at the numbers."""
    parts = enumerate(re.split(f"{_MARK}([0-9]+){_MARK}", prompt))
    return (images[int(part)] if index % 2 else part for index, part in parts)


def _split(text: str) -> list[str]:
    """Texts and images in turn. The line break that joins two parts is not wanted beside an image."""
    parts = text.split(_MARK)
    for index in range(1, len(parts) - 1, 2):
        parts[index - 1], parts[index + 1] = (
            parts[index - 1].removesuffix("\n"),
            parts[index + 1].removeprefix("\n"),
        )
    return parts
