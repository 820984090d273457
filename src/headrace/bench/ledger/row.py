"""A row of the public prefill-cost dataset, and the fields that Headrace adds to it."""

import datetime
import json
import reprlib
from contextlib import suppress
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError
from pydantic_core import PydanticCustomError

from headrace.errors import HeadraceError

Fields = dict[str, Any]
Schedule = Literal["chunked", "layer-major"]

MOST_GIB = 10**8


def _whole(value: object) -> object:
    """Tools that hold every number as a float write 8192.0."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _real_day(text: str) -> str:
    with suppress(ValueError):
        if datetime.date.fromisoformat(text).isoformat() == text:
            return text
    raise PydanticCustomError("day", "it should be a day, written as YYYY-MM-DD")


Name = Annotated[str, Field(pattern=r"\S")]
Count = Annotated[int, Field(gt=0, le=10**12), BeforeValidator(_whole)]
Positive = Annotated[float, Field(ge=1e-9, le=1e15)]
Amount = Annotated[float, Field(ge=0, le=1e18)]


class _Part(BaseModel):
    model_config = ConfigDict(strict=True, frozen=True, allow_inf_nan=False)


class Source(_Part):
    repo: Name
    commit: Annotated[str, Field(pattern=r"^[0-9a-fA-F]{40}$")]
    path: Name
    run_id: str | None = None
    sha256: str | None = None  # of an imported file
    first_sha256: str | None = None  # of that file when it was first imported, if it has grown since


class Io(_Part):
    read_gbps: Amount | None = None
    iops: Amount | None = None
    read_latency_ms: Amount | None = None
    pct_of_ceiling: Amount | None = None


class Row(_Part):
    id: Name
    dataset: Name
    family: Name
    model: Name
    gpu: Name
    protocol: Name
    store_detail: Name
    source: Source
    provenance: Literal["result-json", "registry-run", "sweep-json", "transcribed"]
    date: Annotated[str, AfterValidator(_real_day)]
    store: Literal[
        "vram-only",
        "ram-all",
        "nvme-single",
        "nvme-raid0",
        "nvme-capped",
        "unified-memory",
        "usb-or-oculink",
        "disk-engram",
        "unknown",
    ]
    offload: bool
    prompt_tokens: Count
    prefill_tok_s: Positive

    quant: str | None = None
    cpu: str | None = None
    host: str | None = None
    mode: str | None = None
    engine: str | None = None
    notes: str | None = None
    duplicate_of: str | None = None
    date_is_commit: bool | None = None
    ram_cap_gb: Amount | None = None
    ttft_s: Positive | None = None
    decode_tok_s: Amount | None = None
    concurrency: Count | None = None
    io: Io | None = None

    # Headrace's own.
    ledger_version: Literal[1] | None = None
    build: str | None = None
    threads: Count | None = None
    derived: list[str] | None = None  # the fields that were calculated from others
    schedule: Schedule | None = None
    chunk_tokens: Count | None = None
    expert_bytes: Amount | None = None
    expert_gib: Annotated[float, Field(ge=0, le=MOST_GIB)] | None = None  # how people type the above
    bytes_moved: Amount | None = None
    disk_bytes: Amount | None = None
    link_bytes_per_s: Positive | None = None
    floor_s: Positive | None = None
    cold: bool | None = None
    emulated: bool | None = None

    _given: Fields

    @property
    def given(self) -> Fields:
        """Every field as it was written, unknown ones too."""
        return self._given

    @property
    def seconds(self) -> float:
        """To the first token."""
        return self.ttft_s or self.prompt_tokens / self.prefill_tok_s

    @property
    def origin(self) -> str | None:
        """The same for all rows imported from one file, however it grew between imports."""
        return self.source.first_sha256 or self.source.sha256

    def states(self, field: str) -> bool:
        """Whether the field was measured, as opposed to derived."""
        return getattr(self, field) is not None and field not in (self.derived or ())

    def get(self, name: str) -> Any:
        """Any field, such as `source.run_id`."""
        value: Any = self.given
        for key in name.split("."):
            value = value.get(key) if isinstance(value, dict) else None
        return value


def numeric_fields(model: type[BaseModel]) -> set[str]:
    """The names of the model's fields that hold a number."""
    return {
        name
        for name, schema in model.model_json_schema()["properties"].items()
        if any(each.get("type") in ("integer", "number") for each in schema.get("anyOf", [schema]))
    }


def parse_row(fields: Fields, place: str) -> Row:
    """The error has a line for each faulty field."""
    try:
        row = Row.model_validate(fields)
    except ValidationError as error:
        raise HeadraceError("\n".join(f"{place}: {fault}" for fault in describe_faults(error))) from None
    try:
        json.dumps(fields, allow_nan=False)
    except ValueError:
        raise HeadraceError(f"{place}: a number is not finite") from None
    row._given = fields
    return row


def describe_faults(error: ValidationError) -> list[str]:
    return [
        ".".join(map(str, fault["loc"]))
        + (
            " is missing"
            if fault["type"] == "missing"
            else f" is {reprlib.repr(fault['input'])}: {fault['msg'].replace('Input should', 'it should')}"
        )
        for fault in error.errors()
    ]
