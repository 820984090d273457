"""Prints a model's reply as it is written."""

from collections.abc import Callable
from contextlib import closing, suppress

from headrace.cli.console import Display, say
from headrace.engine.request import Finished, Request, Token
from headrace.engine.session import Session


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
