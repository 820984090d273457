"""Where the experts are, and what has been read."""

import operator
from dataclasses import dataclass
from typing import NamedTuple


class ExpertUses(NamedTuple):
    """How often a layer wanted an expert, by what became of it. Prefetches are not counted."""

    cached: int = 0
    fetched: int = 0
    on_cpu: int = 0

    @property
    def hit_rate(self) -> float:
        """1 if none was ever missed."""
        return self.cached / sum(self) if any(self) else 1.0

    @property
    def cpu_share(self) -> float:
        """Of those that were missed."""
        return self.on_cpu / max(1, self.fetched + self.on_cpu)

    def since(self, earlier: "ExpertUses") -> "ExpertUses":
        return ExpertUses(*map(operator.sub, self, earlier))


@dataclass(frozen=True)
class Tiers:
    """The sizes are those during the longest pass, when the GPU keeps least."""

    card_bytes: int
    ram_bytes: int
    disk_bytes: int  # neither on the GPU nor in RAM
    read_by_drive: dict[str, int]  # bytes since loading, by the folder of each copy of the model
    link_limit: int | None  # bytes a second
    disk_limit: int | None  # for each drive
    uses: ExpertUses  # since loading

    @property
    def bytes_read(self) -> int:
        return sum(self.read_by_drive.values())

    @property
    def emulated(self) -> bool:
        """Whether times are those of a slower machine than this one."""
        return bool(self.link_limit or self.disk_limit)

    def plus(self, other: "Tiers") -> "Tiers":
        """With those of another device, which reads from the same drives."""
        return Tiers(
            self.card_bytes + other.card_bytes,
            self.ram_bytes + other.ram_bytes,
            self.disk_bytes + other.disk_bytes,
            {drive: read + other.read_by_drive[drive] for drive, read in self.read_by_drive.items()},
            self.link_limit or other.link_limit,
            self.disk_limit,
            ExpertUses(*map(operator.add, self.uses, other.uses)),
        )
