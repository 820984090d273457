"""A GGUF file's tokens, their types and their special roles, interpreted as llama.cpp does."""

# ruff: noqa: RUF001 (DeepSeek spells its tokens with full-width bars)

from functools import cached_property

import numpy as np
from gguf import TokenType

from headrace.errors import ModelError
from headrace.formats.metadata import Metadata

# Files often leave these tokens undeclared or mistype them, so llama.cpp recognizes them by their text.
_STOPS = (
    *("</s>", "<eos>", "<EOT>", "_<EOT>", "[EOS]", "[EOT]", "[e~[", "<end_of_turn>", "<end_of_utterance>"),
    *("<|call|>", "<|calls|>", "<|flush|>", "<|return|>", "<|eom_id|>", "<|eot|>", "<|eot_id|>"),
    *("<|end|>", "<|end_of_text|>", "<|endoftext|>", "<|im_end|>", "<｜end▁of▁sentence｜>"),
    *("<turn|>", "<|tool_response>"),
)
_INFILL = {
    "fim_pre": "<|fim_prefix|> <fim-prefix> <fim_prefix> <｜fim▁begin｜> <PRE> ▁<PRE> <|code_prefix|>",
    "fim_suf": "<|fim_suffix|> <fim-suffix> <fim_suffix> <｜fim▁hole｜> <SUF> ▁<SUF> <|code_suffix|>",
    "fim_mid": "<|fim_middle|> <fim-middle> <fim_middle> <｜fim▁end｜> <MID> ▁<MID> <|code_middle|>",
    "fim_pad": "<|fim_pad|> <fim-pad> <fim_pad> <PAD> [PAD]",
    "fim_rep": "<|fim_repo|> <|repo_name|> <fim-repo> <REPO> <reponame>",
    "fim_sep": "<|file_sep|>",
}
_STOPPING_ROLES = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")

# gpt-oss's message markers stay in the decoded text, because the reply parser needs them.
_HARMONY_MARKERS = ("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>")


class Vocabulary:
    def __init__(self, metadata: Metadata, default_roles: dict[str, int]) -> None:
        self.metadata = metadata
        tokens = metadata.texts("tokenizer.ggml.tokens")
        self.texts = [text or f"[EMPTY_{token}]" for token, text in enumerate(tokens)]
        self.ids = {text: token for token, text in enumerate(self.texts)}
        if not self.texts:
            raise self.damaged("it has no tokens")
        if len(self.ids) < len(self.texts):
            twice = next(text for token, text in enumerate(self.texts) if self.ids[text] != token)
            raise self.damaged(f"the token {twice!r} appears twice")

        self.types: list[int] = self.per_token("token_type", TokenType.NORMAL).tolist()
        self.roles = self._read_roles(default_roles)
        self.stop_tokens = self._find_stop_tokens()

    def damaged(self, reason: str) -> ModelError:
        return ModelError(f"{self.metadata.path} has a damaged vocabulary: {reason}")

    def per_token(self, name: str, default: float) -> np.ndarray:
        """The file's array of one number for each token."""
        key = f"tokenizer.ggml.{name}"
        values = self.metadata.numbers(key, np.full(len(self.texts), default))
        if len(values) != len(self.texts):
            raise self.damaged(f"{key} has {len(values)} entries for {len(self.texts)} tokens")
        return values

    def read_merges(self) -> list[tuple[str, str]]:
        """The BPE merges in order of rank. One that is listed twice keeps its first rank."""
        merges, ids = [], self.ids
        for merge in dict.fromkeys(self.metadata.texts("tokenizer.ggml.merges")):
            left, _, right = merge.partition(" ")
            if not (left in ids and right in ids and left + right in ids):
                raise self.damaged(f"the merge {merge!r} does not join two tokens into a third")
            merges.append((left, right))
        return merges

    def read_suppressed(self) -> frozenset[int]:
        """Tokens that must never be sampled. As in llama.cpp, an id that names no token is ignored."""
        listed = self.metadata.numbers("tokenizer.ggml.suppress_tokens", np.empty(0))
        return frozenset(int(token) for token in listed if 0 <= token < len(self.texts))

    @cached_property
    def controls(self) -> frozenset[int]:
        """Control tokens, which are parsed from text and decoded only on request."""
        kinds = {TokenType.CONTROL, TokenType.UNKNOWN}
        return frozenset(token for token, kind in enumerate(self.types) if kind in kinds)

    @cached_property
    def specials(self) -> list[int]:
        """Tokens that are matched whole before any other, longest first."""
        kinds = {TokenType.CONTROL, TokenType.UNKNOWN, TokenType.USER_DEFINED}
        tokens = [token for token, kind in enumerate(self.types) if kind in kinds]
        return sorted(tokens, key=lambda token: -len(self.texts[token].encode()))

    def _read_roles(self, defaults: dict[str, int]) -> dict[str, int]:
        roles = {role: token for role, token in defaults.items() if token < len(self.texts)}
        for role in ("bos", "eos", "eot", "eom", "unknown", "padding", *_INFILL):
            key = f"tokenizer.ggml.{role}_token_id"
            if key in self.metadata:
                roles[role] = self.metadata.integer(key)
                if not 0 <= roles[role] < len(self.texts):
                    raise self.damaged(f"{key} is {roles[role]}, but there are {len(self.texts)} tokens")
        for role, texts in _INFILL.items():
            if role not in roles and (found := self._find(*texts.split())):
                roles[role] = found[0]
                self.types[found[0]] = TokenType.CONTROL
        return roles

    def _find_stop_tokens(self) -> frozenset[int]:
        """Also corrects the types of the tokens that are recognized by their text."""
        named, harmony = self._find(*_STOPS), self._find(*_HARMONY_MARKERS)
        if self.metadata.text("tokenizer.ggml.pre", "") == "flint":
            named += self._find("<|user|>", "<|observation|>")
        if len(self._find("<|call|>", "<|return|>")) == 2 or len(self._find("<|calls|>", "<|flush|>")) == 2:
            harmony += self._find("<|end|>")  # here it ends one message of a reply, not the reply
        markup = self._find("</s>") if "<|tool_response>" in self.ids else []  # to Gemma 4, an HTML tag
        for token in named:
            self.types[token] = TokenType.CONTROL
        for token in harmony:
            self.types[token] = TokenType.USER_DEFINED
        for token in markup:
            self.types[token] = TokenType.NORMAL
        declared = [self.roles[role] for role in _STOPPING_ROLES if role in self.roles]
        return frozenset(named + declared).difference(harmony, markup)

    def _find(self, *texts: str) -> list[int]:
        return [self.ids[text] for text in texts if text in self.ids]
