import re
import subprocess
import sys
from pathlib import Path

import pytest
import typer.main

from headrace.cli import text_input
from headrace.cli.main import build_app


def test_the_package_the_cli_and_synth_do_not_import_torch():
    program = (
        "import sys, headrace, headrace.cli.main, headrace.bench.synthetic.writer\n"
        "print(*{'torch', 'triton', 'starlette'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == ""


def test_the_cli_starts_without_slow_modules():
    program = "import sys, headrace.cli.main; print(*{'numpy', 'httpx', 'rich.console'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == ""


def test_version_names_the_release_and_the_commit(tmp_path):
    out = subprocess.check_output([sys.executable, "-m", "headrace", "--version"], cwd=tmp_path, text=True)
    assert re.fullmatch(r"headrace \d+\.\d+\.\d+ \(([0-9a-f]{7,}(-dirty)?|unknown)\)\n", out)


def test_every_flag_is_in_the_help_and_the_manual(cli):
    pages = ("cli.md", "image-generation.md")  # the first refers to the second for one command's
    manual = "".join((Path(__file__).parents[2] / "docs" / page).read_text() for page in pages)
    commands = dict(typer.main.get_command(build_app()).commands)
    commands |= {f"ledger {name}": command for name, command in commands["ledger"].commands.items()}
    for name, command in commands.items():
        help = cli(*name.split(), "-h").out
        shown = (param for param in command.params if not param.hidden)
        for flag in (flag for param in shown for flag in param.opts if flag.startswith("-")):
            assert flag in help
            assert re.search(f"`{flag}[` ]", manual), flag


# The model does not exist either, so each of these is found before it is looked for.
@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("run", "give a MODEL"),
        ("run a.gguf -m b.gguf", "not both 'a.gguf' and -m 'b.gguf'"),
        ("run a.gguf --vram [red]8[/red]", "--vram '[red]8[/red]' is not a size"),
        ("serve a.gguf --ram lots", "--ram 'lots' is not a size"),
        ("serve a.gguf --decode-on http://127.0.0.1:1", "--decode-on needs --slot-dir"),
        ("serve a.gguf --handoff-min-tokens 0", "--handoff-min-tokens needs --decode-on"),
        ("serve a.gguf --decode-on mac:8080 --slot-dir .", "is not an address like"),
        ("serve a.gguf --decode-on http://127.0.0.1:1 --slot-dir http://127.0.0.1:2", "--slot-token goes"),
        ("serve a.gguf --slot-save-path text.txt", "text.txt is not a folder"),
        ("receive . --token=", "cannot be empty"),
        ("serve a.gguf --api-key=", "--api-key has an empty entry"),
        ("serve a.gguf --api-key one,,two", "--api-key has an empty entry"),
        ("run a.gguf -f absent.txt", "cannot read absent.txt: No such file"),
        ("run a.gguf -f .", "cannot read .: Is a directory"),
        ("run a.gguf -f binary.txt", "binary.txt is binary"),
        ("run a.gguf -f blank.txt", "blank.txt has no text"),
        ("run a.gguf -f long.txt", "long.txt is longer than the limit of 100"),
        ("run a.gguf -p hi -f -", "standard input has no text"),
        ("run a.gguf --prompt=", "is empty"),
        ("run a.gguf --raw", "--raw needs a prompt"),
        ("run a.gguf --raw -p hi -sys hello", "-sys needs the chat template"),
        ("run a.gguf --top-p 7", "top_p must be"),
        ("run a.gguf --temp nan", "temperature must be"),
        ("bench -m a.gguf -p 8k", "-p '8k'"),
        ("bench -m a.gguf -pg 512", "-pg '512'"),
        ("bench -m a.gguf -p 0 -n 0", "nothing to time"),
        ("bench -m a.gguf -t 0", "-t 0"),
        ("bench -m a.gguf -d 100 -c 600", "pp512 @ d100 needs a context of 612"),
        ("perplexity -m a.gguf", "give a text"),
        ("perplexity -m a.gguf -f text.txt --chunks 0", "nothing to score"),
        ("perplexity -m a.gguf --kl-divergence", "needs --kl-divergence-base"),
        ("perplexity -m a.gguf --kl-divergence --kl-divergence-base text.txt", "text.txt is not a KL base"),
        ("perplexity -m a.gguf --kl-divergence --kl-divergence-base b.kld", "cannot read b.kld"),
        ("perplexity -m a.gguf -f text.txt --kl-divergence-base text.txt", "will not overwrite text.txt"),
        ("perplexity -m a.gguf -f text.txt --kl-divergence-base no/b.kld", "cannot write no/b.kld"),
        ("synth qwen out.gguf", "no synthetic model named 'qwen'; choose from qwen3moe-30b"),
        ("synth qwen3moe-30b no/out.gguf --vocab 300", "cannot write no/out.gguf"),
    ],
)
def test_a_mistake_is_one_line(cli, tmp_path, monkeypatch, line, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(text_input, "MAX_CHARACTERS", 100)
    files = {"text": b"words", "binary": b"\1\0\2", "blank": b"\r\n", "long": b"x" * 101}
    for name, content in files.items():
        Path(f"{name}.txt").write_bytes(content)
    result = cli(*line.split(), status=1)
    assert result.out == ""
    assert re.fullmatch(f"Error: .*{re.escape(message)}.*\n", result.err)


@pytest.mark.parametrize("flags", ["-ngl 99", "-fa", "-ub 512", "-ot=exps"])
def test_a_flag_of_llama_cpp_alone_is_named_not_split(cli, flags):
    flag = re.split("[ =]", flags)[0]
    assert f"No such option: {flag}\n" in cli("run", "a.gguf", *flags.split(), status=2).err


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("sevre", "No such command 'sevre'"),
        ("--verison", "No such option"),
        ("serve a.gguf --port x", "'--port'"),
        ("serve a.gguf --port", "requires an argument"),
        ("serve a.gguf b.gguf", "b.gguf"),
        ("serve a.gguf -no-such", "No such option: -no-such"),
        ("ledger fit", "Missing argument"),
    ],
)
def test_a_malformed_command_line_is_one_line(cli, line, message):
    assert re.fullmatch(f"Error: .*{re.escape(message)}.*\n", cli(*line.split(), status=2).err)


def test_the_help_begins_with_the_common_flags(cli):
    flags = re.findall(r"(?m)^  (-[\w-]+)", help := cli("serve", "-h").out)
    assert flags[:5] == ["-c", "--vram", "--host", "--port", "--api-key"]
    assert re.search(r"\nSampling:\n  --temp", help)
    assert re.findall(r"(?m)^  (-[\w-]+)", cli("run", "-h").out)[:3] == ["-p", "-f", "-sys"]


@pytest.mark.parametrize(("typed", "offered"), [("headrace se", "serve"), ("headrace serve --vr", "--vram")])
def test_the_shell_completes_commands_and_flags(cli, monkeypatch, typed, offered):
    monkeypatch.setenv("_HEADRACE_COMPLETE", "complete_bash")
    monkeypatch.setenv("COMP_WORDS", typed)
    monkeypatch.setenv("COMP_CWORD", str(typed.count(" ")))
    assert cli().out.split() == [offered]
