"""Which quants of a hub repository fit a machine, and how fast each would be. Only headers are read."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from headrace.bench.plan_report import Hardware, scenario_for
from headrace.config import ModelConfig
from headrace.errors import HeadraceError
from headrace.formats.gguf_names import GgufIndex, quant_of, shard_names
from headrace.formats.hub import HubUnreachableError, Revision, latest_revision
from headrace.formats.hub_download import Download
from headrace.models.catalog import parse_hub_name
from headrace.planner.decode import Drafting
from headrace.planner.scenario import Scenario
from headrace.progress import Progress

DEFAULT_LENGTHS = (512, 8192)


def whole_repository(model: str) -> Revision | None:
    """The hub's listing, if `model` names a repository but none of its quants."""
    name = parse_hub_name(model)
    return latest_revision(name.repository) if name and name.is_bare and not Path(model).exists() else None


def quant_reports(
    revision: Revision,
    config: ModelConfig,
    hardware: Hardware,
    lengths: Sequence[int],
    depth: int,
    progress: Progress,
) -> Iterator[dict[str, Any]]:
    """Yields the rows of `quants` in `plan --json`, from the smallest file up."""
    index = GgufIndex(revision.sizes)
    for done, name in enumerate(sorted(index.models, key=index.sizes.__getitem__)):
        progress("Reading headers", done, len(index.models))
        tag = quant if (quant := quant_of(name)) and index.find(quant) == name else name
        row: dict[str, Any] = {"quant": tag, "file": name, "bytes": index.sizes[name], "problem": None}
        try:
            download, file = Download(revision, shard_names(name)), revision.gguf(name)
            row |= _speeds(*scenario_for(file, config, hardware, lengths, depth, DEFAULT_LENGTHS), depth)
            if not hardware.gpu:
                download.check_space({})
        except HubUnreachableError:
            raise
        except HeadraceError as error:
            row["problem"] = str(error)
        yield row


def _speeds(scenario: Scenario, lengths: Sequence[int], depth: int) -> dict[str, Any]:
    costs, on_gpu = scenario.cost_model, scenario.machine.gpu and not scenario.plan.offloads
    step, drafted = costs.step(depth), Drafting(costs).rates(depth)
    return {
        "tier": "disk" if scenario.placement.disk_bytes else "card" if on_gpu else "ram",
        "context": scenario.context,
        "prompts": [
            {"tokens": tokens, "tokens_per_s": tokens / costs.prefill(tokens, depth).seconds}
            for tokens in sorted(set(lengths))
        ],
        "tokens_per_s": 1 / step.seconds,
        "drafted_tokens_per_s": drafted and drafted._asdict(),
    }
