"""Valid calls with their markers dropped or doubled, or cut off at any character."""

import random
import re

import pytest
from text.chat_format.templates import (
    CODER,
    GEMMA,
    GLM,
    GPT_OSS,
    LFM,
    MINIMAX_M3,
    MINISTRAL,
    NOTATIONS,
    ONE_CALL,
    QWEN,
    TOOLS,
    calls_in,
    every_format,
    load,
    parse_pieces,
    render,
)

from headrace.text.chat_format.format import Turn
from headrace.text.parts import Text

CALLS = [
    ("edit", {"code": "long enough to be streamed " * 3, "line": 3, "spans": [{"at": 1, "why": "so"}]}),
    ("run", {"cmd": "pwd", "wait": 5}),
]
MARKER = re.compile(
    r"\]<\]minimax\[>\[<[^<>]*>|<\|(?:open|close)\|>.*?<\|sep\|>|</?[^<>\s][^<>\n]*>|\[[A-Z_]+\]"
)
# Without one of these, a name, a key or the end of a value is unknown.
ESSENTIAL = re.compile(r"""=|<arg_key>|<\|"\|>|\[CALL_ID\]|:name\|>""")


def sample(name):
    """The calls, their reply, and a function that parses a reply a character at a time and whole."""
    calls = CALLS[:1] if ONE_CALL.search(name) else CALLS
    prompt, reply = render(name, calls)

    def parse(text, truncated=False):
        whole, *others = (
            parse_pieces(load(name)[1], Turn(prompt, TOOLS), pieces, truncated)
            for pieces in ([text], *[text] * (not truncated))
        )
        assert all(other == whole for other in others)
        return whole

    return calls, reply, parse


def mutate(reply, marker, times):
    return reply[: marker.start()] + marker[0] * times + reply[marker.end() :]


@pytest.mark.parametrize("name", every_format(*NOTATIONS))
def test_one_marker_dropped_or_doubled(name):
    calls, reply, parse = sample(name)
    for marker in MARKER.finditer(reply):
        for times in (0, 2):
            parts = parse(mutate(reply, marker, times))
            assert all(call in calls for call in calls_in(parts)), (marker, times)
            if name != MINIMAX_M3 and not (times == 0 and ESSENTIAL.search(marker[0])):
                assert calls_in(parts) == calls, (marker, times)
            if calls_in(parts) != calls:
                assert any(isinstance(part, Text) for part in parts)


@pytest.mark.parametrize("name", every_format(*NOTATIONS))
def test_no_markup_reaches_an_argument_after_several_mutations(name):
    _, reply, parse = sample(name)
    draw = random.Random(name)
    for _ in range(25):
        mutated = reply
        for _ in range(draw.randint(2, 3)):
            if markers := list(MARKER.finditer(mutated)):
                mutated = mutate(mutated, draw.choice(markers), draw.choice([0, 2]))
        for function, arguments in calls_in(parse(mutated)):
            assert function in ("edit", "run"), mutated
            assert not MARKER.search(repr(arguments)), mutated


@pytest.mark.parametrize("name", every_format(GLM))
def test_no_markup_reaches_a_string_when_adjacent_markers_are_dropped(name):
    prompt, reply = render(name, [("edit", {"code": "a\nb", "mode": "add", "version": "c"})])
    markers = list(MARKER.finditer(reply))
    for count in (2, 3):
        for start in range(len(markers)):
            mutated = reply
            for marker in reversed(markers[start : start + count]):
                mutated = mutate(mutated, marker, 0)
            for _, arguments in calls_in(parse_pieces(load(name)[1], Turn(prompt, TOOLS), [mutated])):
                assert not MARKER.search(repr(arguments)), mutated


@pytest.mark.parametrize("name", [QWEN, GEMMA, LFM, MINISTRAL, GPT_OSS])
def test_a_bracket_or_quote_dropped_or_doubled(name):
    calls, reply, parse = sample(name)
    for mark in re.finditer(r"""[{}()]|(?<![|=])["'](?![|>])|(?<=[ =:])\[|(?<=\})\]""", reply):
        for times in (0, 2):
            for function, arguments in calls_in(parse(mutate(reply, mark, times))):
                assert (function, arguments) in calls, (mark, times)


@pytest.mark.parametrize("name", every_format(QWEN, CODER))
def test_a_call_cut_off_anywhere_is_whole_or_text(name):
    calls, reply, parse = sample(name)
    start = reply.index("long enough")
    for cut in range(len(reply) + 1):
        parts = parse(reply[:cut], truncated=True)
        assert calls_in(parts) == calls[: len(calls_in(parts))]
        if cut > start and not calls_in(parts):
            assert parts[-1].text.endswith(reply[start:cut])
    assert calls_in(parts) == calls


@pytest.mark.parametrize("name", every_format(QWEN, CODER))
def test_any_jumble_of_markup_parses_the_same_however_it_is_split(name):
    _, reply, parse = sample(name)
    draw = random.Random(name)
    pieces = [*re.split(f"({MARKER.pattern}|\\W)", reply.replace(CALLS[0][1]["code"], "x")), "<think>", "\\"]
    for _ in range(40):
        starts = [draw.choice([0, draw.randrange(len(pieces))]) for _ in range(5)]
        parse("".join(piece for start in starts for piece in pieces[start : start + draw.randint(1, 40)]))
