"""Wraps the BPE of the `tokenizers` library, and hides the differences between its versions 0.x and 1.x.

Both are supported because a fresh install takes 1.x, while `transformers` holds an environment at 0.x.
"""

import json
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import tokenizers

# The installed type stubs describe one version, so they cannot check the code for both.
_library: Any = tokenizers
_V1 = hasattr(tokenizers, "CompiledTokenizer")

# Byte-level BPE writes each byte as one visible character: itself if possible, or else one from U+0100 on.
_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_INVISIBLE = [byte for byte in range(256) if byte not in _VISIBLE]
BYTE_OF = {chr(byte): byte for byte in _VISIBLE} | {chr(256 + n): byte for n, byte in enumerate(_INVISIBLE)}
_CHARACTER_OF = {byte: character for character, byte in BYTE_OF.items()}

_LONGEST_WORD = 24  # characters that `split_words` keeps together

Encoder = Callable[[list[str]], list[list[int]]]
Merges = list[tuple[str, str]]


def to_byte_level(text: str) -> str:
    """`text` as a byte-level vocabulary writes it."""
    return text.encode().decode("latin-1").translate(_CHARACTER_OF)


def byte_level_encoder(
    ids: dict[str, int], merges: Merges, patterns: Sequence[str], ignore_merges: bool
) -> Encoder:
    """An encoder that splits text by each of `patterns` in turn, and merges the bytes of each word."""
    # An added token is written as plain text, and 1.x would match it against a whole word.
    is_byte_level = frozenset(BYTE_OF).issuperset
    vocabulary = {text: id for text, id in _with_every_byte(ids, BYTE_OF).items() if is_byte_level(text)}
    merges = [(left, right) for left, right in merges if left in vocabulary and right in vocabulary]
    return _encoder(_byte_level_tokenizer(vocabulary, merges, patterns, ignore_merges), len(ids))


def character_encoder(ids: dict[str, int], merges: Merges) -> Encoder:
    """An encoder that merges characters. One that has no token falls back to byte tokens, like <0x0A>."""
    complete = _with_every_byte(ids, [f"<0x{byte:02X}>" for byte in range(256)])
    return _encoder(_library.Tokenizer(_library.models.BPE(complete, merges, byte_fallback=True)), len(ids))


def split_words(text: str, patterns: Sequence[str]) -> list[str]:
    """The words that `patterns` split a short text into, in byte-level notation."""
    return _split_words(text, _byte_level_tokenizer({}, [], patterns, ignore_merges=False))


class TokenizerJson:
    """A checkpoint's `tokenizer.json`, without padding or truncation."""

    def __init__(self, text: str) -> None:
        self._tokenizer = tokenizer = _library.Tokenizer.from_str(text)
        if _V1:
            tokenizer.padding = tokenizer.truncation = None
        else:
            tokenizer.no_padding()
            tokenizer.no_truncation()
        self._compiled = tokenizer.compile() if _V1 else tokenizer
        # Serializing it again converts an old file to the current schema.
        self.description: dict[str, Any] = json.loads(tokenizer.to_str())
        for option in ("byte_fallback", "ignore_merges"):
            self.description["model"].setdefault(option, False)
        # From the file itself, since 1.x drops a post-processor that adds no tokens.
        self.has_post_processor = bool(json.loads(text).get("post_processor"))

    def encode(self, text: str, add_special: bool) -> list[int]:
        return list(self._compiled.encode(text, add_special_tokens=add_special).ids)

    def token(self, id: int) -> str:
        return str(self._compiled.id_to_token(id))

    def split_words(self, text: str) -> list[str] | None:
        """Like the function `split_words`. None if the file has no byte-level pre-tokenizer."""
        if not (self._tokenizer.pre_tokenizer and self.description["model"].get("byte_level", True)):
            return None
        return _split_words(text, self._tokenizer)


def _byte_level_tokenizer(
    ids: dict[str, int], merges: Merges, patterns: Sequence[str], ignore_merges: bool
) -> Any:
    steps = [_library.pre_tokenizers.Split(_library.Regex(pattern), "isolated") for pattern in patterns]
    if _V1:
        model = _library.models.BPE(ids, merges, ignore_merges=ignore_merges, byte_level=True)
    else:
        model = _library.models.BPE(ids, merges, ignore_merges=ignore_merges)
        steps.append(_library.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False))
    tokenizer = _library.Tokenizer(model)
    tokenizer.pre_tokenizer = _library.pre_tokenizers.Sequence(steps)
    return tokenizer


def _with_every_byte(ids: dict[str, int], byte_tokens: Iterable[str]) -> dict[str, int]:
    """Missing bytes get ids past the vocabulary's, so that they keep their neighbors from merging."""
    missing = [text for text in byte_tokens if text not in ids]
    return ids | {text: id for id, text in enumerate(missing, len(ids))}


def _encoder(tokenizer: Any, size: int) -> Encoder:
    """A batch encoder that drops ids past the vocabulary's `size`."""
    encode_batch = tokenizer.compile().encode_batch if _V1 else tokenizer.encode_batch_fast

    def encode(texts: list[str]) -> list[list[int]]:
        encodings = encode_batch(texts, add_special_tokens=False)
        return [[id for id in encoding.ids if id < size] for encoding in encodings]

    return encode


def _split_words(text: str, tokenizer: Any) -> list[str]:
    if not _V1:
        return [word for word, _ in tokenizer.pre_tokenizer.pre_tokenize_str(text)]
    # 1.x runs a pre-tokenizer only as part of a tokenizer, so it gets one in which every word is a token.
    sizes = range(1, _LONGEST_WORD + 1)
    words = {
        *BYTE_OF,
        *(to_byte_level(text[start : start + size]) for start in range(len(text)) for size in sizes),
    }
    whole = _byte_level_tokenizer({word: id for id, word in enumerate(words)}, [], (), ignore_merges=True)
    whole.pre_tokenizer, whole.piece_normalizer = tokenizer.pre_tokenizer, tokenizer.piece_normalizer
    return list(whole.compile().tokenize(text))
