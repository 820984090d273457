"""`headrace soak`."""

from typing import Annotated

from typer import Argument, Option

from headrace.cli.ab import SERVER, ApiKey, Gpu, Timeout, unwind_on_signals
from headrace.cli.console import say
from headrace.errors import HeadraceError


def soak(
    server: Annotated[str, Argument(metavar="SERVER", help=SERVER)],
    duration: Annotated[int, Option(min=1, max=10**7, help="Seconds to run for.")] = 600,
    interval: Annotated[int, Option(min=1, max=10**7, help="Seconds of load between probes.")] = 30,
    slots: Annotated[int, Option("-np", "--parallel", min=1, max=256, help="Conversations at once.")] = 4,
    prompt: Annotated[
        int, Option("-p", "--n-prompt", min=1, max=10**7, help="The longest first prompt.")
    ] = 2048,
    generated: Annotated[int, Option("-n", "--n-gen", min=1, max=10**6, help="Tokens in a reply.")] = 64,
    no_tools: Annotated[bool, Option("--no-tools", help="Skip the tool-call probe.")] = False,
    pid: Annotated[
        int | None, Option(min=1, max=2**31 - 1, help="The process behind a URL, to watch its memory.")
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print a JSON line for each spell.")] = False,
    api_key: ApiKey = None,
    gpu: Gpu = 0,
    timeout: Timeout = 600,
) -> None:
    """Keep a server busy, and report errors, changed answers, speed, memory and the card's state."""
    from headrace.bench.servers.card import Card
    from headrace.bench.servers.soak import Load, soak
    from headrace.bench.servers.soak_report import HEADER, findings, json_line, markdown_line
    from headrace.bench.servers.target import Target, private_bytes

    target, spells = Target(server, api_key, timeout), []
    if pid and private_bytes(pid) is None:
        raise HeadraceError(f"--pid {pid} is not a running process")
    load = Load(duration, interval, slots, prompt, generated, tools=not no_tools)
    unwind_on_signals()
    with target.running() as client, Card(gpu if target.is_local else None) as card:
        say(f"Watching {card.name}" if card.name else "No card is watched")
        if not as_json:
            print(HEADER, flush=True)
        try:
            for spell in soak(client, load, card, pid or target.pid):
                spells.append(spell)
                print(json_line(spell) if as_json else markdown_line(spell), flush=True)
        finally:
            if spells:
                say("\n".join(findings(spells)))
        if any(spell.errors for spell in spells):
            raise HeadraceError("the soak found errors")
