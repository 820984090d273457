"""A conversation on standard input and output."""

import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress

from headrace.cli.console import Display, say
from headrace.cli.text_input import MAX_CHARACTERS, piped_lines
from headrace.engine.request import Finished, Request, Token
from headrace.engine.session import Session
from headrace.errors import HeadraceError

HINT = "Ctrl-C stops a reply, \\ continues a line, /clear starts over, and Ctrl-D or /exit leaves."


def chat(session: Session, opening: list[dict[str, str]], request: Callable[[list[int]], Request]) -> None:
    """Each turn sends the whole conversation, of which the session reads only what it does not hold."""
    attended = sys.stdin.isatty()
    if attended:
        say(HINT)
    messages, lines = opening, iter(sys.stdin.readline, "") if attended else piped_lines()
    while (text := _next_message(lines, attended)) not in (None, "/exit"):
        if text == "/clear":
            messages = opening
        elif text:
            asked = [*messages, {"role": "user", "content": text}]
            try:
                with _noting_interrupts() as interrupted:
                    reply = print_reply(session, request(session.engine.template.encode(asked)), interrupted)
            except HeadraceError as error:
                if not attended:
                    raise
                say(f"Error: {error}. That message was left out; /clear starts over.")
            else:
                if reply or not interrupted():
                    messages = [*asked, {"role": "assistant", "content": reply}]


def _next_message(lines: Iterator[str], attended: bool) -> str | None:
    """A line, and more while each ends in a backslash. None at the end of input."""
    text = ""
    while len(text) <= MAX_CHARACTERS:
        if attended:
            print("  " if text else "> ", end="", file=sys.stderr, flush=True)
        line = next(lines, "")
        if not line:
            if attended:
                say("")
            return text.strip() or None
        text += line
        if text.endswith("\\\n"):
            text = text.removesuffix("\\\n") + "\n"
        elif len(text) <= MAX_CHARACTERS:
            return text.strip()
    raise HeadraceError(f"a message is longer than the limit of {MAX_CHARACTERS:,} characters")


@contextmanager
def _noting_interrupts() -> Iterator[Callable[[], bool]]:
    """Yields whether Ctrl-C was pressed. An exception could strike half-way through the engine's accounts."""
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


# MERGED: Prints a model's reply as it is written.
class _Stopped(Exception):
    pass


def print_reply(session: Session, request: Request, stop: Callable[[], bool] = lambda: False) -> str:
    """Returns the text printed. `stop` is asked between layers and tokens, where the session is whole."""
    display = Display()
    pieces = []

    def progress(stage: str, done: int, total: int) -> None:
        if stop():
            raise _Stopped
        display(stage, done, total)

    with display, suppress(_Stopped), closing(session.answer(request, progress)) as events:
        for event in events:
            if isinstance(event, Token):
                display.clear()
                print(event.text, end="", flush=True)
                pieces.append(event.text)
            elif isinstance(event, Finished):
                display.print_results([""])
                if event.reason == "context":
                    say(f"The reply was cut short: the context (-c {session.engine.context}) is full.")
                say(_timing(event) + (" (emulated)" if session.engine.tiers.emulated else ""))
                break
            if stop():
                display.print_results([""])
                break
    return "".join(pieces)


def _timing(end: Finished) -> str:
    def rate(tokens: int, seconds: float) -> str:
        return f", {tokens / seconds:.1f} t/s" if tokens > 0 and seconds > 0 else ""

    reused = f" after {end.cached} reused" if end.cached else ""
    drafts = f" | Drafts: {end.accepted} of {end.drafted} accepted" if end.drafted else ""
    return (
        f"[Prompt: {end.prefilled} tokens{reused}{rate(end.prefilled, end.prefill_seconds)}"
        f" | Generation: {end.generated} tokens{rate(end.generated - 1, end.decode_seconds)}{drafts}]"
    )
