"""The `headrace` command. Each subcommand imports what it needs when it runs, so that help is instant."""

import sys

import typer

from headrace.cli.console import say
from headrace.cli.synth import synth
from headrace.errors import HeadraceError


def main() -> None:
    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
    app.callback()(root)
    app.command()(synth)
    try:
        app(prog_name="headrace")
    except HeadraceError as error:
        say(f"Error: {error}")
        sys.exit(1)


def root() -> None:
    """Run GGUF mixture-of-experts models that do not fit on the GPU."""
