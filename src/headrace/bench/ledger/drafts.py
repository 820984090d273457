"""Rows in the making: fields from a measurement, a CSV line and the command line, laid over each other."""

import hashlib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from pydantic import ValidationError
from pydantic_core import from_json

from headrace.bench.ledger.row import MOST_GIB, Fields, Row, describe_faults, parse_row
from headrace.errors import HeadraceError
from headrace.sizes import GIB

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
