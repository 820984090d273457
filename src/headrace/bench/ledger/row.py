"""A row of the public prefill-cost dataset, and the fields that Headrace adds to it."""

import datetime
import hashlib
import json
import reprlib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError
from pydantic_core import PydanticCustomError, from_json

from headrace.errors import HeadraceError
from headrace.sizes import GIB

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


# MERGED: Rows in the making: fields from a measurement, a CSV line and the command line, laid over each other.
NO_COMMIT = "0" * 40  # git's own name for none

# What the format requires, as said of a row that does not say.
_UNSTATED = dict.fromkeys(("family", "gpu", "protocol", "store", "store_detail"), "unknown") | {
    "source": {"repo": "unknown", "commit": NO_COMMIT}
}
OFFLOADS = {"vram-only": False} | dict.fromkeys(("ram-all", "nvme-single", "nvme-raid0", "nvme-capped"), True)
_BOOLEANS = dict.fromkeys(("yes", "y", "1"), True) | dict.fromkeys(("no", "n", "0"), False)


def finish(identity: str, place: str, *layers: Fields, assumed: Fields | None = None) -> Row:
    """The row that the layers make, with `assumed` in their gaps. One `identity` always gives one id."""
    id = hashlib.sha256(identity.encode()).hexdigest()[:16]
    fields = overlay({"id": id, "ledger_version": 1}, _UNSTATED, *layers)
    if (store := str(fields["store"])) in OFFLOADS:
        fields.setdefault("offload", OFFLOADS[store])
    fields = (assumed or {}) | fields
    if "prefill_tok_s" not in fields and "ttft_s" in fields:
        checked = parse_row(fields | {"prefill_tok_s": 1}, place)
        fields |= {"prefill_tok_s": checked.prompt_tokens / checked.seconds, "derived": ["prefill_tok_s"]}
    return parse_row(fields, place)


def from_text(cells: Mapping[str, str]) -> Fields:
    """The fields that a CSV line or a command line spells. An empty cell states nothing."""
    fields: Fields = {}
    for name, text in cells.items():
        outer, _, inner = name.partition(".")
        if (value := parse_value(name, text)) != "":
            fields = overlay(fields, {outer: {inner: value}} if inner else {name: value})
    if isinstance(size := fields.get("expert_gib"), int | float) and 0 <= size <= MOST_GIB:
        fields["expert_bytes"] = round(size * GIB)
    return fields


def parse_value(name: str, text: str) -> Any:
    """A number or a boolean where it spells one, unless the field holds text."""
    text, known = text.strip(), Row.model_fields.get(name)
    if name.endswith("_tokens") and text.endswith(".000"):
        return text  # 12.000 is twelve in one country and twelve thousand in the next, so it is refused
    if known and known.annotation in (bool, bool | None) and text.lower() in _BOOLEANS:
        return _BOOLEANS[text.lower()]
    if not (name.startswith("source.") or (known and known.annotation in (str, str | None))):
        with suppress(ValueError):
            return from_json(text.lower() if text.isalpha() else text, allow_inf_nan=False)
    return text


def parse_settings(settings: Iterable[str]) -> Fields:
    """The fields that `--set FIELD=VALUE` gives, checked before anything is measured."""
    cells = {}
    for setting in settings:
        name, _, cells[name] = setting.partition("=")
        if not (name and cells[name].strip()):
            raise HeadraceError(f"--set {setting!r} is not a field and its value, like store=ram-all")
    fields = from_text(cells)
    try:
        Row.model_validate(fields)
    except ValidationError as error:
        if wrong := [fault for fault in describe_faults(error) if not fault.endswith(" is missing")]:
            raise HeadraceError(f"--set {wrong[0]}") from None
    return fields


def overlay(*layers: Fields) -> Fields:
    """Later layers win. Objects such as `source` are joined."""
    fields: Fields = {}
    for name, value in (item for layer in layers for item in layer.items()):
        joins = isinstance(value, dict) and isinstance(fields.get(name), dict)
        fields[name] = fields[name] | value if joins else value
    return fields
