"""`ledger import` on files as people save them, and on files that grow."""

import json
import shutil
from pathlib import Path

import pytest
from support.ledgers import load

STORE = ["--set", "store=ram-all"]
STATED = ["--set", "date=2026-01-02", *STORE]
TWO = "model,prompt_tokens,load_s,cuda_s\nmill,1000,30,2\nmill,2000,31,3\n"
RELEASED = Path(__file__).parents[1] / "stored/0.1.0/imported.jsonl"  # 0.1.0's import of TWO, with STATED


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def imported(cli):
    """Imports the text as t.csv. Gives the rows of the ledger `l` afterwards, or else the error."""

    def run(text, *flags, status=0, encoding="utf-8"):
        Path("t.csv").write_bytes(text.encode(encoding))
        err = cli("ledger", "import", "t.csv", *flags, "-o", "l", status=status).err
        return err if status else load(Path("l").read_text())

    return run


def table(delimiter, *lines, columns="prompt_tokens|prefill_tok_s"):
    return "\n".join([f"model|{columns}", *(f"mill|{line}" for line in lines)]).replace("|", delimiter)


@pytest.mark.parametrize(
    ("delimiter", "lines", "flags", "numbers"),
    [
        (";", ["512|1266,5"], [], [512, 1266.5]),
        (";", ["512|5,986"], [], [512, 5.986]),
        (";", ["512|5.986", "1024|1.266,5"], [], [512, 5986, 1024, 1266.5]),
        (";", ["8.192|22.361"], [], [8192, 22361]),
        (";", ["12.000|250"], [], [12000, 250]),
        (";", ["512|5.986", "1024|2.5"], [], [512, 5.986, 1024, 2.5]),
        (";", ["8\u202f192|1 266,5", "512|1'266.5"], [], [8192, 1266.5, 512, 1266.5]),
        (";", ["512|5.986"], ["--decimal", "comma"], [512, 5986]),
        (";", ["512|5.986"], ["--decimal", "point"], [512, 5.986]),
        (",", ["512|5.986"], [], [512, 5.986]),
        (",", ['"8,192"|"5,986"'], [], [8192, 5986]),
        (",", ['512|"1266,5"'], [], [512, 1266.5]),
        ("\t", ["512|0,986", "1024|1,2E+03"], [], [512, 0.986, 1024, 1200]),
    ],
)
def test_numbers(imported, delimiter, lines, flags, numbers):
    rows = imported(table(delimiter, *lines), *STATED, *flags)
    assert [row[name] for row in rows for name in ("prompt_tokens", "prefill_tok_s")] == numbers


@pytest.mark.parametrize(
    ("delimiter", "lines", "message"),
    [
        (";", ["512|5.986", "1024|22.361"], "t.csv:2: prefill_tok_s is '5.986', which may be 5.986 or 5986"),
        (";", ["1|2.5", "2|2,5", "3|5,986"], "t.csv:4: prefill_tok_s is '5,986', which may be 5986 or 5.986"),
        ("\t", ["512|5,986"], "may be 5986 or 5.986"),
        (",", ['512|"5,986"'], "may be 5986 or 5.986"),
        (",", ["512.000|5.986"], "prompt_tokens is '512.000', which may be 512 or 512000"),
    ],
)
def test_a_number_that_is_ambiguous_is_refused(imported, delimiter, lines, message):
    error = imported(table(delimiter, *lines), *STATED, status=1)
    assert message in error and "--decimal comma" in error


@pytest.mark.parametrize(("line", "rate"), [("11972|5.986|2", 5986), ("512|22.361|22.897", 22.361)])
def test_the_time_beside_a_rate_resolves_its_decimal_mark(imported, line, rate):
    (row,) = imported(table(";", line, columns="prompt_tokens|prefill_tok_s|ttft_s"), *STATED)
    assert row["prefill_tok_s"] == rate


@pytest.mark.parametrize(
    ("line", "agree"),
    [
        ("8192|1000|8.5|", True),
        ("8192|1000|2.5|", False),
        ("8192|1000|16.4|", False),
        ("8192|1000|8192|", False),  # milliseconds
        ("8192|1000|32.8|4", True),  # the rate of four streams together
        ("1400|1000|1|", True),  # rounded
        ("128|5000|0.06|", True),  # mostly overhead
    ],
)
def test_a_time_must_agree_with_its_rate(imported, line, agree):
    text = table(",", line, columns="prompt_tokens|prefill_tok_s|ttft_s|concurrency")
    if agree:
        assert imported(text, *STATED)[0]["ttft_s"] == float(line.split("|")[2])
    else:
        assert "8192 tokens at a prefill_tok_s of 1000 take 8.192 s" in imported(text, *STATED, status=1)


@pytest.mark.parametrize(
    ("written", "days"),
    [
        (["20.09.2026", "3.4.26"], ["09-20", "04-03"]),
        (["3/4/2026", "9/20/2026"], ["03-04", "09-20"]),
        (["3/4/2026", "20/9/2026 14:05"], ["04-03", "09-20"]),
        (
            ["4/4/2026", "2026/9/20", "2026-09-21T10:00:00Z", "Sep 22, 2026"],
            ["04-04", "09-20", "09-21", "09-22"],
        ),
    ],
)
def test_dates(imported, written, days):
    text = table(";", *(f"512|2|{day}" for day in written), columns="prompt_tokens|ttft_s|date")
    assert [row["date"] for row in imported(text, *STORE)] == [f"2026-{day}" for day in days]


def test_a_date_that_is_ambiguous_is_refused_only_where_it_matters(cli, imported):
    text = table(",", "512|2|3/4/2026", columns="prompt_tokens|ttft_s|date")
    assert "t.csv:2: date is '3/4/2026', which may be 2026-03-04 or 2026-04-03" in imported(
        text, *STORE, status=1
    )
    assert "| mill |" in cli("ledger", "fit", "t.csv").out
    assert imported(text, *STATED)[0]["date"] == "2026-01-02"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "cp1252"])
@pytest.mark.parametrize(
    "title",
    [
        "Seconds by prompt tokens",
        "prompt_tokens;;\n2026;;",
        'By model, prompt tokens, and "engine\nRun 2, 2026',
        "prompt_tokens,ttft_s",
        "sep=;",
    ],
)
def test_the_table_is_found_among_titles_and_totals(imported, title, encoding):
    header = "Model;Prompt Tokens;ttft_s"
    text = f"{title}\n\n{header}\nMühle;512;2\n{header}\nMühle;1024;4\nTotal;1536;6\n"
    rows = imported(text, *STATED, encoding=encoding)
    assert [(row["model"], row["ttft_s"]) for row in rows] == [("Mühle", 2), ("Mühle", 4)]


def test_other_phases_are_not_engines(imported):
    columns = "prompt_tokens|load_s|cuda_warmup_s|total_s|wall_s|cuda_s|offload_s"
    rows = imported(table(",", "512|30|9|50|51|2|4", columns=columns), *STATED)
    assert [(r["engine"], r["ttft_s"], r["load_s"]) for r in rows] == [("cuda", 2, 30), ("offload", 4, 30)]
    error = imported(table(",", "512|30", columns="prompt_tokens|load_s"), *STATED, status=1)
    assert "if load_s is the time to the first token, name it ttft_s" in error


def test_a_column_of_prefill_seconds_leaves_the_engine_as_stated(imported):
    (row,) = imported(table(",", "512|vllm|2", columns="prompt_tokens|engine|prefill_s"), *STATED)
    assert (row["engine"], row["ttft_s"]) == ("vllm", 2)


def timings(rows):
    return [(row["prompt_tokens"], row["ttft_s"]) for row in rows if row["engine"] == "cuda"]


@pytest.mark.parametrize("released", [False, True])
def test_a_grown_file_adds_only_its_new_rows_to_the_same_run(cli, imported, released):
    if released:
        shutil.copy(RELEASED, "l")
    else:
        imported(TWO, *STATED)
    before = Path("l").read_text()
    assert imported(TWO, *STATED) == load(before)
    grown = TWO + "mill,4000,32,5\nmill,1000,30,2\n"  # the last was measured again, and came out the same
    imported(grown, "--set", "date=2026-01-03", *STORE)
    assert len(json.loads(cli("ledger", "fit", "l", "--json").out)) == 1 + released  # its engine "load"
    header, *lines = (grown + "mill,8000,33,9\n").replace(",", ";").splitlines()
    resaved = "\r\n".join([f"{header};notes", *(f"{line};fine" for line in reversed(lines))])
    for _ in range(2):
        rows = imported(resaved, *STATED, "--set", "gpu=4090", encoding="utf-16")
    assert Path("l").read_text().startswith(before)
    assert timings(rows) == [(1000, 2), (2000, 3), (4000, 5), (1000, 2), (8000, 9)]


@pytest.mark.parametrize(
    ("first", "second"), [("gpu=4090", "gpu=5090"), ("date=2026-01-02", "date=2026-01-03")]
)
def test_a_timing_that_another_run_happens_to_share_is_kept(imported, first, second):
    imported(TWO + "mill,4000,32,5\n", *STATED, "--set", first)
    rows = imported(TWO.replace(",3\n", ",3.1\n"), *STATED, "--set", second)
    assert timings(rows)[3:] == [(1000, 2), (2000, 3.1)]


def test_the_same_file_with_other_settings_is_a_conflict(imported):
    imported(TWO, *STATED)
    assert "their gpu is 'unknown' and '4090'" in imported(TWO, *STATED, "--set", "gpu=4090", status=1)


@pytest.mark.parametrize("order", ["ab", "ba"])
def test_merging_two_imports_of_a_growing_file(cli, imported, order):
    for name, text in {"a": TWO, "b": TWO + "mill,4000,32,5\n"}.items():
        imported(text, *STATED)
        Path("l").rename(name)
    for _ in range(2):
        cli("ledger", "merge", *order, "-o", "l")
    assert timings(load(Path("l").read_text())) == [(1000, 2), (2000, 3), (4000, 5)]


def test_a_benchmarks_output_that_is_appended_to(imported):
    def output(ubatch):
        texts = dict.fromkeys(["model_filename", "model_type", "build_commit", "gpu_info"], "mill")
        counts = dict.fromkeys(["n_prompt", "n_batch", "n_gpu_layers"], 99)
        timing = {"n_gen": 0, "test_time": "2026-01-02", "avg_ts": ubatch, "avg_ns": 99 * 10**9 // ubatch}
        return json.dumps([texts | counts | timing | {"n_ubatch": ubatch}], indent=2) + "\n"

    imported(output(16))
    assert [row["chunk_tokens"] for row in imported(output(16) + output(32))] == [16, 32]
