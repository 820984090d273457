"""Formats benchmark records as llama-bench does, yielding text as the records arrive."""

import csv
import io
import json
from collections.abc import Iterable, Iterator
from enum import StrEnum
from typing import Any

from headrace.bench.tables import figure
from headrace.bench.workloads import Workload
from headrace.sizes import GIB, MIB

Record = dict[str, Any]

# Title and width; a negative width aligns left. Scripts rely on "test" and "t/s" coming last.
_COLUMNS = {
    "model": -30,
    "size": 10,
    "params": 10,
    "backend": -15,
    "threads": 7,
    "experts moved": 13,
    "hit rate": 8,
    "disk read": 10,
    "waited": 9,
    "peak memory": 11,
    "floor t/s": 10,
    "planned t/s": 11,
    "test": 15,
    "t/s": 20,
}


class Format(StrEnum):
    MD = "md"
    JSON = "json"
    JSONL = "jsonl"
    CSV = "csv"


def report(records: Iterable[Record], format: Format) -> Iterator[str]:
    match format:
        case Format.MD:
            return _markdown(records)
        case Format.JSON:
            return _json(records)
        case Format.JSONL:
            return map(json.dumps, records)
        case Format.CSV:
            return _csv(records)


def _markdown(records: Iterable[Record]) -> Iterator[str]:
    def row(cells: Iterable[str]) -> str:
        sized = zip(cells, _COLUMNS.values(), strict=True)
        return f"| {' | '.join(cell.rjust(width).ljust(-width) for cell, width in sized)} |"

    yield row(_COLUMNS)
    yield row("-" * -width if width < 0 else ":".rjust(width, "-") for width in _COLUMNS.values())
    build = ""
    for record in records:
        build, parameters = record["build_commit"], record["model_n_params"]
        test = Workload(record["n_prompt"], record["n_gen"], record["n_depth"])
        drafts = f", {record['n_accepted']}/{record['n_drafted']} drafts" if record["n_drafted"] else ""
        cells = [
            record["model_type"],
            _size(record["model_size"]),
            f"{parameters / 1e6:.2f} M" if parameters < 1e9 else f"{parameters / 1e9:.2f} B",
            record["backends"] + " (emulated)" * record["emulated"] + drafts,
            str(record["n_threads"]),
            _size(record["avg_expert_bytes"]),
            f"{record['hit_rate']:.1%}",
            _size(record["avg_disk_bytes"]),
            f"{record['avg_waited_ns'] / 1e6:.0f} ms",
            _size(record["peak_bytes"]),
            f"{1e9 * (record['n_prompt'] + record['n_gen']) / record['floor_ns']:.0f}",
            f"{1e9 * (record['n_prompt'] + record['n_gen']) / record['predicted_ns']:.0f}"
            if record["predicted_ns"]
            else "-",
            f"agent, {figure(record['avg_ns'] / 1e9)} s" if record["n_turns"] else test.name,
            f"{record['avg_ts']:.2f} ± {record['stddev_ts']:.2f}",
        ]
        yield row(cells)
    yield f"\nbuild: {build}"


def _size(size: int) -> str:
    return f"{size / MIB:.2f} MiB" if size < GIB else f"{size / GIB:.2f} GiB"


def _json(records: Iterable[Record]) -> Iterator[str]:
    finished = []
    try:
        for record in records:
            finished.append(record)
    finally:  # an interrupted benchmark still prints a valid array of the finished tests
        yield json.dumps(finished, indent=2)


def _csv(records: Iterable[Record]) -> Iterator[str]:
    for index, record in enumerate(records):
        fields = {name: value for name, value in record.items() if not isinstance(value, list)}
        if index == 0:
            yield ",".join(fields)
        line = io.StringIO()
        csv.writer(line, quoting=csv.QUOTE_ALL, lineterminator="").writerow(map(_as_text, fields.values()))
        yield line.getvalue()


def _as_text(value: object) -> str:
    """Prefixes a quote to text, such as a file name, that a spreadsheet would take for a formula."""
    text = str(value)
    return f"'{text}" if text.startswith(("=", "+", "-", "@", "\t", "\r")) else text
