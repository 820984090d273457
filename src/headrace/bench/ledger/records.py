"""Converts the records of llama-bench and `headrace bench` to partial rows, and adds them to a ledger.

The texts in these rows must not change: a file that is imported again has to match its earlier rows.
"""

import re
import secrets
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePath
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, ValidationError

from headrace.bench.ledger.file import add_rows
from headrace.bench.ledger.row import (
    NO_COMMIT,
    OFFLOAD_BY_STORE,
    Fields,
    Positive,
    build_row,
    describe_errors,
    parse_settings,
)
from headrace.errors import HeadraceError
from headrace.sizes import GIB, format_rate, format_size
from headrace.version import full_commit

ALL_LAYERS = 99  # the customary -ngl for all layers

# The fields that differ between the tests of one run.
_RESULTS = re.compile(r"n_(prompt|gen|depth)$|test_time$|(avg|stddev|samples|peak|floor|predicted)_")
_IN_RAM = re.compile(r"=(CPU|\w+_Host)")  # the buffers that -ot can name

Size = Annotated[int, Field(ge=0, le=10**18)]


class Record(BaseModel):
    """The fields that both benchmarks write. Validation is lax, since every value in a CSV is text."""

    model_filename: str
    model_type: str
    build_commit: str
    cpu_info: str = ""
    gpu_info: str = ""
    test_time: str
    n_prompt: Size
    n_gen: Size
    n_depth: Size = 0
    avg_ns: Annotated[int, Field(gt=0, le=10**18)]
    avg_ts: Positive

    def fields(self) -> Fields:
        return {
            "family": self.model_type.partition(" ")[0],
            "model": PurePath(self.model_filename.replace("\\", "/")).name.removesuffix(".gguf"),
            "quant": self.model_type.split(" ", 2)[-1],  # llama-bench puts a size between the two
            "gpu": self.gpu_info or "none",
            "cpu": self.cpu_info,
            "build": self.build_commit,
            "provenance": "result-json",
            "date": self.test_time[:10],
            "prompt_tokens": self.n_prompt,
            "prefill_tok_s": self.avg_ts,
            "ttft_s": self.avg_ns / 1e9,
            "concurrency": 1,
        }


class LlamaBenchRecord(Record):
    n_batch: Size
    n_ubatch: Size
    n_gpu_layers: int
    n_cpu_moe: int = 0
    tensor_buft_overrides: str = "none"
    fit_target: int = 0

    def fields(self) -> Fields:
        overrides = self.tensor_buft_overrides
        fields = super().fields() | {
            "engine": "llama.cpp",
            "protocol": "llama-bench: the mean of runs on random tokens",
            "store_detail": f"-ngl {self.n_gpu_layers} -ncmoe {self.n_cpu_moe} -ot {overrides}",
            "schedule": "chunked",
            "chunk_tokens": min(self.n_batch, self.n_ubatch),
        }
        if not self.gpu_info or not self.n_gpu_layers or self.n_cpu_moe or _IN_RAM.search(overrides):
            return fields | {"offload": True}
        if not self.fit_target and not 0 < self.n_gpu_layers < ALL_LAYERS:
            return fields | {"store": "vram-only"}
        return fields  # the record does not say how many layers the model has


class HeadraceRecord(Record):
    model_expert_bytes: Size
    avg_expert_bytes: Size
    avg_disk_bytes: Size
    expert_tier: Literal["vram", "ram", "disk"]
    n_drives: Size
    n_pass: Size
    n_threads: Size
    warm_up: bool
    vram_limit: Size
    ram_limit: Size
    link_limit: Size
    disk_limit: Size
    emulated: bool
    link_bytes_per_s: Size
    floor_ns: Size

    def fields(self) -> Fields:
        limits = (
            ("--vram", self.vram_limit, format_size),
            ("--ram", self.ram_limit, format_size),
            ("--link-limit", self.link_limit, format_rate),
            ("--disk-limit", self.disk_limit, format_rate),
        )
        flags = " ".join(f"{flag} {formatter(limit)}" for flag, limit, formatter in limits if limit)
        drive = "nvme-capped" if self.disk_limit else "unknown"  # only the user knows the drive's kind
        store, detail = {
            "vram": ("vram-only", "every expert on the card"),
            "ram": ("ram-all", "experts in RAM"),
            "disk": (drive, f"experts read from disk (drives: {self.n_drives})"),
        }[self.expert_tier]
        return super().fields() | {
            "engine": "Headrace",
            "mode": flags or "no limits",
            "protocol": "headrace bench: the mean of runs on fresh random tokens",
            "store": store,
            "store_detail": detail,
            "offload": self.expert_tier != "vram",
            "ram_cap_gb": self.ram_limit / GIB or None,
            "io": {"read_gbps": self.avg_disk_bytes / self.avg_ns} if self.avg_disk_bytes else None,
            "threads": self.n_threads,
            "schedule": "layer-major",
            "chunk_tokens": self.n_pass,
            "expert_bytes": self.model_expert_bytes,
            "bytes_moved": self.avg_expert_bytes,
            "disk_bytes": self.avg_disk_bytes,
            "link_bytes_per_s": min(self.link_bytes_per_s, self.link_limit or self.link_bytes_per_s),
            "floor_s": self.floor_ns / 1e9,
            "cold": not self.warm_up,
            "emulated": self.emulated,
        }


def prefill_fields(record: Any, location: str) -> Fields | None:
    """Returns a record's partial row, or None unless it times only a prefill into an empty context."""
    if not isinstance(record, dict):
        raise HeadraceError(f"{location}: this is not a benchmark's record")
    try:
        test = (HeadraceRecord if "floor_ns" in record else LlamaBenchRecord).model_validate(record)
    except ValidationError as error:
        raise HeadraceError(f"{location}: {describe_errors(error)[0]}") from None
    return None if test.n_gen or test.n_depth else test.fields()


def settings(record: Fields) -> dict[str, str]:
    """The fields of a record that are the same for every test of one run."""
    return {name: str(value) for name, value in record.items() if not _RESULTS.match(name)}


class Recorder:
    """Adds what `bench` and `ab` measure to a ledger.

    It checks the ledger and the settings first, so that a mistake does not cost the measurements.
    """

    def __init__(self, ledger: Path, settings: Iterable[str], command: str) -> None:
        self._ledger, self._overrides = ledger, parse_settings(settings)
        commit = full_commit().removesuffix("-dirty").replace("unknown", NO_COMMIT)
        source = {"repo": "headrace", "commit": commit, "path": f"headrace {command}"}
        self._origin = {"dataset": ledger.stem, "source": source | {"run_id": secrets.token_hex(4)}}
        if "id" in self._overrides:
            raise HeadraceError("--set id would give every row the same one; set source.run_id to name a run")
        if (
            command == "ab"
            and "offload" not in self._overrides
            and self._overrides.get("store") not in OFFLOAD_BY_STORE
        ):
            raise HeadraceError("a row must say where the weights are; add, say, --set store=ram-all")
        add_rows(ledger, [])

    def add(self, measured: Iterable[Fields]) -> None:
        partials = ((self._origin, fields, self._overrides) for fields in measured)
        add_rows(self._ledger, [build_row(secrets.token_hex(), "a new row", *each) for each in partials])

    def record_each(self, records: Iterable[Fields]) -> Iterator[Fields]:
        """Yields a benchmark's records, adding each prefill test to the ledger as it arrives."""
        for record in records:
            if fields := prefill_fields(record, "a new row"):
                self.add([fields])
            yield record
