"""Prints replies as they are generated, and holds the chat of `headrace run`."""

import re
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial

from rich.console import Console

from headrace.api.llm import LLM
from headrace.api.reply import Reply
from headrace.cli.console import Display, say
from headrace.cli.line_editor import typed_messages
from headrace.cli.text_input import piped_messages
from headrace.engine.request import Finished
from headrace.errors import HeadraceError
from headrace.server.json_io import Json

HINT = "Send a message, or /help for commands and keys. Ctrl-D leaves."
PIPE_HINT = "Each line of standard input is a message. To send all of it as one, add -f -"
HELP = '''\
/clear         Forget the conversation
/exit, /bye    Leave, as Ctrl-D does
/help, /?      Show this

Enter          Send the message. A paste is one message, whatever its lines
Alt-Enter      Start a new line, as Enter does after \\ or between """ and """
Up, Down       Recall earlier messages
Ctrl-R         Search them
Ctrl-C         Stop the reply, or discard what is typed'''
_COMMAND = re.compile(r"/[a-z]+(?= |$)")


def chat(
    engine: LLM, ask: Callable[..., Reply], opening: list[Json], history: bool, images: list[Json]
) -> None:
    """Answers messages from standard input until it ends. `ask` is `engine.chat` with the user's settings.

    `images` are content parts, for the first message of a conversation.
    """
    interactive, messages = sys.stdin.isatty(), opening
    say(HINT if interactive else PIPE_HINT)
    for typed in typed_messages(history) if interactive else piped_messages():
        match typed.strip():
            case "":
                pass
            case "/exit" | "/bye":
                return
            case "/clear":
                messages = opening
                say("The conversation is cleared.")
            case "/help" | "/?":
                say(HELP)
            case _ if interactive and "\n" not in typed and (command := _COMMAND.match(typed)):
                say(f"There is no command {command[0]}; see /help. To send it, put a space before it.")
            case text:
                try:
                    content = (
                        [*images, {"type": "text", "text": text}] if images and messages is opening else text
                    )
                    messages = _take_turn(engine, ask, messages, content)
                except HeadraceError as error:
                    if not interactive:
                        raise
                    say(f"Error: {error}. That message was left out; /clear starts over.")


def _take_turn(engine: LLM, ask: Callable[..., Reply], messages: list[Json], content: object) -> list[Json]:
    """Returns the conversation with this turn, or without it if it is stopped before any reply."""
    asked = [*messages, {"role": "user", "content": content}]
    with _deferred_interrupt() as interrupted:
        reply = print_reply(engine, partial(ask, asked), interrupted)
    return [*asked, reply.message] if reply.finished or reply.text or reply.reasoning else messages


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


def print_reply(engine: LLM, start: Callable[..., Reply], stop: Callable[[], bool] = lambda: False) -> Reply:
    """Prints the text on standard output, and the reasoning on standard error.

    `start` takes `progress`, and returns the stream. `stop` is polled between layers and between deltas.
    """
    display, aside, reasoning = Display(), Console(stderr=True), False

    def progress(stage: str, done: int, total: int) -> None:
        if stop():
            raise _Stopped
        display(stage, done, total)

    reply = start(progress=progress)
    with display, suppress(_Stopped):
        for delta in reply:
            display.clear()
            if delta.reasoning:
                aside.out(delta.reasoning, style="dim", end="", highlight=False)
            else:
                if reasoning:
                    say("\n")
                print(delta.text, end="", flush=True)
            reasoning = bool(delta.reasoning)
            if stop():
                break
        if reasoning:
            say("")
        display.print_results([""])
    if end := reply.finished:
        if end.reason == "context":
            say(f"The reply was cut short: the context (-c {engine.context}) is full.")
        say(_timing(end) + (" (emulated)" if engine.tiers.emulated else ""))
    return reply


def _timing(end: Finished) -> str:
    def rate(tokens: int, seconds: float) -> str:
        return f", {tokens / seconds:.1f} t/s" if tokens > 0 and seconds > 0 else ""

    reused = f" after {end.cached} reused" if end.cached else ""
    drafts = f" | Drafts: {end.accepted} of {end.drafted} accepted" if end.drafted else ""
    return (
        f"[Prompt: {end.prefilled} tokens{reused}{rate(end.prefilled, end.prefill_seconds)}"
        f" | Generation: {end.generated} tokens{rate(end.generated - 1, end.decode_seconds)}{drafts}]"
    )
