"""Tools together with a schema for the answer."""

import re
from functools import cache

import pytest
from server.samples import SCHEMA, WEATHER
from server.scripted import ChatEngine

from headrace.server.chat.conversation import Chat, Message, ToolSet, function_tool
from headrace.server.chat.prompt import PromptBuilder
from headrace.text.parts import ToolCall

TOOLSET, ASK = ToolSet([function_tool(**WEATHER)]), Message("user", "Rain?")


@cache
def engine():
    return ChatEngine("ibm-granite-granite-4.0")


def build(messages, toolset=TOOLSET):
    return PromptBuilder(engine()).build(Chat(messages, toolset, SCHEMA))


def rounds(*results):
    call = Message("assistant", calls=(ToolCall("weather", {"city": "Oslo"}, "a"),))
    return [one for result in results for one in (call, Message("tool", result, call_id="a"))]


def test_the_schema_follows_the_question_and_the_next_round_extends_the_prompt():
    first, second = build([ASK]).ids, build([ASK, *rounds("Wet.")]).ids
    assert re.search(r'Rain\?\n\nCall tools.* schema:\n\{"type"', engine().tokenizer.decode(first))
    assert second[: len(first)] == first
    assert "Call tools" not in engine().tokenizer.decode(build([ASK], ToolSet()).ids)


@pytest.mark.parametrize(
    ("history", "may_call"),
    [
        ([], True),
        (rounds("Wet.", "Wet."), True),
        (rounds("Wet.", "Wet.", "Dry."), True),
        (rounds("Dry.", "Wet.", "Wet.", "Wet."), False),
        ([*rounds("Wet.", "Wet.", "Wet."), ASK], True),
    ],
)
def test_a_model_that_repeats_itself_must_answer(history, may_call):
    tokenizer = engine().tokenizer
    allowed = set(
        map(tokenizer.piece, tokenizer.grammars.start(build([ASK, *history]).grammar).allowed.tolist())
    )
    assert (b"{" in allowed, b"<" in allowed) == (True, may_call)
