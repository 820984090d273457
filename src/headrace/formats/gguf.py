"""A GGUF model, in one file or several shards, mapped into memory."""

import mmap
import os
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import numpy as np

from headrace.errors import ModelError
from headrace.formats.gguf_header import Header, read_header
from headrace.formats.gguf_names import shard_names
from headrace.formats.types import Type


@dataclass(frozen=True, eq=False)
class Shard:
    path: Path
    descriptor: int  # open until the model is closed
    bytes: np.ndarray = field(repr=False)  # uint8 [file size], a read-only shared mapping


@dataclass(frozen=True)
class StoredTensor:
    name: str
    type: Type
    shape: tuple[int, ...]  # numpy order: the last axis is the input dimension
    shard: Shard
    offset: int  # within the shard's file
    nbytes: int

    @property
    def bytes(self) -> np.ndarray:
        return self.shard.bytes[self.offset : self.offset + self.nbytes]


class GgufFile:
    """Opens a whole model from the path of any shard. `path` is then the first shard's.

    Given `headers`, one per shard, it opens nothing. It then has no weights, but is enough for the planner.
    """

    def __init__(self, path: str | os.PathLike[str], headers: Mapping[Path, Header] | None = None) -> None:
        with ExitStack() as files:
            if headers:
                known = {at: (Shard(at, -1, np.empty(0, np.uint8)), header) for at, header in headers.items()}
                shards = _open_shards(Path(path), known.__getitem__, known.__contains__)
            else:
                shards = _open_shards(Path(path), lambda at: _open_shard(at, files), Path.exists)
            first, header = shards[0]
            self.path, self.has_weights = first.path, not headers
            self.metadata = header.metadata
            self.tensors = _gather_tensors(shards)
            self._files = files.pop_all()

    @property
    def shards(self) -> list[Path]:
        """The files that hold tensors."""
        return sorted({tensor.shard.path for tensor in self.tensors.values()})

    def companion(self, path: Path) -> "GgufFile":
        """Opens another file, which is closed with this one."""
        return self._files.enter_context(GgufFile(path))

    def close(self) -> None:
        """Closes the descriptors. A mapping lasts as long as any view of it."""
        self._files.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _open_shard(path: Path, files: ExitStack) -> tuple[Shard, Header]:
    try:
        if path.stat().st_size == 0 and path.is_file():
            raise ModelError(f"{path} is empty; download it again")
        if not path.is_file():
            kind = "a folder" if path.is_dir() else "a device or pipe"
            raise ModelError(f"{path} is {kind}, not a GGUF file")
        descriptor = os.open(path, os.O_RDONLY)
        files.callback(os.close, descriptor)
        contents = mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ)
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from error
    shard = Shard(path, descriptor, np.frombuffer(contents, np.uint8))
    return shard, read_header(path, contents, len(contents))


def _open_shards(
    path: Path, open_shard: Callable[[Path], tuple[Shard, Header]], exists: Callable[[Path], bool]
) -> list[tuple[Shard, Header]]:
    given = open_shard(path)
    metadata = given[1].metadata
    count = metadata.integer("split.count", 1)
    if count <= 1:
        return [given]
    names = shard_names(path.name)
    if len(names) != count:
        raise ModelError(
            f"{path} is one of {count} shards, so its name must end like -00001-of-{count:05}.gguf; "
            "give the shards back their names"
        )
    if missing := [name for name in names if not exists(path.with_name(name))]:
        raise ModelError(
            f"{path} is one of {count} shards; download {', '.join(missing)} into the same folder"
        )

    shards = [given if name == path.name else open_shard(path.with_name(name)) for name in names]
    tensor_count = metadata.integer("split.tensors.count")

    def mismatch(how: str) -> ModelError:
        advice = "download them all from one place"
        return ModelError(f"the shards of {path} do not belong together: {how}; {advice}")

    for index, (shard, header) in enumerate(shards):
        expected = {"split.no": index, "split.count": count, "split.tensors.count": tensor_count}
        for key, value in expected.items():
            if (found := header.metadata.integer(key)) != value:
                raise mismatch(f"{shard.path.name} has {key} {found}, not {value}")
    if (found := sum(len(header.tensors) for _, header in shards)) != tensor_count:
        raise mismatch(f"they hold {found} tensors, not {tensor_count}")
    return shards


def _gather_tensors(shards: list[tuple[Shard, Header]]) -> dict[str, StoredTensor]:
    tensors: dict[str, StoredTensor] = {}
    for shard, header in shards:
        for entry in header.tensors:
            if entry.name in tensors:
                raise ModelError(f"{shard.path} is damaged: tensor {entry.name} appears twice in the model")
            tensors[entry.name] = StoredTensor(
                entry.name, entry.type, entry.shape, shard, header.data_start + entry.offset, entry.nbytes
            )
    return tensors
