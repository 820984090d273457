"""`headrace pull`, `list` and `rm`."""

import json
import time
from dataclasses import asdict
from typing import Annotated

from typer import Argument, Option

from headrace.cli.console import Display, say
from headrace.sizes import format_size


def pull(
    models: Annotated[list[str], Argument(metavar="MODEL...", help="owner/repo[:quant] on the hub.")],
) -> None:
    """Download or update models, and print their paths. An interrupted download resumes."""
    from headrace.models.resolver import resolve

    with Display() as display:
        display.print_results(str(resolve(model, display, update=True)) for model in models)


def list_models(as_json: Annotated[bool, Option("--json", help="Print JSON, with paths.")] = False) -> None:
    """List the downloaded and converted models."""
    from headrace.models.catalog import local_models

    models = local_models()
    if as_json:
        print(json.dumps(list(map(asdict, models)), indent=2, default=str))
    elif not models:
        say("No models yet; `headrace pull owner/repo[:quant]` downloads one")
    else:
        width = max(len(model.name) for model in models)
        print(f"{'NAME':{width}}  {'SIZE':>10}  {'MODIFIED':16}  STATUS")
        for model in models:
            modified = time.strftime("%Y-%m-%d %H:%M", time.localtime(model.modified))
            print(f"{model.name:{width}}  {format_size(model.size):>10}  {modified}  {model.status}")


def remove(
    models: Annotated[list[str], Argument(metavar="MODEL...", help="A name that `headrace list` shows.")],
) -> None:
    """Remove downloaded or converted models."""
    from headrace.models.removal import plan_removal

    for removal in [plan_removal(model) for model in models]:  # one wrong name, and nothing is removed
        say(f"Removed {removal.name}, which frees {format_size(removal.run())}")
