"""The user's say in how experts travel."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from headrace.errors import HeadraceError
from headrace.sizes import parse_rate, parse_size

MOST_THREADS = 1024
PIN_MODES = ("auto", "copy")


@dataclass(frozen=True)
class Transport:
    mirrors: tuple[Path, ...] = ()  # folders that hold copies of the model's files
    link_limit: int | None = None  # bytes a second
    disk_limit: int | None = None  # for each drive
    cpu_share: float | None = None  # of absent experts; by default what the measured rates favour
    threads: int | None = None
    pin: str = "auto"  # one of PIN_MODES
    pin_limit: int | None = None  # bytes

    def has_lane(self, on_gpu: bool) -> bool:
        """A CPU has no slow link to get around, and has a lane only if it is given a share."""
        return on_gpu if self.cpu_share is None else self.cpu_share > 0

    def with_pinning(self, pin: str, pin_limit: str | int | None) -> "Transport":
        if pin not in PIN_MODES:
            raise HeadraceError(f"unknown way to pin {pin!r}; use {' or '.join(PIN_MODES)}")
        return replace(self, pin=pin, pin_limit=None if pin_limit is None else parse_size(pin_limit))

    def with_lane(self, cpu_share: float | None, threads: int | None, deterministic: bool) -> "Transport":
        if cpu_share is not None and not (isinstance(cpu_share, int | float) and 0 <= cpu_share <= 1):
            raise HeadraceError(f"the CPU's share must be from 0 to 1, not {cpu_share!r}")
        if threads is not None and not (isinstance(threads, int) and 1 <= threads <= MOST_THREADS):
            raise HeadraceError(f"there must be from 1 to {MOST_THREADS} threads, not {threads!r}")
        if deterministic and cpu_share:
            raise HeadraceError("--deterministic turns the CPU lane off, so it cannot go with --cpu-share")
        return replace(self, cpu_share=0 if deterministic else cpu_share, threads=threads)

    @staticmethod
    def parse(
        mirrors: Iterable[str | os.PathLike[str]], link_limit: str | int | None, disk_limit: str | int | None
    ) -> "Transport":
        folders = [mirrors] if isinstance(mirrors, str | os.PathLike) else mirrors
        link, disk = (None if rate is None else parse_rate(rate) for rate in (link_limit, disk_limit))
        return Transport(tuple(map(Path, folders)), link, disk)


PLAIN = Transport()


# MERGED: What the user asks of speculative decoding, in llama.cpp's terms.
LOOKUP, HEAD = "ngram-simple", "draft-mtp"
MOST_GUESSES = 7  # with the token before them, as many as get the bits that each would get alone


@dataclass(frozen=True)
class Speculation:
    lookup: bool = False
    head: bool = False
    depth: int = 0  # the most guesses that one step checks for a sequence
    insists: bool = False  # it was asked for by name, so it may take memory that the experts could use
    head_path: Path | None = None

    @classmethod
    def parse(cls, types: str, depth: int, head_path: str | os.PathLike[str] | None) -> "Speculation":
        names = {name.strip() for name in str(types).split(",")}
        if names not in ({"auto"}, {"none"}) and not names <= {LOOKUP, HEAD}:
            raise HeadraceError(
                f"--spec-type {types!r} is not implemented; use auto, none, or any of {LOOKUP},{HEAD}"
            )
        if not (isinstance(depth, int) and depth >= 0):
            raise HeadraceError(f"--spec-draft-n-max must be a whole number from 0 up, not {depth!r}")
        if head_path is not None and not names & {"auto", HEAD}:
            raise HeadraceError(f"a draft head (-md) is of no use with --spec-type {types}; add {HEAD}")
        if "none" in names or not depth:
            return cls()
        return cls(
            lookup=bool(names & {"auto", LOOKUP}),
            head=bool(names & {"auto", HEAD}),
            depth=min(depth, MOST_GUESSES),
            insists="auto" not in names or head_path is not None,
            head_path=None if head_path is None else Path(head_path),
        )
