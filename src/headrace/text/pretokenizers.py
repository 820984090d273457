"""The regular expressions by which each `tokenizer.ggml.pre` splits text into words, before BPE merges."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Rule:
    patterns: tuple[str, ...]  # applied in turn; each match is a word, and so is the text between matches
    ignore_merges: bool = False  # a word in the vocabulary is one token, whether or not merges lead to it
    adds_bos: bool = False  # the default, for a file without add_bos_token


# Not (?i), under which "s" also matches the long s, U+017F.
_CONTRACTION = r"'(?:[sStTmMdD]|[rRvV][eE]|[lL][lL])"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SYMBOLS = r" ?[^\s\p{L}\p{N}]+"
# This is `\s+(?!\S)`, in steps of 64: `tokenizers` 1.x has room to backtrack over only a million steps.
_SPACES_BUT_LAST = r"(?:\s{64})*\s{1,64}(?!\S)"
_SPACES = rf"\s*[\r\n]+|{_SPACES_BUT_LAST}|\s+"

# llama.cpp tells case apart in ASCII alone: any other letter counts as both.
_UPPER = r"[\p{L}\p{M}&&[^a-z]]"
_LOWER = r"[\p{L}\p{M}&&[^A-Z]]"
_CASED_WORD = rf"(?:{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*)"

_GPT2 = rf"'(?:[stmd]|re|ve|ll)| ?\p{{L}}+| ?\p{{N}}+|{_SYMBOLS}|{_SPACES_BUT_LAST}"
_GPT4 = rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}|{_SYMBOLS}[\r\n]*|{_SPACES}"
_GPT4O = rf"{_CASED_WORD}(?:{_CONTRACTION})?|\p{{N}}{{1,3}}|{_SYMBOLS}[\r\n/]*|{_SPACES}"
_TEKKEN = rf"{_CASED_WORD}|\p{{N}}|{_SYMBOLS}[\r\n/]*|{_SPACES}"
_QWEN2 = rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|\p{{N}}|{_SYMBOLS}[\r\n]*|{_SPACES}"
_QWEN35 = rf"{_CONTRACTION}|{_LEAD}[\p{{L}}\p{{M}}]+|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_SPACES}"

# Moonshot's own tokenizer also splits where case changes, and keeps marks in a word. llama.cpp does neither.
_HAN = (
    r"\x{3400}-\x{4DBF}\x{4E00}-\x{9FFF}\x{F900}-\x{FAFF}"
    r"\x{20000}-\x{2A6DF}\x{2A700}-\x{2EBEF}\x{2F800}-\x{2FA1F}"
)
_KIMI_K2 = (
    rf"[{_HAN}]+|{_LEAD}[\p{{L}}&&[^{_HAN}]]+(?:{_CONTRACTION})?|\p{{N}}{{1,3}}|{_SYMBOLS}[\r\n]*|{_SPACES}"
)

_DEEPSEEK_ASIAN = r"[\x{0800}-\x{9FA5}\x{AC00}-\x{D7FF}&&\S]+"
# DeepSeek lists its letters one by one: they are those of these ranges that have a case.
_DEEPSEEK_ALPHABETS = (
    r"A-\x{0556}\x{10A0}-\x{10C5}\x{13A0}-\x{13FD}\x{1C90}-\x{2CF3}\x{A640}-\x{A78E}\x{AB70}-\x{FF5A}"
    r"\x{10400}-\x{104FB}\x{10C80}-\x{10CF2}\x{118A0}-\x{118DF}\x{1E900}-\x{1E943}"
)
_DEEPSEEK_LLM = (
    r"[\r\n]",
    rf"\s?[\p{{Lu}}\p{{Ll}}\p{{Lt}}&&[{_DEEPSEEK_ALPHABETS}]]+",
    r"\s?[!-/:-~\x{2018}-\x{201F}\x{3001}\x{3002}\x{FF01}-\x{FF0F}\x{FF1A}-\x{FF5E}]+",
    r"(?<!\s)\s++\z",  # tried once for a run of spaces, not once for each
    _DEEPSEEK_ASIAN,
    r"\p{N}+",
)
_DEEPSEEK_CODER = (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _DEEPSEEK_ASIAN, r"\p{N}")
_KANA_AND_HAN = r"[\x{3040}-\x{30FF}\x{4E00}-\x{9FA5}]+"
_DEEPSEEK_V3 = (
    r"\p{N}{1,3}",
    _KANA_AND_HAN,
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + _SPACES,
)
_FALCON = (r"[\p{P}$+<=>^~|`]+", _GPT2, r"[0-9]{3}")
_EXAONE_MOE = (
    rf"{_CONTRACTION}|{_LEAD}\p{{L}}(?:[\p{{L}}\p{{M}}]++| \p{{L}})*+|\p{{N}}|{_SYMBOLS}[\r\n/]?|{_SPACES}"
)

# Cuts a word of digits into threes from the right. Its head goes first, so that it is scanned only once.
_THOUSANDS = (r"\A\P{N}*+\p{N}{1,2}(?=(?:\p{N}{3})++\z)", r"(?:\A\P{N}*+)?\p{N}{1,3}")
_TEKKEN_THOUSANDS = (rf"{_CASED_WORD}|\p{{N}}+|{_SYMBOLS}[\r\n/]*|{_SPACES}", *_THOUSANDS)
# The next three are llama.cpp's reading of these tokenizers. It splits no word where case changes, and it
# cuts numbers out after the text before them, where Cohere's and Arcee's own do so first.
_UNCASED_WORD = rf"{_LEAD}[\p{{L}}\p{{M}}]+(?:{_CONTRACTION})?"
_PUNCTUATION = r" ?[\p{P}\p{S}]+[\r\n]*"
_FLINT = (r"\p{N}{1,3}", _KANA_AND_HAN, rf"{_UNCASED_WORD}|{_PUNCTUATION}|{_SPACES}")
_COHERE = (rf"{_UNCASED_WORD}|\p{{N}}+|{_SYMBOLS}[\r\n/]*|{_SPACES}", *_THOUSANDS)
_AFMOE = (
    r"[\x{0E40}-\x{0EFF}\x{1000}-\x{109F}\x{1100}-\x{11FF}\x{1780}-\x{17FF}\x{2F00}-\x{2FDF}\x{3040}-\x{30FF}"
    r"\x{3400}-\x{4DBF}\x{4E00}-\x{D7FF}\x{E000}-\x{FAFF}\x{FF65}-\x{FF9F}]+",
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{N}\p{P}\p{S}]?[\p{L}\p{M}]+"
    rf"|{_PUNCTUATION}|{_SPACES}|(?<![\p{{C}}&&\S])[\p{{C}}&&\S]*+\p{{N}}+",
    *_THOUSANDS,
)

# By the name in the file. Of the names that share a rule, the usual one comes first.
RULES: dict[str, Rule] = {
    name: rule
    for names, rule in (
        (
            "llama-bpe llama3 llama-v3 falcon3 falcon-h1 lfm2",
            Rule((_GPT4,), ignore_merges=True, adds_bos=True),
        ),
        ("glm4 glm5", Rule((_GPT4,), ignore_merges=True)),
        ("dbrx smaug-bpe chatglm-bpe", Rule((_GPT4,))),
        ("gpt-4o llama4 minimax-m2 kanana2", Rule((_GPT4O,))),
        ("tekken pixtral", Rule((_TEKKEN,), ignore_merges=True, adds_bos=True)),
        ("tekken-num3", Rule(_TEKKEN_THOUSANDS, ignore_merges=True, adds_bos=True)),
        (
            "qwen2 deepseek-r1-qwen stablelm2 megrez hunyuan solar-open bailingmoe bailingmoe2",
            Rule((_QWEN2,)),
        ),
        ("laguna", Rule((r"\n+", _QWEN2))),
        ("qwen35", Rule((_QWEN35,))),
        ("refact starcoder smollm command-r mellum2", Rule((r"\p{N}", _GPT2))),
        ("gpt-2 phi-2 mpt olmo gigachat mellum", Rule((_GPT2,))),
        ("kimi-k2", Rule((_KIMI_K2,))),
        ("deepseek-llm", Rule(_DEEPSEEK_LLM)),
        ("deepseek-coder", Rule(_DEEPSEEK_CODER)),
        ("deepseek-v3 joyai-llm hunyuan-dense hy_v4", Rule(_DEEPSEEK_V3)),
        ("falcon", Rule(_FALCON)),
        ("exaone-moe", Rule((_EXAONE_MOE,))),
        ("flint", Rule(_FLINT)),
        ("cohere2moe tiny_aya", Rule(_COHERE)),
        ("afmoe", Rule(_AFMOE)),
    )
    for name in names.split()
}
