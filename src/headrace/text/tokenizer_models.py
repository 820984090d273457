"""The tokenization algorithm for each value of `tokenizer.ggml.model`."""

import heapq
import re
from functools import cache

from headrace import limits
from headrace.errors import HeadraceError, ModelError
from headrace.text.bpe import BYTE_OF, byte_level_encoder, character_encoder
from headrace.text.pretokenizers import RULES
from headrace.text.vocabulary import Vocabulary

_SPACE = "▁"
_LINE_OR_BREAKS = re.compile(r"[^\n]+|\n+")
# The regex engines of `tokenizers` fail on a match of several million characters.
_LONGEST_RUN = limits.RUN_CHARACTERS
_RUN = re.compile(r"\s++|[A-Za-z\x80-\U0010ffff]++")


class ByteLevelBpe:
    """`gpt2`: ranked merges of bytes, within the words of a pre-tokenizer."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        metadata = vocabulary.metadata
        name = metadata.text("tokenizer.ggml.pre")
        if name not in RULES:
            raise ModelError(
                f"{metadata.path}: the pre-tokenizer {name!r} (tokenizer.ggml.pre) is not implemented; "
                f"these are: {', '.join(sorted(RULES))}"
            )
        rule, merges = RULES[name], vocabulary.read_merges()
        self.adds_bos = rule.adds_bos
        self._encode = byte_level_encoder(vocabulary.ids, merges, rule.patterns, rule.ignore_merges)

    def encode(self, texts: list[str]) -> list[list[int]]:
        for text in texts:
            for start in range(0, len(text) - _LONGEST_RUN + 1, _LONGEST_RUN):
                if _RUN.fullmatch(text, start, start + _LONGEST_RUN):
                    raise HeadraceError(f"the text has an unbroken run of {_LONGEST_RUN:,} letters or spaces")
        return self._encode(texts)

    @staticmethod
    def token_bytes(text: str) -> bytes:
        """The bytes of a token of type NORMAL."""
        try:
            return bytes(map(BYTE_OF.__getitem__, text))
        except KeyError:  # an added token that the converter typed as NORMAL
            return text.encode()


def _metaspace_bytes(text: str) -> bytes:
    return text.replace(_SPACE, " ").encode()


class CharacterBpe:
    """`gemma4`: ranked merges of characters, over a whole line at a time."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        key = "tokenizer.ggml.metaspace.prepend_scheme"
        if (scheme := vocabulary.metadata.text(key, "never")) != "never":
            raise ModelError(f"{vocabulary.metadata.path}: {key} = {scheme!r} is not implemented")
        self._ids = vocabulary.ids
        self._encode = character_encoder(vocabulary.ids, vocabulary.read_merges())

    def encode(self, texts: list[str]) -> list[list[int]]:
        split = [_LINE_OR_BREAKS.findall(text.replace(" ", _SPACE)) for text in texts]
        distinct = list({word for words in split for word in words})
        ids = dict(zip(distinct, self._encode(distinct), strict=True))
        # A run of line breaks that is in the vocabulary is one token, whether or not merges lead to it.
        ids |= {word: [self._ids[word]] for word in distinct if word[0] == "\n" and word in self._ids}
        return [[token for word in words for token in ids[word]] for words in split]

    token_bytes = staticmethod(_metaspace_bytes)


class SentencePieceBpe:
    """`llama`: merges neighbors in order of the merged token's score."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        # Merges must not make a control token of text that only spells one.
        self._ids = {
            text: token for text, token in vocabulary.ids.items() if token not in vocabulary.controls
        }
        self._scores: list[float] = vocabulary.per_token("scores", 0.0).tolist()
        self._prefix = " " if vocabulary.metadata.flag("tokenizer.ggml.add_space_prefix", True) else ""
        # Nothing merges across a space unless some token has the same character before one.
        joined = {part[-1] for text in vocabulary.texts for part in text.split(_SPACE)[:-1] if part}
        self._word_start = re.compile(f"(?<![{re.escape(''.join(joined))}{_SPACE}])(?={_SPACE})")

    def encode(self, texts: list[str]) -> list[list[int]]:
        encode_word = cache(self._encode_word)
        return [[token for word in self._words(text) for token in encode_word(word)] for text in texts]

    token_bytes = staticmethod(_metaspace_bytes)

    def _words(self, text: str) -> list[str]:
        return self._word_start.split((self._prefix + text).replace(" ", _SPACE))

    def _encode_word(self, word: str) -> list[int]:
        limits.check("the text", len(word), limits.RUN_CHARACTERS, "characters in an unbroken run")
        # A symbol is identified by its start. `ends[start]` is 0 once it has merged into the one before.
        ends = list(range(1, len(word) + 1))
        previous = list(range(-1, len(word)))
        pairs: list[tuple[float, int, int, int]] = []  # a heap: the best score first, then the leftmost

        def push_pair(start: int, middle: int) -> None:
            if start >= 0 and middle < len(word):
                token = self._ids.get(word[start : ends[middle]])
                if token is not None:
                    heapq.heappush(pairs, (-self._scores[token], start, middle, ends[middle]))

        for start in range(len(word)):
            push_pair(start, start + 1)
        while pairs:
            _, start, middle, end = heapq.heappop(pairs)
            if ends[start] == middle and ends[middle] == end:
                ends[start], ends[middle], previous[end] = end, 0, start
                push_pair(previous[start], start)
                push_pair(start, end)
        return [token for start, end in enumerate(ends) if end for token in self._symbol_ids(word[start:end])]

    def _symbol_ids(self, symbol: str) -> list[int]:
        if symbol in self._ids:
            return [self._ids[symbol]]
        try:
            return [self._ids[f"<0x{byte:02X}>"] for byte in symbol.encode()]
        except KeyError:
            raise HeadraceError(f"the model has no token for {symbol!r}, nor for its bytes") from None
