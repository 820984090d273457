"""Where conversions are kept. Apart from the converter, so that listing them imports little."""

import hashlib
from pathlib import Path

from headrace.platforms.system import cache_folder


def conversions_root() -> Path:
    return cache_folder() / "converted"


def conversion_folder(origin: str) -> Path:
    """Returns the folder for the conversion of a repository, or of the checkpoint at an absolute path."""
    return conversions_root() / f"{short_name(origin)}-{digest(origin)}"


def short_name(origin: str) -> str:
    return Path(origin).name[:50]


def digest(*values: object) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()[:12]
