"""No command's output replaces a file of another kind."""

import re
import shutil
from pathlib import Path

import pytest
from support.ledgers import load, row, save

from headrace.bench.synthetic import writer
from headrace.bench.synthetic.presets import SHAPES

WRITERS = {
    "synth": "synth qwen3moe-30b {} --layers 1 --vocab 300",
    "report": "ledger report l.jsonl --html {}",
    "import": "ledger import t.csv --set date=2026-01-02 --set store=ram-all -o {}",
    "merge": "ledger merge l.jsonl -o {}",
    "bench": "bench absent.gguf --ledger {}",
    "ab": "ab true true --set store=ram-all --ledger {}",
    "perplexity": "perplexity absent.gguf -f t.csv --kl-divergence-base {}",
}
ADD_TO_LEDGERS = ("import", "merge", "bench", "ab")


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch, tiny_gguf):
    monkeypatch.chdir(tmp_path)
    shutil.copy(tiny_gguf, "model.gguf")
    save(Path("l.jsonl"), [row()])
    Path("t.csv").write_text("model,prompt_tokens,ttft_s\nmill,512,2\n")
    Path("index.html").write_text("<!doctype html>\n<title>Mine</title>\n")
    Path("config.json").write_text('{"mine": true}\n')
    Path("link").symlink_to("model.gguf")


def contents():
    return {path: path.read_bytes() for path in Path().iterdir()}


@pytest.mark.parametrize("command", WRITERS)
def test_other_files_are_left_as_they_are(cli, command):
    before = contents()
    for path in before:
        if not (command in ADD_TO_LEDGERS and path.name == "l.jsonl"):
            error = cli(*WRITERS[command].format(path).split(), status=1).err
            assert re.match(r"(?s).*Error: (will not overwrite|\S*config.json:1: id is missing)", error)
    assert contents() == before


def test_a_report_replaces_an_earlier_one(cli):
    cli("ledger", "report", "l.jsonl", "--html", "page.html")
    cli("ledger", "report", save(Path("other"), [row(dataset="second")]), "--html", "page.html")
    assert "second" in Path("page.html").read_text()


def test_synth_replaces_its_own_model_but_not_with_a_draft_head(cli, monkeypatch):
    def one_tensor(shape):
        return [next(tensor for tensor in tensors(shape) if tensor.name == "blk.0.attn_norm.weight")]

    kind = type(SHAPES["qwen35-27b"])
    tensors = kind.tensors
    monkeypatch.setattr(kind, "tensors", one_tensor)
    monkeypatch.setattr(writer, "POOL_BYTES", 1 << 20)
    synth = ("synth", "qwen35-27b", "out.gguf", "--layers", 4, "--vocab", 300)
    cli(*synth)
    first = Path("out.gguf").read_bytes()
    cli(*synth, "--seed", 1)
    assert Path("out.gguf").read_bytes() != first
    assert "it is not a draft head that synth wrote" in cli(*synth, "--mtp", status=1).err


def test_refresh_replaces_only_its_own_plots(cli):
    Path("page.md").write_text("<!-- ledger l.jsonl plot=logo.svg -->\n<!-- /ledger -->\n")
    Path("logo.svg").write_text('<svg xmlns="http://www.w3.org/2000/svg"/>')
    before = contents()
    assert "will not overwrite logo.svg" in cli("ledger", "refresh", "page.md", status=1).err
    assert contents() == before
    Path("logo.svg").unlink()
    for seconds in (2, 3):
        save(Path("l.jsonl"), [row(seconds=seconds)])
        assert "Wrote logo.svg" in cli("ledger", "refresh", "page.md").err


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_ledger_is_added_to_in_its_own_encoding(cli, encoding):
    old = Path("l.jsonl").read_text().replace("Overshot", "Mühle").rstrip()
    Path("l.jsonl").write_text(old, encoding)
    cli("ledger", "merge", save(Path("more"), [row(9, model="水車")]), "-o", "l.jsonl")
    assert [each["model"] for each in load(Path("l.jsonl").read_text(encoding))] == ["Mühle", "水車"]
