"""Byte-level BPE, which a file calls `gpt2`."""

import re

import tokenizers

from headrace.errors import HeadraceError, ModelError
from headrace.text.pretokenizers import RULES
from headrace.text.vocabulary import Vocabulary

# A token spells each of its bytes as one visible character: itself if it can, or else one from U+0100 on.
_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_INVISIBLE = [byte for byte in range(256) if byte not in _VISIBLE]
_BYTE_OF = {chr(byte): byte for byte in _VISIBLE} | {chr(256 + n): byte for n, byte in enumerate(_INVISIBLE)}

# The regex engine of `tokenizers` panics after ten million steps back in one match.
_LONGEST_RUN = 1_000_000
_RUN = re.compile(r"\s++|[A-Za-z\x80-\U0010ffff]++")


class BytePairs:
    def __init__(self, vocabulary: Vocabulary) -> None:
        metadata = vocabulary.metadata
        name = metadata.text("tokenizer.ggml.pre")
        if name not in RULES:
            raise ModelError(
                f"{metadata.path}: the pre-tokenizer {name!r} (tokenizer.ggml.pre) is not implemented; "
                f"these are: {', '.join(sorted(RULES))}"
            )
        rule = RULES[name]
        self.adds_bos = rule.adds_bos
        self._size = len(vocabulary.texts)

        # A byte with no token is dropped, but only after it has kept its neighbours from merging.
        absent = [letter for letter in _BYTE_OF if letter not in vocabulary.ids]
        ids = vocabulary.ids | {letter: self._size + n for n, letter in enumerate(absent)}
        model = tokenizers.models.BPE(ids, vocabulary.read_merges(), ignore_merges=rule.ignore_merges)
        self._tokenizer = tokenizers.Tokenizer(model)
        self._tokenizer.pre_tokenizer = rule.splitter()

    def encode(self, texts: list[str]) -> list[list[int]]:
        for text in texts:
            for start in range(0, len(text) - _LONGEST_RUN + 1, _LONGEST_RUN):
                if _RUN.fullmatch(text, start, start + _LONGEST_RUN):
                    raise HeadraceError(f"the text has an unbroken run of {_LONGEST_RUN:,} letters or spaces")
        encodings = self._tokenizer.encode_batch_fast(texts, add_special_tokens=False)
        return [[token for token in encoding.ids if token < self._size] for encoding in encodings]

    @staticmethod
    def unspell(text: str) -> bytes:
        """The bytes that an ordinary token stands for."""
        try:
            return bytes(map(_BYTE_OF.__getitem__, text))
        except KeyError:  # an added token that the converter typed as ordinary
            return text.encode()
