"""A ledger row: the public prefill-cost dataset's schema with Headrace's additions, and how one is built.

A row is built by overlaying partial rows, from a measurement, a CSV line and the command line.
"""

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

MAX_GIB = 10**8


NO_COMMIT = "0" * 40  # git's null commit


def _int_if_whole(value: object) -> object:
    """Accepts 8192.0, as written by tools that hold every number as a float."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _check_date(text: str) -> str:
    with suppress(ValueError):
        if datetime.date.fromisoformat(text).isoformat() == text:
            return text
    raise PydanticCustomError("day", "it should be a day, written as YYYY-MM-DD")


Name = Annotated[str, Field(pattern=r"\S")]
Count = Annotated[int, Field(gt=0, le=10**12), BeforeValidator(_int_if_whole)]
Positive = Annotated[float, Field(ge=1e-9, le=1e15)]
Amount = Annotated[float, Field(ge=0, le=1e18)]


class _StrictModel(BaseModel):
    model_config = ConfigDict(strict=True, frozen=True, allow_inf_nan=False)


class Source(_StrictModel):
    repo: Name
    commit: Annotated[str, Field(pattern=r"^[0-9a-fA-F]{40}$")]
    path: Name
    run_id: str | None = None
    sha256: str | None = None  # of an imported file
    first_sha256: str | None = None  # of that file when it was first imported, if it has grown since


class Io(_StrictModel):
    read_gbps: Amount | None = None
    iops: Amount | None = None
    read_latency_ms: Amount | None = None
    pct_of_ceiling: Amount | None = None


class Row(_StrictModel):
    id: Name
    dataset: Name
    family: Name
    model: Name
    gpu: Name
    protocol: Name
    store_detail: Name
    source: Source
    provenance: Literal["result-json", "registry-run", "sweep-json", "transcribed"]
    date: Annotated[str, AfterValidator(_check_date)]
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

    # Headrace's additions.
    ledger_version: Literal[1] | None = None
    build: str | None = None
    threads: Count | None = None
    derived: list[str] | None = None  # the fields that were calculated from others
    schedule: Schedule | None = None
    chunk_tokens: Count | None = None
    expert_bytes: Amount | None = None
    expert_gib: Annotated[float, Field(ge=0, le=MAX_GIB)] | None = None  # another way to give the above
    bytes_moved: Amount | None = None
    disk_bytes: Amount | None = None
    link_bytes_per_s: Positive | None = None
    floor_s: Positive | None = None
    cold: bool | None = None
    emulated: bool | None = None

    _raw: Fields

    @property
    def raw(self) -> Fields:
        """Every field as it was written, including unknown ones."""
        return self._raw

    @property
    def seconds(self) -> float:
        """The time to the first token."""
        return self.ttft_s or self.prompt_tokens / self.prefill_tok_s

    @property
    def origin(self) -> str | None:
        """Identifies the imported file, and stays the same as that file grows between imports."""
        return self.source.first_sha256 or self.source.sha256

    def is_measured(self, field: str) -> bool:
        """Whether the field is present and not derived from others."""
        return getattr(self, field) is not None and field not in (self.derived or ())

    def get(self, name: str) -> Any:
        """Looks up any field by its dotted name, such as `source.run_id`."""
        value: Any = self.raw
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


def parse_row(fields: Fields, location: str) -> Row:
    """Validates a row. The error has a line for each invalid field, prefixed by `location`."""
    try:
        row = Row.model_validate(fields)
    except ValidationError as error:
        raise HeadraceError(
            "\n".join(f"{location}: {problem}" for problem in describe_errors(error))
        ) from None
    try:
        json.dumps(fields, allow_nan=False)
    except ValueError:
        raise HeadraceError(f"{location}: a number is not finite") from None
    row._raw = fields
    return row


def describe_errors(error: ValidationError) -> list[str]:
    lines = []
    for problem in error.errors():
        name, rule = ".".join(map(str, problem["loc"])), problem["msg"].replace("Input should", "it should")
        found = "missing" if problem["type"] == "missing" else f"{reprlib.repr(problem['input'])}: {rule}"
        lines.append(f"{name} is {found}")
    return lines


# For the required fields that no partial row gives.
_REQUIRED_DEFAULTS = dict.fromkeys(("family", "gpu", "protocol", "store", "store_detail"), "unknown") | {
    "source": {"repo": "unknown", "commit": NO_COMMIT}
}
OFFLOAD_BY_STORE = {"vram-only": False} | dict.fromkeys(
    ("ram-all", "nvme-single", "nvme-raid0", "nvme-capped"), True
)
_BOOLEANS = dict.fromkeys(("yes", "y", "1"), True) | dict.fromkeys(("no", "n", "0"), False)


def build_row(identity: str, location: str, *partials: Fields, defaults: Fields | None = None) -> Row:
    """Overlays partial rows, and fills their gaps from `defaults`. The id is a hash of `identity`."""
    id = hashlib.sha256(identity.encode()).hexdigest()[:16]
    fields = overlay({"id": id, "ledger_version": 1}, _REQUIRED_DEFAULTS, *partials)
    if (store := str(fields["store"])) in OFFLOAD_BY_STORE:
        fields.setdefault("offload", OFFLOAD_BY_STORE[store])
    fields = (defaults or {}) | fields
    if "prefill_tok_s" not in fields and "ttft_s" in fields:
        checked = parse_row(fields | {"prefill_tok_s": 1}, location)
        fields |= {"prefill_tok_s": checked.prompt_tokens / checked.seconds, "derived": ["prefill_tok_s"]}
    return parse_row(fields, location)


def parse_fields(cells: Mapping[str, str]) -> Fields:
    """Parses the cells of a CSV line or of `--set` into a partial row. Empty cells are skipped."""
    fields: Fields = {}
    for name, text in cells.items():
        outer, _, inner = name.partition(".")
        if (value := parse_value(name, text)) != "":
            fields = overlay(fields, {outer: {inner: value}} if inner else {name: value})
    if isinstance(size := fields.get("expert_gib"), int | float) and 0 <= size <= MAX_GIB:
        fields["expert_bytes"] = round(size * GIB)
    return fields


def parse_value(name: str, text: str) -> Any:
    """Parses a number or a boolean where the text spells one, unless the field holds text."""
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
    """Parses and validates `--set FIELD=VALUE` options into a partial row."""
    cells = {}
    for setting in settings:
        name, _, cells[name] = setting.partition("=")
        if not (name and cells[name].strip()):
            raise HeadraceError(f"--set {setting!r} is not a field and its value, like store=ram-all")
    fields = parse_fields(cells)
    try:
        Row.model_validate(fields)
    except ValidationError as error:
        if wrong := [problem for problem in describe_errors(error) if not problem.endswith(" is missing")]:
            raise HeadraceError(f"--set {wrong[0]}") from None
    return fields


def overlay(*partials: Fields) -> Fields:
    """Merges partial rows; later ones win. Nested objects such as `source` are merged too."""
    fields: Fields = {}
    for name, value in (item for partial in partials for item in partial.items()):
        joins = isinstance(value, dict) and isinstance(fields.get(name), dict)
        fields[name] = fields[name] | value if joins else value
    return fields
