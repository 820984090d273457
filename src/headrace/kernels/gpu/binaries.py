"""Compiled kernels, stored in Triton's cache under keys that cost almost nothing to compute.

To find a binary by its own key, Triton hashes its 400 MB library and parses every function that the kernel
calls. Ours come from the source files' bytes and the library's size and date.
"""

import hashlib
import json
import zlib
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import triton
from triton._C import libtriton
from triton.runtime.cache import get_cache_manager

FILE_NAME = "headrace-1.bin"  # with the format's version: a line of JSON and the cubin, compressed
SOURCE_PACKAGES = "kernels", "formats"  # all that kernels take functions and constants from

_FORMATS = {"i1": "b", "u1": "B", "i32": "i", "i64": "q", "u64": "Q", "fp32": "f"}


class Binary(NamedTuple):
    name: str
    places: list[int]  # of its parameters among the arguments, with tuples flattened. The rest are constants
    formats: str  # of its parameters, for `struct`
    threads: int
    shared: int  # bytes
    pdl: bool
    cubin: bytes

    @classmethod
    def of(cls, compiled: Any) -> "Binary":
        """From Triton's `CompiledKernel`."""
        about, kinds = compiled.metadata, _flattened(tuple(compiled.src.signature.values()))
        if about.global_scratch_size or about.profile_scratch_size or about.num_ctas > 1:
            raise NotImplementedError(f"{about.name} needs scratch memory or clusters")
        parameters = {place: kind for place, kind in enumerate(kinds) if kind != "constexpr"}
        formats = "".join("Q" if kind.startswith("*") else _FORMATS[kind] for kind in parameters.values())
        launch = 32 * about.num_warps, about.shared, about.launch_pdl
        return cls(about.name, list(parameters), formats, *launch, compiled.kernel)


def cache_key(source_file: str, *specialization: object) -> str:
    """The `specialization` must have the same `repr` in every process."""
    settings = sorted(libtriton.get_cache_invalidating_env_vars().items()), triton.knobs.runtime.debug
    parts = _toolchain(), _digest(Path(source_file)), settings, specialization
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def read(key: str) -> Binary | None:
    """None if it is missing or damaged."""
    if not (path := get_cache_manager(key).get_file(FILE_NAME)):
        return None
    try:
        header, _, cubin = zlib.decompress(Path(path).read_bytes()).partition(b"\n")
    except (OSError, zlib.error):
        return None
    return Binary._make([*json.loads(header), cubin])


def write(key: str, binary: Binary) -> None:
    *header, cubin = binary
    get_cache_manager(key).put(zlib.compress(json.dumps(header).encode() + b"\n" + cubin, 1), FILE_NAME)


@cache
def _toolchain() -> str:
    library, root = Path(libtriton.__file__).stat(), Path(__file__).parents[2]
    sources = sorted(path for package in SOURCE_PACKAGES for path in (root / package).rglob("*.py"))
    parts = triton.__version__, library.st_size, library.st_mtime_ns, list(map(_digest, sources))
    return hashlib.sha256(repr(parts).encode()).hexdigest()


@cache
def _digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def _flattened(kinds: tuple[Any, ...]) -> Iterator[str]:
    for kind in kinds:
        yield from _flattened(kind) if isinstance(kind, tuple) else [kind]
