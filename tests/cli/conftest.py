import logging
import os
import sys
import tempfile
from types import SimpleNamespace

import pytest
import torch

from headrace.cli.main import main


@pytest.fixture
def cli(monkeypatch, capsys, profiles):
    """Runs the command in this process, which spares each test the import of torch."""
    logger = logging.getLogger("headrace")
    level, threads = logger.level, torch.get_num_threads()
    torch.set_num_threads(1)  # more only wait for each other on a tiny model

    def run(*words, stdin=b"", terminal=False, status=0):
        """`stdin` is its bytes, or a descriptor."""
        if isinstance(stdin, bytes):
            with tempfile.TemporaryFile() as file:
                os.pwrite(file.fileno(), stdin, 0)
                stdin = os.dup(file.fileno())
        typed = open(stdin)  # noqa: PTH123, SIM115
        typed.isatty = lambda: terminal
        monkeypatch.setattr(sys, "stdin", typed)
        monkeypatch.setattr(sys, "argv", ["headrace", *map(str, words)])
        monkeypatch.setattr(logger, "handlers", [])
        capsys.readouterr()
        with typed, pytest.raises(SystemExit) as ending:
            main()
        out, err = capsys.readouterr()
        assert ending.value.code == status, err
        return SimpleNamespace(out=out, err=err)

    yield run
    logger.setLevel(level)
    torch.set_num_threads(threads)
