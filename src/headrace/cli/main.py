"""The entry point. Each command imports slow modules only when it runs, so that help is instant."""

import atexit
import gc
import io
import logging
import os
import sys

import typer

from headrace.cli import ledger
from headrace.cli.bench import ab, bench, soak
from headrace.cli.check import check
from headrace.cli.command import Command, Group, ServeCommand
from headrace.cli.console import LogHandler, say
from headrace.cli.doctor import doctor
from headrace.cli.handoff import prefill, receive
from headrace.cli.image import image
from headrace.cli.launch import launch
from headrace.cli.models import list_models, pull, remove
from headrace.cli.options import Version
from headrace.cli.perplexity import perplexity
from headrace.cli.plan import plan
from headrace.cli.run import run
from headrace.cli.serve import serve
from headrace.cli.synth import synth
from headrace.cli.worker import worker
from headrace.errors import HeadraceError


def main() -> None:
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(encoding="utf-8-sig", errors="replace", newline=None)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="replace")
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")  # or a worker's link warns of each unnamed address
    logger = logging.getLogger("headrace")
    logger.addHandler(LogHandler())
    logger.setLevel(logging.INFO)
    # At the default threshold, garbage collection adds half a second to PyTorch's import.
    gc.set_threshold(50_000)
    atexit.register(_prepare_last_collection)
    try:
        # Typer itself is quiet about Ctrl-C and a closed pipe.
        build_app(*sys.argv[1:2])(prog_name="headrace")
    except (HeadraceError, OSError) as error:
        say(f"Error: {error}")
        sys.exit(1)


def _prepare_last_collection() -> None:
    """Skips the collection at exit, saving half a second, unless Triton is loaded: 3.9 then reports leaks."""
    if "triton" in sys.modules:
        gc.unfreeze()
    else:
        gc.freeze()


def build_app(first_word: str | None = None) -> typer.Typer:
    """If the first word names a command, the others are left out: Typer is slow to read all their flags."""
    app = typer.Typer(
        cls=Group,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
    )
    app.callback()(_root)
    daily = run, serve, launch, image, pull, list_models, remove, plan, doctor
    commands = {
        {list_models: "list", remove: "rm"}.get(command, command.__name__): command
        for command in (*daily, worker, prefill, receive, bench, ab, soak, perplexity, synth, check)
    }
    for name, command in commands.items():
        if first_word == name or first_word not in (*commands, "ledger"):
            app.command(name, cls=ServeCommand if command is serve else Command)(command)
    ledgers = typer.Typer(no_args_is_help=True, help="Keep, fit and report prefill measurements.")
    for subcommand in ledger.COMMANDS:
        ledgers.command(subcommand.__name__.rstrip("_"), cls=Command)(subcommand)
    app.add_typer(ledgers, name="ledger")
    return app


def _root(version: Version = False) -> None:
    """Run GGUF mixture-of-experts models that do not fit on the GPU."""
