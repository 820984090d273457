"""Runs grammars on a vocabulary of bytes, and reads the cases of llama.cpp's own tests of them."""

import re

from support import llama_cpp

from headrace.text.grammar_matcher import GrammarCompiler

FIRST_BYTE = 100  # the ids below are left for a test's own tokens
STOP = FIRST_BYTE + 256

_CPP = re.compile(
    r"""//.*|R"(?P<fence>[^(]*)\((?P<raw>(?s:.*?))\)(?P=fence)"|"(?P<text>(?:\\.|[^"\\])*)"|\w+|\S"""
)


def compiler(pieces=None):
    own = [(pieces or {}).get(id, b"<[%d]>" % id) for id in range(FIRST_BYTE)]
    return GrammarCompiler([*own, *(bytes([byte]) for byte in range(256)), b"</s>"], [STOP], [STOP])


BYTES = compiler()


def accepts(grammar, *parts):
    """Each part is text, or a token as its id and piece."""
    pieces = dict(part for part in parts if isinstance(part, tuple))
    matcher = (compiler(pieces) if pieces else BYTES).start(grammar)
    for part in parts:
        spelled = part.encode() if isinstance(part, str) else part
        for token in part[:1] if isinstance(part, tuple) else [FIRST_BYTE + byte for byte in spelled]:
            if token not in matcher.allowed:
                return False
            matcher.advance(token)
    return STOP in matcher.allowed


def sample(grammar, random):
    """A random text of `grammar` in plain ASCII where it can be, which closes brackets soon."""
    matcher, text = BYTES.start(grammar), b""
    while STOP not in matcher.allowed or not (matcher.complete or random.random() < 0.5):
        options = [token - FIRST_BYTE for token in matcher.allowed.tolist() if FIRST_BYTE <= token < STOP]
        options = [byte for byte in options if 32 <= byte < 127 and byte != ord("\\")] or options
        closing = [byte for byte in options if byte in b'"]},']
        byte = random.choice(closing if closing and random.random() < 0.6 else options)
        matcher.advance(FIRST_BYTE + byte)
        text += bytes([byte])
    return text.decode()


def calls_in(file, function):
    """The arguments of each call in a C++ test. Each is a list of words, bytes, and lists for brackets."""
    source = (llama_cpp.source() / "tests" / file).read_text()
    for call in re.finditer(rf"^ +{function}(?=\()", source, re.MULTILINE):
        lexemes = _CPP.finditer(source, call.end())
        next(lexemes)
        yield _bracket(lexemes)


def _bracket(lexemes):
    items = [[]]
    for lexeme in lexemes:
        if lexeme[0] in ")}":
            break
        if lexeme[0] == ",":
            items.append([])
        elif lexeme[0] in "({":
            items[-1].append(_bracket(lexemes))
        elif lexeme["raw"] is not None:
            items[-1].append(lexeme["raw"].encode())
        elif lexeme["text"] is not None:
            text = re.sub(r"\\u(....)|\\U(.{8})", lambda m: chr(int(m[1] or m[2], 16)), lexeme["text"])
            items[-1].append(text.encode().decode("unicode_escape").encode("latin-1"))
        elif lexeme[0] != "+" and not lexeme[0].startswith("//"):
            items[-1].append(lexeme[0])
    return [item for item in items if item]
