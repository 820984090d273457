"""From the copies that the card wants to the reads that a drive likes: large, few and aligned."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from headrace.formats.gguf import StoredTensor
from headrace.platforms.files import BLOCK


class Copy(NamedTuple):
    tensor: StoredTensor
    start: int  # bytes into the tensor
    nbytes: int
    target: int  # address in the arena


@dataclass(eq=False)
class Read:
    shard: Path
    offset: int  # at a block
    nbytes: int
    from_disk: bool  # or else from the page cache
    parts: list[tuple[int, int, int]] = field(default_factory=list)  # bytes into the read, size, target


class Upload(NamedTuple):
    source: int  # address on the host
    nbytes: int
    target: int  # address in the arena


def reads_for(copies: Iterable[Copy], largest: int, *, from_disk: bool) -> list[Read]:
    """Neighbours in the file share a read, wherever they are going, and a long copy takes several."""
    reads: list[Read] = []
    for shard, offset, nbytes, target in sorted(
        (tensor.shard.path, tensor.offset + start, nbytes, target) for tensor, start, nbytes, target in copies
    ):
        while nbytes:
            read = reads[-1] if reads and reads[-1].shard is shard else None
            if not read or not read.offset <= offset < read.offset + min(read.nbytes + BLOCK, largest):
                reads.append(read := Read(shard, offset // BLOCK * BLOCK, 0, from_disk))
            at = offset - read.offset
            size = min(nbytes, largest - at)
            read.parts.append((at, size, target))
            read.nbytes = max(read.nbytes, at + size)
            offset, nbytes, target = offset + size, nbytes - size, target + size
    return reads
