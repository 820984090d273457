"""Converts a checkpoint's tokenizer and chat template to GGUF keys."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gguf import TokenType

from headrace.errors import ModelError
from headrace.formats.checkpoint import VOCABULARY_FILES, read_json, read_text
from headrace.formats.gguf_writer import Value
from headrace.models.convert.config import Config
from headrace.text.bpe import TokenizerJson, split_words
from headrace.text.pretokenizers import RULES

SPACE = "\N{LOWER ONE EIGHTH BLOCK}"  # as SentencePiece spells it

# Every two distinct pre-tokenizers split this text differently.
PROBE = (
    "Hi, world's end!\n\n  It'S DON'T we'll camelCase 1 22 333 4444 1234567  89 3.14 x2\t\ttab  \n \r\n"
    "a->b (c) ...\n/usr/bin;\n//x $=^~ _under #tag "
    "caf\u00e9 cafe\u0301s \u0928\u092e\u0938\u094d\u0924\u0947 \u043c\u0438\u0440 "
    "ab\u4f60\u597d\u3002\u3072\u3089 \ud55c\uad6d \U0001f999!   "
)

_ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
_TEMPLATE_KEYS = {"default": "tokenizer.chat_template", "tool_use": "tokenizer.chat_template.tool_use"}
_BYTE = re.compile(r"<0x[0-9A-F]{2}>")
# Checkpoints often forget to mark these as special.
_LOOKS_SPECIAL = re.compile(r"<\|.*\|>|<\uff5c.*\uff5c>|<unused.*>|<pad>|<mask>")


@dataclass(frozen=True)
class Token:
    text: str
    type: TokenType
    score: float = -1000.0


def vocabulary_keys(config: Config) -> dict[str, Value]:
    folder = config.path.parent
    if not any((folder / name).exists() for name in VOCABULARY_FILES):
        raise ModelError(f"{folder} has neither {' nor '.join(VOCABULARY_FILES)}")
    try:
        files = _TokenizerFiles(config)
        keys = {f"tokenizer.ggml.{key}": value for key, value in files.keys().items()}
        return keys | files.chat_templates()
    except (AttributeError, LookupError, TypeError, ValueError) as error:  # JSON of another shape
        raise ModelError(f"the tokenizer's settings in {folder} are malformed: {error!r}") from error


class _TokenizerFiles:
    def __init__(self, config: Config) -> None:
        self.config = config
        self.folder = config.path.parent
        self.path = self.folder / "tokenizer.json"
        self.options = self._optional("tokenizer_config.json")
        self.tokenizer = _load_tokenizer(self.path) if self.path.exists() else None
        self.description = self.tokenizer.description if self.tokenizer else {}

    def keys(self) -> dict[str, Value]:
        model = self.description.get("model", {"type": "BPE", "byte_fallback": True})
        if model["type"] != "BPE":
            raise ModelError(f"{self.path} is a {model['type']} tokenizer, which is not supported")
        by_id, keys = self._sentence_pieces() if model["byte_fallback"] else self._byte_pairs()
        size = self.config.count("vocab_size")
        if max(by_id) >= size:
            raise ModelError(
                f"the tokenizer in {self.folder} has {max(by_id) + 1} tokens, but vocab_size is {size}"
            )
        by_id |= self._added_tokens()  # any beyond `size` have no embedding, and are left out
        tokens = [by_id.get(id) or Token(f"[PAD{id}]", TokenType.UNUSED, -10000.0) for id in range(size)]
        texts = [token.text for token in tokens]
        keys |= {"tokens": texts, "token_type": [int(token.type) for token in tokens]}
        if model["byte_fallback"]:
            keys["scores"] = [token.score for token in tokens]
        return keys | self._special_keys(texts)

    def chat_templates(self) -> dict[str, Value]:
        """The keys of the default template, and of the one for tools if there is one."""
        if (path := self.folder / "chat_template.jinja").exists():
            return {_TEMPLATE_KEYS["default"]: read_text(path)}
        template = self._optional("chat_template.json").get("chat_template")
        template = template or self.options.get("chat_template")
        listed = template if isinstance(template, list) else [{"name": "default", "template": template}]
        named = {entry["name"]: entry["template"] for entry in listed}
        return {key: _string(named[name]) for name, key in _TEMPLATE_KEYS.items() if named.get(name)}

    def _byte_pairs(self) -> tuple[dict[int, Token], dict[str, Value]]:
        model = self.description["model"]
        self._check_normalizer(allowed=("NFC",))  # as in llama.cpp, text is taken to be composed already
        tokens = {id: Token(text, TokenType.NORMAL) for text, id in model["vocab"].items()}
        merges = [" ".join(pair) for pair in model["merges"]]
        return tokens, {"model": "gpt2", "pre": self._pre_tokenizer_name(), "merges": merges}

    def _pre_tokenizer_name(self) -> str:
        """Identifies the pre-tokenizer by how it splits `PROBE`, since one can be written in many ways."""
        words = self.tokenizer and self.tokenizer.split_words(PROBE)
        patterns = {each.patterns for each in RULES.values()}
        matching = {each for each in patterns if split_words(PROBE, each) == words}
        names = [name for name, each in RULES.items() if each.patterns in matching]
        if not names:
            raise ModelError(f"{self.path} has a pre_tokenizer that matches none of the supported ones")
        ignore_merges = self.description["model"]["ignore_merges"]
        return min(names, key=lambda name: RULES[name].ignore_merges != ignore_merges)

    def _sentence_pieces(self) -> tuple[dict[int, Token], dict[str, Value]]:
        self._check_normalizer(allowed=("Prepend", "Replace"))
        if (path := self.folder / "tokenizer.model").exists():
            tokens, prefixed = _read_sentencepiece(path)
        else:
            tokens, prefixed = _score_by_merges(self.description["model"]), True
        if self.tokenizer:
            first = self.tokenizer.encode("a", add_special=False)[0]
            prefixed = self.tokenizer.token(first).startswith(SPACE)
        if isinstance(stated := self.options.get("add_prefix_space"), bool):
            prefixed = stated
        return tokens, {"model": "llama", "pre": "default", "add_space_prefix": prefixed}

    def _check_normalizer(self, allowed: tuple[str, ...]) -> None:
        if normalizer := self.description.get("normalizer"):
            for step in normalizer.get("normalizers", [normalizer]):
                if step["type"] not in allowed or step.get("content", SPACE) != SPACE:
                    raise ModelError(f"{self.path} has a {step['type']} normalizer, which is not supported")

    def _added_tokens(self) -> dict[int, Token]:
        entries = {int(id): {"content": text} for text, id in self._optional("added_tokens.json").items()}
        entries |= {entry["id"]: entry for entry in self.description.get("added_tokens", ())}
        entries |= {int(id): entry for id, entry in self.options.get("added_tokens_decoder", {}).items()}
        return {
            id: Token(entry["content"], TokenType.CONTROL)
            if _LOOKS_SPECIAL.fullmatch(entry["content"]) or entry.get("special")
            else Token(entry["content"].replace(SPACE, " "), TokenType.USER_DEFINED)
            for id, entry in entries.items()
        }

    def _special_keys(self, texts: list[str]) -> dict[str, Value]:
        ids = {role: id for role in _ROLES if (id := self._special_id(role, texts)) is not None}
        adds_bos = bool(self.options.get("add_bos_token", self.tokenizer is None))
        adds_eos = bool(self.options.get("add_eos_token"))
        if self.tokenizer and self.tokenizer.has_post_processor:
            plain, framed = (self.tokenizer.encode(PROBE, add_special) for add_special in (False, True))
            adds_bos, adds_eos = framed[: len(plain)] != plain, framed[-len(plain) :] != plain
            if adds_bos:
                ids["bos"] = framed[0]
        keys: dict[str, Value] = {f"{_ROLES[role]}_token_id": id for role, id in ids.items()}
        return keys | {"add_bos_token": adds_bos, "add_eos_token": adds_eos}

    def _special_id(self, role: str, texts: list[str]) -> int | None:
        named = self.options.get(f"{role}_token")
        text = named["content"] if isinstance(named, dict) else named
        if text in texts:
            return texts.index(text)
        key, settings = f"{role}_token_id", self.config.settings
        stated = settings.raw(key) if key in settings else None
        id = stated[0] if isinstance(stated, list) and stated else stated
        return id if type(id) is int and 0 <= id < len(texts) else None

    def _optional(self, name: str) -> dict[str, Any]:
        return read_json(self.folder / name) if (self.folder / name).exists() else {}


def _string(value: object) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{value!r} is not a string")
    return value


def _load_tokenizer(path: Path) -> TokenizerJson:
    text = read_text(path)
    try:
        return TokenizerJson(text)
    except Exception as error:  # `tokenizers` raises nothing narrower
        raise ModelError(f"{path} is not a valid tokenizer: {error}") from error


def _score_by_merges(model: dict[str, Any]) -> dict[int, Token]:
    """Derives scores from merge ranks. SentencePiece joins the highest-scoring pair first."""
    merges = model["merges"]
    ranks = {left + right: rank for rank, (left, right) in reversed(list(enumerate(merges)))}
    tokens = {}
    for text, id in model["vocab"].items():
        type = TokenType.BYTE if _BYTE.fullmatch(text) else TokenType.NORMAL
        tokens[id] = Token(text, type, -float(ranks.get(text, len(merges))))
    return tokens


def _read_sentencepiece(path: Path) -> tuple[dict[int, Token], bool]:
    """Returns the tokens, and whether a space is put before the text."""
    from sentencepiece import SentencePieceProcessor  # few checkpoints need it

    try:
        model = SentencePieceProcessor(model_file=str(path))
    except (OSError, RuntimeError) as error:
        raise ModelError(f"{path} is not a valid SentencePiece model: {error}") from error
    tests = {
        TokenType.UNKNOWN: model.is_unknown,
        TokenType.CONTROL: model.is_control,
        TokenType.UNUSED: model.is_unused,
        TokenType.BYTE: model.is_byte,
    }
    tokens = {}
    for id in range(model.vocab_size()):
        type = next((type for type, applies in tests.items() if applies(id)), TokenType.NORMAL)
        tokens[id] = Token(model.id_to_piece(id), type, model.get_score(id))
    return tokens, model.encode("a", out_type=str)[0].startswith(SPACE)
