"""Claude Code, Codex and OpenCode, set up as the manual says. Run with `pytest -m agents -s`."""

from itertools import count

import pytest
from agents.programs import CONTEXT, ClaudeCode, Codex, OpenCode
from agents.servers import GRANITE_CONTEXT, scripted
from support.granite import TEXT

pytestmark = pytest.mark.agents

KINDS = [ClaudeCode, Codex, OpenCode]
SUMMARY = "So far I have read the notes of the mill."


def main_turns(server):
    """Leaves out side requests, such as one for a title."""
    return [turn for turn in server.turns if "<tools>" in turn.prompt]


@pytest.mark.parametrize(("kind", "brief"), [*((kind, True) for kind in KINDS), (OpenCode, False)])
def test_a_trained_model_reads_a_file(kind, brief, granite, tmp_path):
    """The whole prompts of the other two agents are too much for this model."""
    agent = kind(tmp_path, granite.url, GRANITE_CONTEXT, brief)
    (path := agent.project / "settings.txt").write_text("port = 7431\n")
    task = f"Run `cat {path.name}`" if kind is Codex else f"Read the file {path}"
    assert "7431" in agent.ask(f"{task} and tell me which port it names.")
    first, second, *_ = main_turns(granite)
    assert granite.refusals == []
    assert second.end.cached >= first.tokens


@pytest.mark.parametrize("kind", KINDS)
def test_it_reads_a_file_and_each_request_reuses_the_last(kind, tmp_path):
    def script(prompt):
        return "It is 7431." if "port = 7431" in prompt else kind.reading(agent.project / "settings.txt")

    with scripted(script, CONTEXT) as server:
        agent = kind(tmp_path, server.url)
        (agent.project / "settings.txt").write_text("port = 7431\n")
        assert "It is 7431." in agent.ask("Which port does settings.txt name?")
        assert "It is 7431." in agent.ask("Say that again.")
    first, second, third = turns = main_turns(server)
    print(f"\n{kind.heading}, tokens (cached):", *(f"{turn.tokens} ({turn.end.cached})" for turn in turns))
    assert server.refusals == []
    assert second.end.cached == first.tokens + first.end.generated - 1
    assert third.end.cached >= first.tokens - len(["<think>", "\n", "\n"])  # the template drops old reasoning


@pytest.mark.parametrize("kind", KINDS)
def test_it_asks_again_after_a_streamed_call_proves_malformed(kind, tmp_path):
    malformed = [kind.reading("long" * 30).replace("</parameter>", "</parameter>\n5\n</parameter>")]

    def script(prompt):
        if "<tools>" not in prompt or "port = 7431" in prompt:
            return "It is 7431."
        return malformed.pop() if malformed else kind.reading(agent.project / "settings.txt")

    with scripted(script, CONTEXT) as server:
        agent = kind(tmp_path, server.url, brief=True)
        (agent.project / "settings.txt").write_text("port = 7431\n")
        assert "It is 7431." in agent.ask("Which port does settings.txt name?")
    assert sum(b"malformed tool call" in exchange.response for exchange in server.exchanges) == 1
    assert "longlong" not in server.turns[-1].prompt


@pytest.mark.parametrize("told", [CONTEXT, 4 * CONTEXT], ids=["in time", "after an overflow"])
@pytest.mark.parametrize("kind", KINDS)
def test_it_compacts_a_history_that_fills_the_context(kind, told, tmp_path):
    numbers = count()

    def script(prompt):
        if kind.asks_for_summary in prompt.rpartition("<|im_start|>user")[2]:
            return f"<summary>{SUMMARY}</summary>"
        if SUMMARY in prompt:
            return "All read."
        if "<tools>" not in prompt or (number := next(numbers)) > 50:
            return "Nothing to do."
        (path := agent.project / f"notes{number}.txt").write_text(f"Part {number}\n{TEXT[:16_000]}")
        return kind.reading(path)

    with scripted(script, CONTEXT) as server:
        agent = kind(tmp_path, server.url, told)
        answer = agent.ask("Read all the notes.", may_fail=told > CONTEXT)
        if kind is Codex and told > CONTEXT:  # it ends the turn, and leaves compacting to the user
            agent.compact()
            answer = agent.ask("Go on.")
    assert "All read." in answer
    assert any(exchange.overflowed for exchange in server.exchanges) == (told > CONTEXT)
    assert server.turns[-1].tokens < CONTEXT / 2
