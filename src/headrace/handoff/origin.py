"""Proof of which model wrote a slot file.

llama.cpp's format has no room for it, so it is kept in an extended attribute: a format version, and a SHA-256
of the model's identity and the file's bytes. A file that lacks it, or has changed since, proves nothing.
"""

import hashlib
import os
from contextlib import suppress
from pathlib import Path

import numpy as np

ATTRIBUTE = "user.headrace.origin"
FORMAT = 1


def record_origin(path: Path, data: np.ndarray, model: str) -> None:
    """`data` is the file's bytes. Does nothing on a file system without extended attributes."""
    with suppress(OSError):
        os.setxattr(path, ATTRIBUTE, _proof(data, model))


def has_origin(path: Path, data: np.ndarray, model: str) -> bool:
    """Whether this model wrote `data`, the bytes that were read from the file."""
    try:
        return os.getxattr(path, ATTRIBUTE) == _proof(data, model)
    except OSError:
        return False


def _proof(data: np.ndarray, model: str) -> bytes:
    digest = hashlib.sha256(model.encode())
    digest.update(data.data)
    return f"{FORMAT} {digest.hexdigest()}".encode()
