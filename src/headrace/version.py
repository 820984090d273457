"""Which Headrace this is. The build hook runs this file too, so it imports only the standard library."""

import re
import subprocess
from functools import cache
from pathlib import Path

VERSION = "0.1.0"
STAMP = "commit.txt"  # beside this file in a wheel or an sdist


@cache
def build_info() -> str:
    return f"headrace {VERSION} ({commit()})"


def commit() -> str:
    """The short git commit, with `-dirty` after it if tracked files differed from it; or `unknown`."""
    return re.sub(r"^([0-9a-f]{7})[0-9a-f]+", r"\1", full_commit())


def full_commit() -> str:
    package = Path(__file__).resolve().parent
    if (package / STAMP).exists():
        return (package / STAMP).read_text().strip()
    checkout = package.parent.parent
    # Naming the folder stops git from answering for some other repository that encloses this one.
    describe = ["git", "--git-dir=.git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    try:
        return subprocess.check_output(describe, cwd=checkout, text=True, stderr=subprocess.DEVNULL).strip()
    except (OSError, subprocess.CalledProcessError):
        return "unknown"
