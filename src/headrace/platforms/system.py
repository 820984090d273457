"""The operating systems that Headrace runs on, and its cache folder."""

import os
import platform
from pathlib import Path

from headrace.errors import HeadraceError


def check_platform() -> None:
    """Refuse native Windows, which lacks Triton and the system calls that read and lock model files."""
    if platform.system() == "Windows":
        raise HeadraceError(
            "Headrace does not run on native Windows; install it in WSL2 (`wsl --install`, "
            "https://learn.microsoft.com/windows/wsl/install)"
        )


def cache_folder() -> Path:
    """Where Headrace keeps what it could make again."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "headrace"
