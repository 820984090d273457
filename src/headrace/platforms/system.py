"""The operating systems that Headrace runs on."""

import platform

from headrace.errors import HeadraceError


def check_platform() -> None:
    """Refuse native Windows, which lacks Triton and the system calls that read and lock model files."""
    if platform.system() == "Windows":
        raise HeadraceError(
            "Headrace does not run on native Windows; install it in WSL2 (`wsl --install`, "
            "https://learn.microsoft.com/windows/wsl/install)"
        )
