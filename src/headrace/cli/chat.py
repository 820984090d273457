"""Streams replies to standard output, and holds the interactive chat of `headrace run`."""

import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress

from headrace.cli.console import Display, say
from headrace.cli.text_input import MAX_CHARACTERS, piped_lines
from headrace.engine.engine import Engine
from headrace.engine.request import Finished, Request, Token
from headrace.engine.session import Session
from headrace.errors import HeadraceError
from headrace.text.chat_format.format import Turn, detect_format
from headrace.text.parts import Reasoning, Text

HINT = "Ctrl-C stops a reply, \\ continues a line, /clear starts over, and Ctrl-D or /exit leaves."


def chat(session: Session, opening: list[dict[str, str]], request: Callable[[list[int]], Request]) -> None:
    """Answers messages from standard input until it ends. Each turn prefills only the tokens that are new."""
    interactive = sys.stdin.isatty()
    if interactive:
        say(HINT)
    messages, lines = opening, iter(sys.stdin.readline, "") if interactive else piped_lines()
    while (text := _next_message(lines, interactive)) not in (None, "/exit"):
        if text == "/clear":
            messages = opening
        elif text:
            asked = [*messages, {"role": "user", "content": text}]
            try:
                with _deferred_interrupt() as interrupted:
                    reply = print_reply(session, request(session.engine.template.encode(asked)), interrupted)
            except HeadraceError as error:
                if not interactive:
                    raise
                say(f"Error: {error}. That message was left out; /clear starts over.")
            else:
                if reply or not interrupted():
                    messages = [*asked, _as_message(session.engine, asked, reply)]


def _as_message(engine: Engine, asked: list[dict[str, str]], reply: list[int]) -> dict[str, str]:
    """Separates a reply's reasoning from its answer, as templates expect. One with none stays as it is."""
    tokenizer = engine.tokenizer
    reply = [token for token in reply if token not in tokenizer.stop_tokens]
    parser = detect_format(engine.template).parser(Turn(engine.template.prompt(asked, {})))
    parts = [*parser.push(tokenizer.decode(reply, special=True)), *parser.flush()]
    if not (reasoning := "".join(part.text for part in parts if isinstance(part, Reasoning))):
        return {"role": "assistant", "content": tokenizer.decode(reply)}
    answer = "".join(part.text for part in parts if isinstance(part, Text))
    return {"role": "assistant", "content": answer, "reasoning_content": reasoning}


def _next_message(lines: Iterator[str], interactive: bool) -> str | None:
    """Reads a line, and more while each ends in a backslash. Returns None at the end of input."""
    text = ""
    while len(text) <= MAX_CHARACTERS:
        if interactive:
            print("  " if text else "> ", end="", file=sys.stderr, flush=True)
        line = next(lines, "")
        if not line:
            if interactive:
                say("")
            return text.strip() or None
        text += line
        if text.endswith("\\\n"):
            text = text.removesuffix("\\\n") + "\n"
        elif len(text) <= MAX_CHARACTERS:
            return text.strip()
    raise HeadraceError(f"a message is longer than the limit of {MAX_CHARACTERS:,} characters")


@contextmanager
def _deferred_interrupt() -> Iterator[Callable[[], bool]]:
    """Yields a check for Ctrl-C, which meanwhile raises nothing: that could leave the engine inconsistent."""
    pressed = False

    def note(*_: object) -> None:
        nonlocal pressed
        pressed = True
        signal.signal(signal.SIGINT, usual)  # so that a second Ctrl-C leaves at once

    usual = signal.signal(signal.SIGINT, note)
    try:
        yield lambda: pressed
    finally:
        signal.signal(signal.SIGINT, usual)


class _Stopped(Exception):
    pass


def print_reply(session: Session, request: Request, stop: Callable[[], bool] = lambda: False) -> list[int]:
    """Prints a reply as it is generated, and returns its ids. `stop` is polled between layers and tokens."""
    display = Display()
    ids = []

    def progress(stage: str, done: int, total: int) -> None:
        if stop():
            raise _Stopped
        display(stage, done, total)

    with display, suppress(_Stopped), closing(session.answer(request, progress)) as events:
        for event in events:
            if isinstance(event, Token):
                display.clear()
                print(event.text, end="", flush=True)
                ids.append(event.id)
            elif isinstance(event, Finished):
                display.print_results([""])
                if event.reason == "context":
                    say(f"The reply was cut short: the context (-c {session.engine.context}) is full.")
                say(_timing(event) + (" (emulated)" if session.engine.tiers.emulated else ""))
                break
            if stop():
                display.print_results([""])
                break
    return ids


def _timing(end: Finished) -> str:
    def rate(tokens: int, seconds: float) -> str:
        return f", {tokens / seconds:.1f} t/s" if tokens > 0 and seconds > 0 else ""

    reused = f" after {end.cached} reused" if end.cached else ""
    drafts = f" | Drafts: {end.accepted} of {end.drafted} accepted" if end.drafted else ""
    return (
        f"[Prompt: {end.prefilled} tokens{reused}{rate(end.prefilled, end.prefill_seconds)}"
        f" | Generation: {end.generated} tokens{rate(end.generated - 1, end.decode_seconds)}{drafts}]"
    )
