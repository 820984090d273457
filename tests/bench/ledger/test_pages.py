from pathlib import Path

import pytest
from support.ledgers import row, save

from headrace.bench.ledger.pages import stale_files
from headrace.errors import HeadraceError

PROJECT = Path(__file__).parents[3]
ROWS = [
    row(1000, 2, "r1", engine="ours", floor_s=0.5),
    row(4000, 5, "r1", engine="ours", floor_s=1.0),
    row(1000, 9, "r1", engine="ours", cold=True),
    row(4000, 40, "r2", engine="theirs", emulated=True),
    row(4000, 1, "r3", engine="ours", dataset="other"),
]


def page_of(folder, directive, end="<!-- /ledger -->"):
    save(folder / "l.jsonl", ROWS)
    (folder / "page.md").write_text(f"Before\n<!-- ledger l.jsonl {directive} -->\nold\n{end}\nAfter\n")
    return folder / "page.md"


def test_the_manuals_tables_and_plots_are_the_ledgers():
    stale = [
        path for page in [PROJECT / "README.md", *PROJECT.glob("docs/*.md")] for path in stale_files(page)
    ]
    assert stale == [], "run: headrace ledger refresh README.md docs/*.md"


def test_a_table(tmp_path):
    page = page_of(tmp_path, "dataset=mill floor=r1")
    assert stale_files(page)[page].splitlines()[2:] == [
        "| Prompt tokens | 1,000 | 4,000 |",
        "|---|---|---|",
        "| ours | 500 | 800 |",
        "| theirs (emulated) |  | 100 |",
        "| floor (derived) | 2,000 | 4,000 |",
        *("", "<!-- /ledger -->", "After"),
    ]


def test_a_changed_row_makes_a_plot_stale(tmp_path):
    page = page_of(tmp_path, "source.run_id=r1,r2 prompt_tokens=1000,4000 plot=speed.svg")
    for path, text in stale_files(page).items():
        path.write_text(text)
    assert stale_files(page) == {} and "](speed.svg)" in page.read_text()
    save(tmp_path / "l.jsonl", [row(1000, 3, "r1", engine="ours"), *ROWS[1:]])
    assert list(stale_files(page)) == [tmp_path / "speed.svg"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["engine=ours"], "rows of 2 datasets"),
        (["engine=nobody"], "no warm row is left by engine=nobody"),
        (["source.run_id=r1,r2 plot=../up.svg"], "in or below"),
        (["dataset=mill floor=r2"], "r2 has no floor_s"),
        (["dataset=mill", ""], "no <!-- /ledger -->"),
    ],
)
def test_mistakes(tmp_path, words, message):
    with pytest.raises(HeadraceError, match=message):
        stale_files(page_of(tmp_path, *words))


def test_two_rows_are_never_merged_into_a_cell(tmp_path):
    page = page_of(tmp_path, "by=model")
    save(tmp_path / "l.jsonl", [row(run="r1"), row(run="r2")])
    with pytest.raises(HeadraceError, match="fall in one cell"):
        stale_files(page)
