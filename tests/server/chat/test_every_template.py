"""An agent's first steps on each of llama.cpp's chat templates."""

import pytest
from server.scripted import ChatEngine
from text.chat_format.templates import TOOLS, WITHOUT_TOOLS, all_names, calls_for, calls_in, render

from headrace.errors import HeadraceError
from headrace.server.chat.conversation import Chat, Message, ToolSet
from headrace.server.chat.prompt import PromptBuilder
from headrace.text.parts import Text, ToolCall

pytestmark = pytest.mark.thorough

ASK = Message("user", "Mend it.")
ROUND = [
    ASK,
    Message("assistant", calls=(ToolCall("run", {"cmd": "pwd"}, "call_1"),)),
    Message("tool", "/home", call_id="call_1"),
]


def closed(prompt, reply):
    """A prompt may leave reasoning open, and the model then closes it."""
    markers = prompt.reasoning
    return reply if markers.phase != "reasoning" or markers.closing in reply else markers.closing + reply


def parts_of(prompt, reply):
    parser = prompt.new_parser()
    return parser.push(closed(prompt, reply)) + parser.flush()


def forced_reply(engine, prompt, wanted):
    """Follows `wanted` through the prompt's grammar, less the whitespace that is not allowed."""
    tokenizer, reply = engine.tokenizer, []
    matcher = tokenizer.grammars.start(prompt.grammar)
    for token in tokenizer.encode(wanted, add_special=False):
        if token in matcher.allowed:
            matcher.advance(token)
            reply.append(token)
        else:
            assert tokenizer.piece(token).isspace(), tokenizer.decode(reply)
    assert tokenizer.eos in matcher.allowed
    return tokenizer.decode(reply)


def first_steps(name):
    engine = ChatEngine(name, context=32768)
    builder = PromptBuilder(engine)
    plain = builder.build(Chat([ASK]))
    assert [part for part in parts_of(plain, "Done.") if isinstance(part, Text)] == [Text("Done.")]
    shown = builder.render(Chat(ROUND, ToolSet(TOOLS)))
    assert all(word in shown for word in ("edit_undo", "pwd", "/home"))
    prompt = builder.build(Chat([ASK], ToolSet(TOOLS)))
    assert calls_in(parts_of(prompt, render(name, calls_for(name))[1])) == calls_for(name)
    forced, call = builder.build(Chat([ASK], ToolSet(TOOLS, "required"))), [("run", {"cmd": "ls"})]
    call *= 1 + ("Distill-Llama" in name)  # its template closes only a list of several
    reply = forced_reply(engine, forced, closed(forced, render(name, call)[1]))
    assert calls_in(parts_of(forced, reply)) == call


def test_templates_with_tools():
    names = [name for name in all_names() if not WITHOUT_TOOLS.search(name)]
    assert len(names) == 72
    for name in names:
        print(name)  # for the report of a failure
        first_steps(name)


def test_templates_without_tools_refuse_them():
    for name in filter(WITHOUT_TOOLS.search, all_names()):
        with pytest.raises(HeadraceError, match=r"^tools: "):
            PromptBuilder(ChatEngine(name)).build(Chat([ASK], ToolSet(TOOLS)))
