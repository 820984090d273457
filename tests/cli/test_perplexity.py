import re
import subprocess

import numpy as np
import pytest
from support import llama_cpp
from support.tiny import CORPUS

from headrace.engine.engine import Engine
from headrace.formats.kl_base import KlBase, write_kl_base

NUMBER = re.compile(r" *(-?\d+\.\d+)")
LENGTH = 75  # odd, and its 37 scored tokens are more than one batch of rows


def theirs(model, *flags):
    exact = ["-t", "1", "-ngl", "0", "-fa", "off", "-ctk", "f32", "-ctv", "f32", "-c", LENGTH, "-b", LENGTH]
    command = [str(word) for word in (llama_cpp.tool("llama-perplexity"), "-m", model, *exact, *flags)]
    for _ in range(20):  # on a busy machine it can exit before its logging thread has printed the end
        result = subprocess.run(command, capture_output=True, text=True, check=True)
        if "Same top p:" in result.stdout or "Final estimate" in result.stderr:
            return result.stdout + result.stderr
    pytest.fail(f"llama-perplexity did not finish its report:\n{result.stderr[-2000:]}")


def take_logits_from_transformers(monkeypatch, tiny, name):
    """The engine's 16-bit keys and values move logits by 0.005, which would hide a slip in the method."""
    monkeypatch.setattr(Engine, "logits", lambda engine, ids, first: tiny.logits(name, ids)[first:])


def figure(label, report):
    return float(re.search(re.escape(label) + NUMBER.pattern, report)[1])


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "text.txt"
    path.write_text(" \n" + "\n<|im_end|> \\n\n".join(CORPUS * 2) + "\n")
    return path


@pytest.mark.parametrize("name", ["qwen3moe", "mixtral"])  # without and with BOS
def test_each_program_agrees_with_the_others_base_file(cli, tiny, text, tmp_path, monkeypatch, name):
    take_logits_from_transformers(monkeypatch, tiny, name)
    model, our_base, their_base = tiny.gguf(name), tmp_path / "ours.kld", tmp_path / "theirs.kld"
    ours = ("perplexity", "-m", model, "--device", "cpu")
    our_report = cli(*ours, "-c", LENGTH, "-f", text, "--kl-divergence-base", our_base).out
    their_report = theirs(model, "-f", text, "--kl-divergence-base", their_base)
    for pattern in (r"Final estimate: PPL = (\S+) \+/- (\S+)", r"\[(\d+)\]([\d.]+),"):
        found, expected = (np.array(re.findall(pattern, r), float) for r in (our_report, their_report))
        assert found.size
        np.testing.assert_allclose(found, expected, rtol=1e-4)
    assert np.array_equal(KlBase(our_base).chunks, KlBase(their_base).chunks)

    our_report = cli(*ours, "--kl-divergence-base", their_base, "--kl-divergence").out
    their_report = theirs(model, "--kl-divergence-base", our_base, "--kl-divergence")
    for report in (our_report, their_report):
        assert abs(figure("Maximum KLD:", report)) < 1e-4
        assert figure("Same top p:", report) == 100


def test_the_engine_does_not_diverge_from_llama_cpp(cli, tiny, text, tmp_path):
    model, base = tiny.gguf("mixtral"), tmp_path / "base.kld"
    theirs(model, "-f", text, "--kl-divergence-base", base)
    report = cli("perplexity", model, "--device", "cpu", "--kl-divergence-base", base, "--kl-divergence").out
    assert abs(figure("Maximum KLD:", report)) < 1e-4


def test_two_different_models_get_llama_cpps_report_line_for_line(cli, tiny, text, tmp_path, monkeypatch):
    take_logits_from_transformers(monkeypatch, tiny, "llama-biased")
    base, other = tmp_path / "base.kld", tiny.gguf("llama-biased")
    theirs(tiny.gguf("mixtral"), "-f", text, "--kl-divergence-base", base)
    flags = ("--kl-divergence-base", base, "--kl-divergence")
    expected = re.search(r"^chunk .*^Same top p:.*?%", theirs(other, *flags), re.DOTALL | re.MULTILINE)[0]
    report = cli("perplexity", other, "--device", "cpu", *flags).out
    shared, plain = report.rsplit("\n\n", 1)
    assert NUMBER.sub("#", shared) == NUMBER.sub("#", expected)
    assert [len(line) for line in shared.splitlines()] == [len(line) for line in expected.splitlines()]
    for found, right in zip(NUMBER.findall(shared), NUMBER.findall(expected), strict=True):
        last_digit = 10.0 ** -len(right.partition(".")[2])
        assert float(found) == pytest.approx(float(right), rel=1e-3, abs=1.5 * last_digit)
    assert figure("Mean KLD:", plain) == figure("Mean    KLD:", report) > 0.1


def test_chunks_limits_both_scoring_and_comparing(cli, tiny_gguf, text, tmp_path):
    run = ("perplexity", tiny_gguf, "--device", "cpu", "--kl-divergence-base", tmp_path / "base.kld")
    cli(*run, "-f", text, "-c", 16, "--chunks", 3)
    assert "over 21 tokens" in cli(*run, "--kl-divergence").out
    limited = cli(*run, "--kl-divergence", "--chunks", 2, "-c", 32)
    assert "over 14 tokens" in limited.out
    assert "-c 32 is ignored" in limited.err


def test_a_file_from_windows_scores_like_a_clean_one(cli, tiny_gguf, text, tmp_path):
    windows = tmp_path / "windows.txt"
    windows.write_text(text.read_text() + " \n" * LENGTH, encoding="utf-8-sig", newline="\r\n")
    run = ("perplexity", tiny_gguf, "--device", "cpu", "-c", LENGTH, "-f")
    assert cli(*run, windows).out == cli(*run, text).out


def test_a_short_text_is_refused_and_nothing_is_written(cli, tiny_gguf, text, tmp_path):
    flags = ("--device", "cpu", "-f", text, "--kl-divergence-base", tmp_path / "base.kld")
    error = cli("perplexity", tiny_gguf, *flags, status=1).err
    assert re.search(r"text\.txt has \d+ tokens, and chunks of 512 need at least 1024", error)
    assert not list(tmp_path.iterdir())


def test_a_base_file_of_another_vocabulary_is_refused(cli, tiny_gguf, tmp_path):
    base = tmp_path / "base.kld"
    with write_kl_base(base, np.zeros((1, 3), int), 2) as append:
        append(np.log([[0.5, 0.5]]))
    flags = ("--device", "cpu", "--kl-divergence-base", base, "--kl-divergence")
    result = cli("perplexity", tiny_gguf, *flags, status=1)
    assert result.out == ""
    assert "base.kld was written for a vocabulary of 2 tokens" in result.err
