"""Byte-level BPE, which a file calls `gpt2`."""

import re

from headrace import limits
from headrace.errors import HeadraceError, ModelError
from headrace.text.bpe import BYTE_OF, byte_level_encoder
from headrace.text.pretokenizers import RULES
from headrace.text.vocabulary import Vocabulary

# The regex engines of `tokenizers` fail on a match of several million characters.
_LONGEST_RUN = limits.RUN_CHARACTERS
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
        merges = vocabulary.read_merges()
        self._encode = byte_level_encoder(vocabulary.ids, merges, rule.patterns, rule.ignore_merges)

    def encode(self, texts: list[str]) -> list[list[int]]:
        for text in texts:
            for start in range(0, len(text) - _LONGEST_RUN + 1, _LONGEST_RUN):
                if _RUN.fullmatch(text, start, start + _LONGEST_RUN):
                    raise HeadraceError(f"the text has an unbroken run of {_LONGEST_RUN:,} letters or spaces")
        return self._encode(texts)

    @staticmethod
    def unspell(text: str) -> bytes:
        """The bytes that an ordinary token stands for."""
        try:
            return bytes(map(BYTE_OF.__getitem__, text))
        except KeyError:  # an added token that the converter typed as ordinary
            return text.encode()
