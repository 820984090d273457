"""`headrace doctor`."""

import re
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit

from headrace.cli.options import Device


def doctor(
    models: Annotated[
        Path | None,
        Argument(metavar="PATH", exists=True, help="A model, or their folder. Default: the hub's cache."),
    ] = None,
    device: Device = "auto",
) -> None:
    """Report what on this machine holds Headrace back, and what to do."""
    from huggingface_hub.constants import HF_HUB_CACHE

    from headrace.bench.doctor import examine

    home = re.compile(rf"(?<!\S){re.escape(str(Path.home()))}(?=[/\s])")  # which has the user's name
    fatal = False
    for finding in examine(device, models or Path(HF_HUB_CACHE)):
        verdict = "FAIL" if finding.fatal else "warn" if finding.remedy else "ok"
        remedy = f"\n{'':16}{finding.remedy}" if finding.remedy else ""
        print(home.sub("~", f"{verdict:6}{finding.subject:10}{finding.facts}{remedy}"), flush=True)
        fatal |= finding.fatal
    if fatal:
        raise Exit(1)
