import platform
import re
import subprocess
import sys

import pytest

import headrace


def test_the_command_on_windows_points_to_wsl2():
    """In a process without the modules that Windows lacks."""
    program = (
        "import platform, sys\n"
        "sys.modules |= dict.fromkeys(['fcntl', 'grp', 'pwd', 'resource', 'termios'])\n"
        "platform.system = lambda: 'Windows'\n"
        "from headrace.__main__ import main; main()"
    )
    done = subprocess.run([sys.executable, "-c", program, "run", "a.gguf"], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (1, "")
    assert re.fullmatch("Error: .*native Windows.*WSL2.*\n", done.stderr)


def test_load_on_windows_points_to_wsl2(monkeypatch):
    monkeypatch.setattr(platform, "system", lambda: "Windows")
    with pytest.raises(headrace.HeadraceError, match="WSL2"):
        headrace.load("a.gguf")
