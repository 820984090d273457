import re

from headrace.cli import console
from headrace.cli.console import Display


def test_without_a_terminal_a_stage_is_a_line_and_then_one_every_ten_seconds(capsys, monkeypatch):
    monkeypatch.setenv("TERM", "dumb")
    clock = iter(range(1000, 2000))
    monkeypatch.setattr(console, "time", type("Time", (), {"monotonic": lambda: next(clock)}))
    with Display() as display:
        for done in range(25):
            display("Loading", done, 25)
        display("Compiling kernels", 0, 0)
    assert capsys.readouterr() == ("", "Loading...\nLoading: 40%\nLoading: 80%\nCompiling kernels...\n")


def test_on_a_terminal_a_bar_shows_its_stage_as_text_and_restores_the_cursor(capsys, monkeypatch):
    for name, value in {"TERM": "xterm", "FORCE_COLOR": "1", "TTY_INTERACTIVE": "1"}.items():
        monkeypatch.setenv(name, value)
    with Display() as display:
        display("Downloading [/b]model[red]", 1, 4)
        display.print_results(["a result"])
        display("Loading", 3, 4)
    out, err = capsys.readouterr()
    assert out == "a result\n"
    assert re.search(r"Downloading \[/b\]model\[red\].*25%.*Loading.*75%", err, re.DOTALL)
    assert err.rfind("\x1b[?25h") > err.rfind("\x1b[?25l") >= 0
