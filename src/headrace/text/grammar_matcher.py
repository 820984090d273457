"""Constrained decoding: computes the tokens that a grammar allows next, with llguidance."""

import functools
import re
from collections.abc import Collection, Sequence

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from headrace.text.gbnf import resolve_tokens
from headrace.text.grammar import prepare
from headrace.text.grammar_limits import GrammarError

# With forcing, llguidance would tokenize a grammar's fixed text itself. Without, the model chooses how.
_NO_FORCING = '\n%llguidance {"no_forcing": true}'
# Ten times the defaults, since GBNF is parsed by the character. The work for one token stays under a second.
_PARSER_LIMITS = LLParserLimits(max_items_in_row=20_000, step_max_items=500_000, verbose_errors=False)
_DETAILS = re.compile(r"\n( *\d+ \| |<non-verbose/>|<backtrace>)")  # what follows an error's reason
_REASON_LENGTH = 400
_CACHED_GRAMMARS = 8  # an agent sends the same one at every turn


class GrammarMatcher:
    """One reply's position in its grammar. `allowed` has the ids that may come next, ascending."""

    def __init__(self, matcher: LLMatcher, stops: Collection[int], banned: Collection[int]) -> None:
        self._matcher = matcher
        self._stops = list(stops)
        self._banned = list(banned)
        self._update_mask()

    def advance(self, token: int) -> None:
        """Consumes `token`, which must be in `allowed` and not a stop token."""
        self._matcher.consume_token(token)
        self._update_mask()

    def _update_mask(self) -> None:
        mask = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8)[:-1] != 0
        if self._matcher.is_error():
            raise GrammarError(f"the grammar failed during the reply: {_reason(self._matcher)}")
        accepting = self._matcher.is_accepting()
        stops = [token for token in self._stops if accepting or (mask[token] and self._completes(token))]
        mask[self._stops + self._banned] = False
        self.complete = accepting and not mask.any()  # nothing more may follow
        mask[stops] = True
        mask[self._banned] = False
        self.allowed = np.flatnonzero(mask)
        if not (self.complete or self.allowed.size):
            raise GrammarError("the grammar failed during the reply: it allows no token that may be drawn")

    def _completes(self, token: int) -> bool:
        """Whether a stop token completes the grammar, which may itself end with one."""
        trial = self._matcher.deep_copy()
        return trial.consume_token(token) and trial.is_accepting()


class GrammarCompiler:
    """Compiles grammars for one vocabulary. Thread-safe."""

    def __init__(self, pieces: Sequence[bytes], controls: Collection[int], stops: Collection[int]) -> None:
        self._tokenizer = LLTokenizer(TokenizerWrapper(_Vocabulary(pieces, controls)))
        self._ids = {piece: token for token, piece in enumerate(pieces) if piece.startswith(b"<")}
        self._stops = stops
        self._compiled = functools.lru_cache(_CACHED_GRAMMARS)(self._compile)

    def start(self, grammar: str, banned: Collection[int] = ()) -> GrammarMatcher:
        return GrammarMatcher(self._compiled(grammar).deep_copy(), self._stops, banned)

    def _compile(self, grammar: str) -> LLMatcher:
        try:
            source = LLMatcher.grammar_from_lark(
                resolve_tokens(prepare(grammar), self._ids.get) + _NO_FORCING
            )
        except UnicodeEncodeError:
            raise GrammarError("the grammar is not valid Unicode: it has a lone surrogate") from None
        matcher = LLMatcher(self._tokenizer, source, log_level=0, limits=_PARSER_LIMITS)
        if matcher.is_error():
            raise GrammarError(f"the grammar does not compile: {_reason(matcher)}")
        return matcher


class _Vocabulary:
    """The input of `TokenizerWrapper`. Its EOS is an extra token, since a model may have none or several."""

    bos_token_id = None

    def __init__(self, pieces: Sequence[bytes], controls: Collection[int]) -> None:
        # llguidance takes a leading 0xFF to mark a special token. No UTF-8 text has that byte.
        self.tokens = [b"" if piece.startswith(b"\xff") else piece for piece in pieces] + [b"<the end>"]
        self.eos_token_id = len(pieces)
        self.special_token_ids = [*controls, self.eos_token_id]

    def __call__(self, text: bytes) -> list[int]:
        """Tokenizes nothing: only forcing would use the ids."""
        return []


def _reason(matcher: LLMatcher) -> str:
    reason = _DETAILS.split(matcher.get_error())[0].replace("NoExtensionBias", "no token can follow")
    half = _REASON_LENGTH // 2
    return reason if len(reason) <= _REASON_LENGTH else f"{reason[:half]} ... {reason[-half:]}"
