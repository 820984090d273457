"""`headrace check`."""

import sys

from headrace.cli.console import Display
from headrace.cli.options import Device
from headrace.errors import HeadraceError


def check(device: Device = "auto") -> None:
    """Compare every kernel with its reference on this device."""
    from rich.box import SIMPLE_HEAD
    from rich.console import Console
    from rich.table import Column, Table

    from headrace.bench.kernel_checks.compare import check_kernels

    with Display() as display:
        outcomes = list(check_kernels(device, display))
    titles = ("kernel", "case", "error", "tolerance", "result")
    table = Table(*(Column(title, overflow="fold") for title in titles), box=SIMPLE_HEAD, show_edge=False)
    for outcome in outcomes:
        numbers = f"{outcome.error:.1e}", f"{outcome.tolerance:.1e}"
        verdict, style = ("ok", None) if outcome.passed else ("FAILED", "red")
        table.add_row(outcome.kernel, outcome.case, *numbers, verdict, style=style)
    width = None if sys.stdout.isatty() else 1000  # in a file, each check stays on one line
    Console(width=width, markup=False, emoji=False, highlight=False).print(table)
    if failed := sum(not outcome.passed for outcome in outcomes):
        raise HeadraceError(f"{failed} of {len(outcomes)} checks failed")
    print(f"All {len(outcomes)} checks passed.", flush=True)
