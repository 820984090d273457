"""Small made-up vocabularies, as the keys of a GGUF file."""

from pathlib import Path

import numpy as np
from gguf import TokenType

from headrace.formats.metadata import Metadata
from headrace.text.bpe import BYTE_OF


def byte_pairs(merges=(("a", "b"),), added=None, **keys):
    """The 256 bytes, what `merges` make of them, `<s>`, `</s>`, then `added`: a dict of text to type."""
    ordinary = sorted(BYTE_OF) + [left + right for left, right in merges]
    added = {"<s>": TokenType.CONTROL, "</s>": TokenType.CONTROL} | (added or {})
    return {
        "model": "gpt2",
        "pre": "qwen2",
        "tokens": ordinary + list(added),
        "token_type": [int(kind) for kind in [TokenType.NORMAL] * len(ordinary) + list(added.values())],
        "merges": [f"{left} {right}" for left, right in merges],
        "bos_token_id": len(ordinary),
        "eos_token_id": len(ordinary) + 1,
    } | keys


def sentence_pieces(scores, **keys):
    """`<unk>`, `<s>`, `</s>`, the 256 bytes, then `scores`: a dict of text to score."""
    types = [TokenType.UNKNOWN, TokenType.CONTROL, TokenType.CONTROL, *[TokenType.BYTE] * 256]
    return {
        "model": "llama",
        "tokens": ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *scores],
        "token_type": [int(kind) for kind in types + [TokenType.NORMAL] * len(scores)],
        "scores": [0.0] * len(types) + [float(score) for score in scores.values()],
    } | keys


def character_pairs(merges=(("▁", "a"),), unmerged=(), **keys):
    """Those of `sentence_pieces`, with the parts and results of `merges`, and `unmerged`."""
    texts = [text for left, right in merges for text in (left, right, left + right)]
    return (
        sentence_pieces(dict.fromkeys([*texts, *unmerged], 0))
        | {"model": "gemma4", "merges": [f"{left} {right}" for left, right in merges], "bos_token_id": 1}
        | keys
    )


def prefixed(keys):
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items() if value is not None}


def metadata(keys, template=None):
    """What reading a file with these keys would give. A key that is None is left out."""
    values = {
        key: np.array(value) if key.endswith(("token_type", "scores", "suppress_tokens")) else value
        for key, value in prefixed(keys).items()
    }
    return Metadata(
        Path("made-up.gguf"), values | ({"tokenizer.chat_template": template} if template else {})
    )
