"""Gemma 4's BPE, which a file calls `gemma4`: ranked merges of characters, over a whole line at a time."""

import re

from headrace.errors import ModelError
from headrace.text.bpe import character_encoder
from headrace.text.vocabulary import Vocabulary

_SPACE = "▁"
_LINE_OR_BREAKS = re.compile(r"[^\n]+|\n+")


class CharacterPairs:
    def __init__(self, vocabulary: Vocabulary) -> None:
        key = "tokenizer.ggml.metaspace.prepend_scheme"
        if (scheme := vocabulary.metadata.text(key, "never")) != "never":
            raise ModelError(f"{vocabulary.metadata.path}: {key} = {scheme!r} is not implemented")
        self._ids = vocabulary.ids
        self._encode = character_encoder(vocabulary.ids, vocabulary.read_merges())

    def encode(self, texts: list[str]) -> list[list[int]]:
        cut = [_LINE_OR_BREAKS.findall(text.replace(" ", _SPACE)) for text in texts]
        distinct = list({word for words in cut for word in words})
        ids = dict(zip(distinct, self._encode(distinct), strict=True))
        # A run of line breaks that is in the vocabulary is one token, whether or not merges lead to it.
        ids |= {word: [self._ids[word]] for word in distinct if word[0] == "\n" and word in self._ids}
        return [[token for word in words for token in ids[word]] for words in cut]

    @staticmethod
    def unspell(text: str) -> bytes:
        """The bytes that an ordinary token stands for."""
        return text.replace(_SPACE, " ").encode()
