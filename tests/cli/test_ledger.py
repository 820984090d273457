import hashlib
import json
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support import llama_cpp
from support.ledgers import BASE, load, row, save

from headrace.bench.ledger import file
from headrace.bench.ledger.row import parse_row

TIMINGS = "model,expert_gib,prompt_tokens,cold,cuda_s,cpu_s\n70,2,1000,TRUE,4,8\n70,2,2000,false,2.5,\n"
STATED = ["--set", "date=2026-01-02", "--set", "store=ram-all"]


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (
            json.dumps(row() | {"id": "x", "prompt_tokens": 0}),
            "prompt_tokens is 0: it should be greater than 0",
        ),
        (json.dumps(row() | {"id": "x", "prompt_tokens": True}), "prompt_tokens is True"),
        (json.dumps(row(prefill_tok_s="5")), "prefill_tok_s is '5'"),
        (json.dumps(row(date="2026-02-30")), "date is '2026-02-30'"),
        (json.dumps(row(date="20260228")), "it should be a day, written as YYYY-MM-DD"),
        (json.dumps(row(store="tape")), "store is 'tape'"),
        (json.dumps(row(io={"iops": -1})), "io.iops is -1"),
        (json.dumps(row(ledger_version=2)), "ledger_version is 2"),
        (
            json.dumps(row(source={"repo": "r", "commit": "abc1234", "path": "p"})),
            "source.commit is 'abc1234'",
        ),
        (json.dumps(BASE | {"id": "x", "prompt_tokens": 5}), "prefill_tok_s is missing"),
        (json.dumps(row(other=0.25)).replace(": 0.25", ": 1e999"), "not finite"),
        (json.dumps(row()), "is already that of l.jsonl:1"),
        ('{"ttft_s": NaN}', "not JSON"),
        ("[]", "not a JSON object"),
        pytest.param("[" * 100_000, "recursion limit", id="deep"),
    ],
)
def test_check_names_the_line_and_the_field(cli, line, message):
    Path("l.jsonl").write_bytes(f"\ufeff{json.dumps(row())}\r\n\r\n{line}\r\n".encode())
    error = cli("ledger", "check", "l.jsonl", status=1).err
    assert re.fullmatch(f"Error: l.jsonl:3: .*{re.escape(message)}.*\n", error)


def test_a_file_past_the_limit_is_neither_read_nor_written(cli, monkeypatch):
    size = save(Path("a"), [row()]).stat().st_size
    monkeypatch.setattr(file, "MAX_BYTES", size + 10)
    assert cli("ledger", "check", "a").out == "a: 1 rows, all valid\n"
    assert (
        "would pass the limit"
        in cli("ledger", "merge", save(Path("b"), [row(2000)]), "-o", "a", status=1).err
    )
    assert "larger than the limit" in cli("ledger", "check", save(Path("c"), [row(), row(9)]), status=1).err


def test_merge_keeps_what_it_does_not_know_and_refuses_conflicts_whole(cli):
    first, second = row(1000, later={"kept": [1, "é\u2028"]}, ram_cap_gb=16), row(2000)
    repeat = dict(reversed(first.items())) | {"notes": None}
    Path("a").write_text(json.dumps(first))  # with no end of line
    cli("ledger", "merge", save(Path("b"), [repeat, second]), "-o", "a")
    assert (merged := Path("a").read_text()) == save(Path("b"), [first, second]).read_text()
    save(Path("b"), [row(3000), first | {"later": 5}])
    assert "their later is" in cli("ledger", "merge", "b", "-o", "a", status=1).err
    assert Path("a").read_text() == merged and sorted(map(str, Path().iterdir())) == ["a", "b"]


def test_writers_at_once_lose_nothing():
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: file.add_rows(Path("l"), [parse_row(row(n), "")]), range(1, 13)))
    assert len(file.read_ledger(Path("l"))) == 12


@pytest.mark.parametrize(
    "text",
    [
        TIMINGS,
        "\ufeffA title\r\n"
        + TIMINGS.replace("t_t", "t T")
        .replace("000,", "000.0,")
        .replace(",", "; ")
        .replace("\n", "\r\n;;;;;\r\n"),
    ],
)
def test_timings_are_imported_once_with_their_hash(cli, text):
    Path("t.csv").write_bytes(text.encode())
    for _ in range(2):
        cli("ledger", "import", "t.csv", *STATED, "-o", "l")
    rows = load(Path("l").read_text())
    assert [(r["model"], r["engine"], r["cold"], r["ttft_s"], r["prefill_tok_s"]) for r in rows] == [
        ("70", "cuda", True, 4, 250),
        ("70", "cpu", True, 8, 125),
        ("70", "cuda", False, 2.5, 800),
    ]
    assert rows[0]["source"]["sha256"] == hashlib.sha256(text.encode()).hexdigest()
    assert (rows[0]["expert_bytes"], rows[0]["derived"], rows[0]["gpu"]) == (
        2**31,
        ["prefill_tok_s"],
        "unknown",
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (TIMINGS.replace("2.5", "2,5"), "t.csv:3: there are 7 cells under 6 columns"),
        (TIMINGS.replace("2000", "2.000"), "t.csv:3: prompt_tokens is '2.000', which may be 2 or 2000"),
        (TIMINGS.replace("2.5", "0"), "ttft_s is 0"),
        (TIMINGS.replace("70,2,2000", "70,2 GiB,2000"), "t.csv:3, cuda_s: expert_gib is '2 GiB'"),
        (TIMINGS.replace("cpu_s", "cuda_s"), "two columns 'cuda_s'"),
        (TIMINGS.replace("model", "name"), "model is missing\nGive what the file does not say with --set"),
        ("model,prompt_tokens,cuda_tok_s\nmill,1000,250\n", "no column prefill_tok_s, ttft_s or ENGINE_s"),
        ("tokens,seconds\n1,2\n", "has no column prompt_tokens"),
        ('[{"n_prompt": 5}]', "t.csv, test 1: model_filename is missing"),
        ("[]", "no timings"),
    ],
)
def test_import_refuses(cli, text, message):
    Path("t.csv").write_text(text)
    assert message in cli("ledger", "import", "t.csv", *STATED, "-o", "l", status=1).err
    assert not Path("l").exists()


def test_the_experts_size_can_be_set_in_gib(cli):
    Path("t.csv").write_text(TIMINGS)
    rows = load(cli("ledger", "import", "t.csv", *STATED, "--set", "expert_gib=1.5").out)
    assert {row["expert_bytes"] for row in rows} == {3 << 29}


@pytest.mark.parametrize("format", ["json", "jsonl", "csv"])
def test_llama_benchs_output_is_imported(cli, tiny_gguf, format):
    flags = ["-p", "8,40", "-n", 1, "-b", 32, "-ub", "16,64", "-r", 1, "-t", 1, "-o", format]
    Path("out").write_text(out := llama_cpp.run(llama_cpp.tool("llama-bench"), "-m", tiny_gguf, *flags))
    rows = load(cli("ledger", "import", "out").out)
    assert [(row["mode"], row["chunk_tokens"], row["prompt_tokens"]) for row in rows] == [
        (f"n_ubatch={asked}", used, tokens) for asked, used in ((16, 16), (64, 32)) for tokens in (8, 40)
    ]
    assert all(f"{row['prefill_tok_s']:.6f}" in out and row["model"] == tiny_gguf.stem for row in rows)


@pytest.mark.parametrize(("buffer", "offload"), [("CPU", True), ("CUDA_Host", True), ("CUDA0", False)])
def test_experts_that_llama_bench_kept_in_ram_are_offloaded(cli, buffer, offload):
    texts = dict.fromkeys(["model_filename", "model_type", "build_commit", "gpu_info"], "mill")
    counts = dict.fromkeys(["n_prompt", "n_batch", "n_ubatch", "n_gpu_layers", "avg_ns", "avg_ts"], 99)
    rest = {"n_gen": 0, "test_time": "2026-01-02", "tensor_buft_overrides": f"exps={buffer}"}
    (imported,) = load(cli("ledger", "import", save(Path("out"), [texts | counts | rest])).out)
    assert imported["offload"] is offload


def test_bench_adds_its_prompts_with_what_it_read_from_disk(cli, heavy_gguf):
    flags = [
        "-p",
        40,
        "-n",
        1,
        "-r",
        1,
        "--device",
        "cpu",
        "--disk-limit",
        "9GB/s",
        "--ram",
        "16MiB",
        "-o",
        "jsonl",
    ]
    Path("out").write_text(out := cli("bench", heavy_gguf, *flags, "--ledger", "l", "--set", "host=mill").out)
    record, (added,), (imported,) = (
        load(out)[0],
        load(Path("l").read_text()),
        load(cli("ledger", "import", "out").out),
    )
    assert (added["store"], added["emulated"], added["cold"], added["host"]) == (
        "nvme-capped",
        True,
        False,
        "mill",
    )
    assert added["expert_bytes"] > added["bytes_moved"] > 0
    assert added["disk_bytes"] == pytest.approx(added["bytes_moved"], rel=0.05)  # in whole blocks
    assert added["io"]["read_gbps"] == pytest.approx(added["disk_bytes"] / 1e9 / added["ttft_s"])
    assert (added["prefill_tok_s"], added["floor_s"]) == (record["avg_ts"], record["floor_ns"] / 1e9)
    assert {name for name in added if added[name] != imported.get(name)} == {
        "id",
        "source",
        "dataset",
        "host",
    }


def test_fit_leaves_out_cold_rows(cli):
    times = {1000: 30, 2000: 8 + 2, 4000: 8 + 4, 5000: 16 + 5, 8000: 16 + 8}
    lines = [f"mill,48,{tokens},{tokens == 1000},{seconds}" for tokens, seconds in times.items()]
    Path("t.csv").write_text("\n".join(["model,expert_gib,prompt_tokens,cold,ttft_s", *lines]))
    out = cli("ledger", "fit", "t.csv", "--chunk", 4096).out
    assert out.splitlines()[2] == "| mill | chunked | 4 | 6.00 | 8.00 | 1.00 | undecided | 0.0% |  |"


@pytest.mark.parametrize(("column", "value"), [("store", "vram-only"), ("offload", "false")])
def test_fit_finds_no_transfer_where_a_csv_says_there_is_none(cli, column, value):
    lines = [f"mill,{value},{tokens},{1 + tokens / 1000}" for tokens in (1000, 2000, 4000, 8000)]
    Path("t.csv").write_text("\n".join([f"model,{column},prompt_tokens,ttft_s", *lines]))
    (found,) = json.loads(cli("ledger", "fit", "t.csv", "--json").out)
    assert (found["transfer_s"], found["notes"][0]) == (None, "nothing was moved")


def test_report(cli):
    rows = [
        row(1000, 4, "one", store="nvme-single", engine="old"),
        row(5000, 8, "one", store="nvme-single", engine="old", ttft_s=None),
        row(1000, 1, "new", store="nvme-single", engine="new", cold=True),
        row(5000, 2, "new", store="nvme-single", engine="new"),
        row(1000, 5, "slow", store="nvme-capped"),
        row(5000, 1, "many", concurrency=4),
        row(5000, 0.5, "copy", duplicate_of="new"),
        row(9000, 1, "one", dataset="<img src=x> | [a](b)"),
    ]
    out = cli("ledger", "report", save(Path("l"), rows), "--html", "page.html").out
    mill, other = out.split("\n## ")[1:]
    sections = {part.split("\n")[0]: part.strip().splitlines()[6:] for part in mill.split("### ")}
    assert "| 5,000 | 2,500 |" in sections["Fastest single stream"][0] and "copy" not in out
    assert sections["Cost per 1,000 tokens"][:2] == [
        "| old, one | 1,000 | 250 | 4.00 | 4.00† |",
        "| old, one | 5,000 | 625 | 8.00† | 1.60† |",
    ]
    assert sections["Marginal rate"] == ["| old, one | 1,000 | 5,000 | 1,000† |"]
    assert [line.split()[-2] for line in sections["Storage tiers"]] == ["1.00†", "0.800†"]
    assert sections["Speed-up by model"] == ["| Overshot, new | 5,000 | 2,500 | 625 | 4.00† |"]
    assert other.startswith(r"\<img src=x\> \| \[a\](b)") and "| 9,000 | 9,000 |" in other

    page = Path("page.html").read_text()
    assert page.count("<svg") == 5 and not re.search("<img|<script|<link|url\\(", page)


def test_refresh_writes_what_is_stale(cli):
    save(Path("l"), [row()])
    Path("page.md").write_text("<!-- ledger l -->\n<!-- /ledger -->\n")
    assert [cli("ledger", "refresh", "page.md").err for _ in range(2)] == ["Wrote page.md\n", ""]
    assert "| Overshot | 500 |" in Path("page.md").read_text()


def test_a_file_that_is_replaced_keeps_its_symlink_permissions_and_line_ends(cli):
    save(Path("l"), [row()]).chmod(0o600)
    cli("ledger", "merge", save(Path("more"), [row(2000)]), "-o", "l")
    assert Path("l").stat().st_mode & 0o777 == 0o600
    Path("page.md").write_bytes("\ufeffMine\r\n<!-- ledger l --> \r\n<!-- /ledger -->\r\n".encode())
    Path("link.md").symlink_to("page.md")
    cli("ledger", "refresh", "link.md")
    page = Path("page.md").read_bytes().decode()
    assert page.startswith("\ufeffMine\r\n") and "| Overshot | 500 | 1,000 |\r\n" in page
    assert page.count("\n") == page.count("\r\n")
