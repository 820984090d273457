"""What the user asks of speculative decoding, in llama.cpp's terms."""

import os
from dataclasses import dataclass
from pathlib import Path

from headrace.errors import HeadraceError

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
