"""The budget and stop strings of a reply that reasons. The counting is that of llama.cpp's sampler."""

import pytest
from server.scripted import ScriptedEngine
from support.drafting import foretell
from support.serving import Client, serving

from headrace.engine.request import Request, Token
from headrace.engine.sampler import SamplingParams
from headrace.text.reasoning import AnswerStops, ReasoningMarkers, ReasoningTracker

TAGS = ReasoningMarkers("[t]", "[/t]", call_triggers=("[call]",))
OPENED = ReasoningMarkers("[t]", "[/t]", "reasoning")
HARMONY = ReasoningMarkers("<|channel|>analysis<|message|>", "<|end|>", header_end="<|message|>")
ANALYSIS = "<|channel|>analysis<|message|>a.\n<|end|><|start|>assistant"


@pytest.mark.parametrize(
    ("markers", "kept", "cut"),
    [
        (TAGS, "[t]a.\nb[/t]\n\nYes", ".\nNo"),
        (TAGS, "\n[t][/t]Yes", "\nNo"),
        (TAGS, "Yes [t]", ".[/t]"),  # only a mention
        (TAGS, "[x", "."),
        (TAGS, "[t]a.[call]f", "."),
        (TAGS, "[t]a.[/", ""),
        (OPENED, "a.\n[/t]\n\nYes", "."),
        (ReasoningMarkers("[t]", "[/t]", "answer"), "[t]", "."),
        (HARMONY, ANALYSIS * 2 + "<|channel|>final<|message|>Yes", "final"),
    ],
)
def test_stop_strings_count_only_in_the_answer(markers, kept, cut):
    for size in range(1, len(text := kept + cut) + 1):
        stops, output = AnswerStops([".", "\n", "final"], ReasoningTracker(markers)), ""
        for start in range(0, len(text), size):
            output += "" if stops.found else stops.push(text[start : start + size])
        assert (output + stops.flush(), bool(stops.found)) == (kept, bool(cut))


@pytest.mark.parametrize(
    ("said", "fields", "text"),
    [
        ("[t]abcdefghi", {"reasoning_budget": 3}, "[t]abc[/t]hi"),
        ("[t]abcdefghi", {"reasoning_budget": 0}, "[t][/t]efghi"),
        ("[t]ab[/t]cdefg", {"reasoning_budget": 9}, "[t]ab[/t]cdefg"),
        ("[t]a[call]bcdefg", {"reasoning_budget": 8}, "[t]a[call]bcdefg"),
        ("abcdefghi", {"reasoning_budget": 1}, "abcdefghi"),
        ("[t]aébcdef", {"reasoning_budget": 2}, "[t]aé[/t]f"),  # a character is finished first
        ("abcdefghi", {"reasoning": OPENED, "reasoning_budget": 2}, "ab[/t]ghi"),
        ("[t]abcdefghi", {"reasoning_budget": 1, "reasoning_budget_message": "So."}, "[t]aSo.[/t]i"),
        (
            "[t]abcdefghi",
            {"reasoning_budget": 1, "reasoning_budget_message": "h", "stop": ["h"]},
            "[t]ah[/t]g",
        ),
        (
            "[t]abcdefghi",
            {"reasoning_budget": 2, "grammar": 'start: /\\[t\\][a-z]*/ "[/t]" "7"'},
            "[t]ab[/t]7",
        ),
        ("[t]abcdefghi", {"reasoning_budget": 1, "grammar": 'start: "[t]abc" /[a-z]*/ "[/t]"'}, "[t]abc[/t]"),
    ],
)
def test_where_the_reasoning_is_closed(said, fields, text):
    """A token is a byte, and the model says its script's next one whatever came before."""
    engine = ScriptedEngine(said)
    events = engine.session.answer(Request(engine.tokenizer.encode(">"), **{"reasoning": TAGS} | fields))
    assert "".join(event.text for event in events if isinstance(event, Token)) == text


@pytest.mark.parametrize("settings", [{}, {"presence_penalty": 0.5, "repeat_last_n": 4}])
def test_draft_tokens_change_nothing(tiny_gguf, settings):
    """The drafts are what the model says with no budget, so they are right up to it and wrong at it."""
    prompt, markers = list(range(40, 60)), ReasoningMarkers("<think>", "</think>", "reasoning")
    fields = {"max_tokens": 14, "ignore_eos": True, "sampling": SamplingParams(temperature=0, **settings)}

    def reply(**more):
        *events, end = Client(async_engine, prompt, **fields, **more).wait()
        return [event.id for event in events if isinstance(event, Token)], end

    with serving(tiny_gguf, context=256) as async_engine:
        engine = async_engine.engine
        engine._parts.proposer._draft_tokens = lambda *_: []
        free, _ = reply()
        closed, _ = reply(reasoning=markers, reasoning_budget=6)
        assert closed[:7] == [*free[:6], *engine.tokenizer.encode("</think>")]
        foretell(engine, [prompt + free, prompt + closed])
        drafted, end = reply(reasoning=markers, reasoning_budget=6)
        assert drafted == closed
        assert 0 < end.accepted < end.drafted
