"""Encodes and decodes text with a GGUF file's vocabulary, giving the same ids as llama.cpp."""

import re
import threading
import unicodedata
from collections.abc import Iterator, Sequence
from itertools import accumulate, takewhile
from typing import TYPE_CHECKING

from gguf import TokenType

from headrace.errors import HeadraceError, ModelError
from headrace.formats.metadata import Metadata
from headrace.sizes import KIB, MIB
from headrace.text.detokenizer import Detokenizer
from headrace.text.escaping import check_unicode, unescape
from headrace.text.tokenizer_models import ByteLevelBpe, CharacterBpe, SentencePieceBpe
from headrace.text.vocabulary import Vocabulary

if TYPE_CHECKING:
    from headrace.text.grammar_matcher import GrammarCompiler

_ADD_BOS = "tokenizer.ggml.add_bos_token"
_ADD_EOS = "tokenizer.ggml.add_eos_token"
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")

_COUNT_CHUNK = 48 * KIB  # characters that `estimate_if_over` encodes at a time
_DIGIT_GROUP = 3  # many pre-tokenizers split a number in threes, from its start
# A cut changes only the tokens around it. At worst it spells out one token, a character at a time.
_TOKENS_PER_CUT = 256


class Tokenizer:
    """A GGUF file's tokenizer. Thread-safe."""

    def __init__(self, metadata: Metadata) -> None:
        self._model: ByteLevelBpe | CharacterBpe | SentencePieceBpe
        match metadata.text("tokenizer.ggml.model"):
            case "gpt2":
                vocabulary = Vocabulary(metadata, default_roles={})
                self._model = ByteLevelBpe(vocabulary)
                adds_bos = metadata.flag(_ADD_BOS, self._model.adds_bos)
            case "gemma4":
                vocabulary = Vocabulary(metadata, default_roles={})
                self._model = CharacterBpe(vocabulary)
                adds_bos = True  # early files say otherwise, and llama.cpp overrules them
            case "llama":
                vocabulary = Vocabulary(metadata, default_roles={"unknown": 0, "bos": 1, "eos": 2})
                self._model = SentencePieceBpe(vocabulary)
                adds_bos = metadata.flag(_ADD_BOS, True)
            case other:
                raise ModelError(
                    f"{metadata.path}: the tokenizer {other!r} (tokenizer.ggml.model) is not implemented; "
                    "these are: gemma4, gpt2, llama"
                )
        self._vocabulary = vocabulary
        self._pieces = list(map(self._read_piece, vocabulary.texts, vocabulary.types))
        self.size = len(vocabulary.texts)
        self.roles = vocabulary.roles
        self.bos = vocabulary.roles.get("bos")
        self.eos = vocabulary.roles.get("eos")
        self.stop_tokens = vocabulary.stop_tokens
        self.control_texts = frozenset(vocabulary.texts[token] for token in vocabulary.controls)
        # Control tokens, and user-defined ones.
        self.special_ids = {vocabulary.texts[token]: token for token in vocabulary.specials}
        # With those that the file declares as such, but that llama.cpp leaves visible: gpt-oss's markers.
        declared = vocabulary.per_token("token_type", TokenType.NORMAL) == TokenType.CONTROL
        self.reserved_texts = self.control_texts.union(
            text for text, token in self.special_ids.items() if declared[token]
        )
        self.suppressed_tokens = vocabulary.read_suppressed()
        self._prefix = self._required_token("bos") if adds_bos else []
        self._suffix = self._required_token("eos") if metadata.flag(_ADD_EOS, False) else []
        self.adds_bos = bool(self._prefix)
        self._grammars: GrammarCompiler | None = None
        self._compiler_lock = threading.Lock()

    @property
    def grammars(self) -> "GrammarCompiler":
        """The grammar compiler. It is built on first use, because it indexes the whole vocabulary."""
        from headrace.text.grammar_matcher import GrammarCompiler

        with self._compiler_lock:
            if self._grammars is None:
                self._grammars = GrammarCompiler(self._pieces, self._vocabulary.controls, self.stop_tokens)
            return self._grammars

    def encode(self, text: str, add_special: bool = True, parse_special: bool = True) -> list[int]:
        """`add_special` adds the BOS and EOS that the file asks for. Without `parse_special`, the text of
        a control token is ordinary text; a user-defined token, such as `<think>`, is one id either way.
        """
        check_unicode(text)
        ids = self._encode_parts(list(self._split_special(text, parse_special)))
        return self._prefix + ids + self._suffix if add_special else ids

    def encode_escaped(self, text: str) -> list[int]:
        """Encodes a prompt in which escaped special tokens are ordinary text. Adds no BOS or EOS."""
        parts = self._split_special(text, parse_special=True)
        return self._encode_parts([unescape(part) if isinstance(part, str) else part for part in parts])

    def decode(self, ids: Sequence[int], special: bool = False) -> str:
        """Omits control tokens unless `special`. Bytes that are not UTF-8 become U+FFFD."""
        self.check(ids)
        shown = ids if special else [token for token in ids if token not in self._vocabulary.controls]
        return b"".join(map(self._pieces.__getitem__, shown)).decode(errors="replace")

    def piece(self, token: int, special: bool = True) -> bytes:
        """One token's bytes, which may be part of a character."""
        self.check([token])
        return self._pieces[token] if special or token not in self._vocabulary.controls else b""

    def ends(self, ids: Sequence[int]) -> list[int]:
        """The byte offset at which each token ends in the decoded text."""
        return list(accumulate(map(len, map(self._pieces.__getitem__, ids))))

    def stream(self, special: bool = False) -> Detokenizer:
        return Detokenizer(lambda token: self.piece(token, special))

    def banned(self, ignore_eos: bool) -> frozenset[int]:
        """The tokens that must not be sampled."""
        return self.suppressed_tokens | self.stop_tokens if ignore_eos else self.suppressed_tokens

    def check(self, ids: Sequence[int]) -> None:
        """Raises if an id is outside the vocabulary."""
        for token in (min(ids, default=0), max(ids, default=0)):
            if not 0 <= token < self.size:
                raise HeadraceError(f"token id {token} is outside the vocabulary (0 to {self.size - 1})")

    def _encode_parts(self, parts: list[str | int]) -> list[int]:
        encoded = iter(self._model.encode([part for part in parts if isinstance(part, str)]))
        ids: list[int] = []
        for part in parts:
            ids += next(encoded) if isinstance(part, str) else [part]
        return ids

    def _split_special(self, text: str, parse_special: bool) -> Iterator[str | int]:
        """Yields special tokens' ids and the text between. If two overlap, the longer wins."""
        vocabulary = self._vocabulary
        found = []
        taken = bytearray(len(text))
        for token in vocabulary.specials:
            if not parse_special and token in vocabulary.controls:
                continue
            token_text, resume = vocabulary.texts[token], 0
            while (start := text.find(token_text, resume)) >= 0:
                end, resume = start + len(token_text), start + 1
                if taken.find(1, start, end) < 0:
                    taken[start:end] = b"\1" * len(token_text)
                    found.append((start, end, token))
                    resume = end
        done = 0
        for start, end, token in sorted(found):
            if start > done:
                yield text[done:start]
            yield token
            done = end
        if done < len(text):
            yield text[done:]

    def _read_piece(self, text: str, kind: int) -> bytes:
        if kind == TokenType.NORMAL:
            return self._model.token_bytes(text)
        if kind == TokenType.BYTE:
            if match := _BYTE_TOKEN.fullmatch(text):
                return bytes.fromhex(match[1])
            raise self._vocabulary.damaged(f"the byte token {text!r} is not written like <0x0A>")
        special = kind in (TokenType.CONTROL, TokenType.UNKNOWN, TokenType.USER_DEFINED)
        return text.encode() if special else b""

    def _required_token(self, role: str) -> list[int]:
        if role not in self._vocabulary.roles:
            raise self._vocabulary.damaged(f"it adds {role.upper()} but lacks tokenizer.ggml.{role}_token_id")
        return [self._vocabulary.roles[role]]


def estimate_if_over(
    tokenizer: Tokenizer, texts: Sequence[str], limit: int, parse_special: bool = True
) -> int | None:
    """Estimates the tokens in `texts` if they certainly exceed `limit`, and otherwise returns None.

    Counts chunk by chunk and stops at the limit, so it costs about as much as a text that just fits.
    """
    size = sum(len(text.encode(errors="replace")) for text in texts)
    if size <= min(max(6 * limit, 256 * KIB), 2 * MIB):  # likely to fit, or quick to count exactly
        return None
    tokens = cuts = seen = 0
    for text in texts:
        for chunk in _chunks(text):
            tokens += len(tokenizer.encode(chunk, add_special=False, parse_special=parse_special))
            cuts += len(chunk) < len(text)
            seen += len(chunk)
            if tokens - cuts * _TOKENS_PER_CUT > limit:
                return tokens * sum(map(len, texts)) // seen
    return None


def _chunks(text: str) -> Iterator[str]:
    """Splits text, but never inside a group of digits, which would change all later tokens of the number."""
    start = 0
    while len(text) - start > _COUNT_CHUNK:
        end = start + _COUNT_CHUNK
        digits = sum(1 for _ in takewhile(_is_digit, reversed(text[start:end])))
        end -= digits % _DIGIT_GROUP
        yield text[start:end]
        start = end
    yield text[start:]


def _is_digit(character: str) -> bool:
    return unicodedata.category(character).startswith("N")
