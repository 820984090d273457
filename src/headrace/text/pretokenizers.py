"""How each `tokenizer.ggml.pre` cuts text into the words that byte-pair merges never cross."""

from dataclasses import dataclass

from tokenizers import Regex, pre_tokenizers


@dataclass(frozen=True)
class Rule:
    patterns: tuple[str, ...]
    """Applied in turn. Each match becomes a word, and so does the text between matches."""
    ignore_merges: bool = False
    """A word that is in the vocabulary is one token, whether or not merges lead to it."""
    adds_bos: bool = False
    """For a file that does not say."""

    def splitter(self) -> pre_tokenizers.PreTokenizer:
        """Cuts text into words, and spells their bytes as a byte-level vocabulary does."""
        cuts = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in self.patterns]
        spelling = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        return pre_tokenizers.Sequence([*cuts, spelling])


# Not (?i), under which "s" also matches the long s, U+017F.
_CONTRACTION = r"'(?:[sStTmMdD]|[rRvV][eE]|[lL][lL])"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SYMBOLS = r" ?[^\s\p{L}\p{N}]+"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"

# llama.cpp tells case apart in ASCII alone: any other letter counts as both.
_UPPER = r"[\p{L}\p{M}&&[^a-z]]"
_LOWER = r"[\p{L}\p{M}&&[^A-Z]]"
_CASED_WORD = rf"(?:{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*)"

_GPT2 = rf"'(?:[stmd]|re|ve|ll)| ?\p{{L}}+| ?\p{{N}}+|{_SYMBOLS}|\s+(?!\S)"
_GPT4 = rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}|{_SYMBOLS}[\r\n]*|{_SPACES}"
_GPT4O = rf"{_CASED_WORD}(?:{_CONTRACTION})?|\p{{N}}{{1,3}}|{_SYMBOLS}[\r\n/]*|{_SPACES}"
_TEKKEN = rf"{_CASED_WORD}|\p{{N}}|{_SYMBOLS}[\r\n/]*|{_SPACES}"
_QWEN2 = rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|\p{{N}}|{_SYMBOLS}[\r\n]*|{_SPACES}"
_QWEN35 = rf"{_CONTRACTION}|{_LEAD}[\p{{L}}\p{{M}}]+|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_SPACES}"
_DEEPSEEK_CODER = (
    r"[\r\n]",
    r"\s?\p{L}+",
    r"\s?\p{P}+",
    r"[\x{0800}-\x{9FA5}\x{AC00}-\x{D7FF}&&\S]+",
    r"\p{N}",
)
_DEEPSEEK_V3 = (
    r"\p{N}{1,3}",
    r"[\x{3040}-\x{30FF}\x{4E00}-\x{9FA5}]+",
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + _SPACES,
)
_FALCON = (r"[\p{P}$+<=>^~|`]+", _GPT2, r"[0-9]{3}")

RULES: dict[str, Rule] = {
    name: rule
    for names, rule in (
        ("llama-bpe llama3 llama-v3 falcon3 falcon-h1", Rule((_GPT4,), ignore_merges=True, adds_bos=True)),
        ("dbrx smaug-bpe", Rule((_GPT4,))),
        ("gpt-4o llama4 minimax-m2", Rule((_GPT4O,))),
        ("tekken pixtral", Rule((_TEKKEN,), ignore_merges=True, adds_bos=True)),
        ("qwen2 deepseek-r1-qwen stablelm2 megrez hunyuan", Rule((_QWEN2,))),
        ("qwen35", Rule((_QWEN35,))),
        ("refact starcoder smollm command-r", Rule((r"\p{N}", _GPT2))),
        ("gpt-2 phi-2 mpt olmo", Rule((_GPT2,))),
        ("deepseek-coder", Rule(_DEEPSEEK_CODER)),
        ("deepseek-v3", Rule(_DEEPSEEK_V3)),
        ("falcon", Rule(_FALCON)),
    )
    for name in names.split()
}
"""By the name in the file. Of the names that share a rule, the usual one comes first."""
