"""Scores the planner on measured runs of synthetic models, and fits its constants. See docs/planner.md.

    PYTHONPATH=tests python -m support.planner_accuracy docs/planner-runs.jsonl [--fit] [--cells]

A line of the file is one `Run`. `--fit` reads only those marked `fitted`, so the others stay held out.
"""

import argparse
import inspect
import re
import shlex
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
import typer
from pydantic import BaseModel

from headrace.bench import plan_report
from headrace.bench.tables import markdown_table
from headrace.bench.throughput import planned_seconds
from headrace.bench.workloads import Workload
from headrace.cli.main import build_app
from headrace.cli.options import Loader
from headrace.planner import fitted
from headrace.planner.cost_model import CostModel
from headrace.planner.decode import Drafting
from headrace.planner.machine import Machine
from headrace.sizes import GIB
from support.paper import header_of

TOLERANCE = 0.15
REQUEST_SECONDS, ID_SECONDS = 2e-3, 0.3e-6  # that a client waits for HTTP, and for each id to be parsed
PRIOR, OUTLIER = (
    0.1,
    0.1,
)  # in a fit: the weight that holds a constant, and the error from which one counts less


class Timing(BaseModel):
    prompt: int = 0
    generated: int = 0
    depth: int = 0
    clients: int = 1
    seconds: float


class Run(BaseModel):
    model: str  # as `synth` names it
    layers: int | None = None
    vocabulary: int | None = None
    head: bool = False  # an MTP head lay beside it
    flags: str  # of the load
    served: bool  # a client timed `serve`; otherwise it is from `bench`
    build: str
    machine: Machine  # the profile, with the drive's rate if that was needed
    fitted: bool
    timings: list[Timing]


class Cell(NamedTuple):
    run: Run
    timing: Timing
    costs: CostModel

    @property
    def kind(self):
        if self.timing.generated:
            return "Decode with drafts" if self._drafted() else "Decode"
        return "Turns" if self.timing.depth else "Prompts"

    @property
    def tier(self):
        costs = self.costs
        if not costs.plan.offloads:
            return "resident"
        if costs.prefill(costs.plan.longest_pass).read_bytes:
            return "from disk"
        return "partly unpinned" if costs.pinned < costs.plan.footprint.expert_bytes else "from RAM"

    def error(self):
        """The predicted time over the measured one, less 1."""
        timing, costs = self.timing, self.costs
        if not self.run.served:
            seconds = planned_seconds(costs, Workload(timing.prompt, timing.generated, timing.depth))
        elif timing.prompt:
            seconds = costs.prefill(timing.prompt, timing.depth).seconds
            seconds += REQUEST_SECONDS + ID_SECONDS * (timing.depth + timing.prompt)
        elif drafted := self._drafted():  # a synthetic head knows when it is right
            seconds = timing.generated * timing.clients / drafted.informed
        else:
            seconds = timing.generated * costs.step(timing.depth, timing.clients).seconds
        return seconds / timing.seconds - 1

    def _drafted(self):
        drafts = self.run.served or self.costs.costs.model.loader.options.speculation.explicit
        return drafts and Drafting(self.costs).rates(self.timing.depth, self.timing.clients)


def read_cells(path):
    runs = [Run.model_validate_json(line) for line in path.read_text().splitlines()]
    return [
        Cell(run, timing, costs) for run in runs for costs in [_cost_model(run)] for timing in run.timings
    ]


def score(cells):
    """A table of how many cells are within the tolerance, with those that were fitted to apart."""
    groups = defaultdict(list)
    for cell in cells:
        use, error = "Fitted" if cell.run.fitted else "Held out", cell.error()
        groups[use, f"{cell.kind}, {cell.tier}"].append(error)
        groups[use, "All"].append(error)
    rows = []
    for key, errors in sorted(groups.items()):
        within = np.abs(errors) <= TOLERANCE
        figures = f"{within.sum()} ({within.mean():.0%})", f"{max(errors, key=abs):+.0%}"
        rows.append([*key, str(len(errors)), *figures])
    return markdown_table(["Runs", "Cells", "Count", "Within 15%", "Worst error in time"], rows)


def fit(cells):
    """Gauss-Newton steps on the constants' logarithms. One that no cell depends on stays as it is."""
    names = [name for name in vars(fitted) if name.isupper()]
    start = np.log([getattr(fitted, name) for name in names])

    def residuals(point):
        vars(fitted).update(zip(names, np.exp(point).tolist(), strict=True))
        for cell in cells:
            cell.costs.costs.mixer.cache_clear()
        return np.log1p([cell.error() for cell in cells])

    point = start
    for _ in range(4):
        errors = residuals(point)
        slopes = np.array([residuals(point + step) - errors for step in 0.05 * np.eye(len(names))]).T / 0.05
        weights = 1 / np.maximum(1, np.abs(errors) / OUTLIER)
        curvature = slopes.T * weights @ slopes + PRIOR**2 * np.eye(len(names))
        point = point - np.linalg.solve(curvature, slopes.T * weights @ errors + PRIOR**2 * (point - start))
    residuals(point)
    source = Path(fitted.__file__)
    rewritten = re.sub(
        r"(?m)^(\w+) = [\d.]+",
        lambda line: f"{line[1]} = {round(vars(fitted)[line[1]], 2)}",
        source.read_text(),
    )
    source.write_text(rewritten)


def _cost_model(run):
    command = typer.main.get_command(build_app("plan")).commands["plan"]
    given = command.make_context("plan", [run.model, *shlex.split(run.flags)]).params
    loader = Loader(**{name: given[name] for name in inspect.signature(Loader).parameters})
    config = loader.config(given["context"], given["slots"])
    offload = replace(config.offload, ram=512 * GIB if config.offload.ram is None else config.offload.ram)
    gpu, disk = "h200" if "h200" in run.machine.name.lower() else "h100", run.machine.rates.get("disk")
    hardware = plan_report.Hardware("cpu", config.products, offload, False, gpu, None, disk)
    with patch.object(plan_report, "estimate_machine", return_value=run.machine):
        file = header_of(run.model, run.layers, run.vocabulary, head=run.head)
        return plan_report.build_scenario(file, config.model, hardware).cost_model


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("runs", type=Path)
    parser.add_argument("--fit", action="store_true", help="first rewrite planner/fitted.py")
    parser.add_argument("--cells", action="store_true", help="print each cell's error")
    arguments = parser.parse_args()
    cells = read_cells(arguments.runs)
    if arguments.fit:
        fit([cell for cell in cells if cell.run.fitted])
    for cell in cells if arguments.cells else ():
        print(
            f"{cell.error():+5.0%} {'*' * cell.run.fitted:1} {cell.run.model} {cell.run.flags}: {cell.timing}"
        )
    print(score(cells))


if __name__ == "__main__":
    main()
