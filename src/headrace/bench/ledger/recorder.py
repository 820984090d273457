"""Adds what `bench` and `ab` measure to a ledger."""

import secrets
from collections.abc import Iterable, Iterator
from pathlib import Path

from headrace.bench.ledger.drafts import NO_COMMIT, OFFLOADS, finish, parse_settings
from headrace.bench.ledger.file import add_rows
from headrace.bench.ledger.records import prefill_fields
from headrace.bench.ledger.row import Fields
from headrace.errors import HeadraceError
from headrace.version import full_commit


class Recorder:
    """Made before measuring, so that a bad ledger or setting does not cost the measurements."""

    def __init__(self, ledger: Path, settings: Iterable[str], command: str) -> None:
        self._ledger, self._stated = ledger, parse_settings(settings)
        commit = full_commit().removesuffix("-dirty").replace("unknown", NO_COMMIT)
        source = {"repo": "headrace", "commit": commit, "path": f"headrace {command}"}
        self._origin = {"dataset": ledger.stem, "source": source | {"run_id": secrets.token_hex(4)}}
        if "id" in self._stated:
            raise HeadraceError("--set id would give every row the same one; set source.run_id to name a run")
        if command == "ab" and "offload" not in self._stated and self._stated.get("store") not in OFFLOADS:
            raise HeadraceError("a row must say where the weights are; add, say, --set store=ram-all")
        add_rows(ledger, [])

    def add(self, measured: Iterable[Fields]) -> None:
        layers = ((self._origin, fields, self._stated) for fields in measured)
        add_rows(self._ledger, [finish(secrets.token_hex(), "a new row", *each) for each in layers])

    def following(self, records: Iterable[Fields]) -> Iterator[Fields]:
        """Passes on a benchmark's records, adding each that times a prompt as it comes."""
        for record in records:
            if fields := prefill_fields(record, "a new row"):
                self.add([fields])
            yield record
