import csv
import json

import pytest

from headrace.bench.throughput_report import Format, report


def test_csv_keeps_a_file_name_as_text():
    names = ['=1+1,"a".gguf', "@b\nc.gguf", "plain.gguf"]
    lines = report([{"model_filename": name, "samples_ns": [1]} for name in names], Format.CSV)
    rows = list(csv.reader(lines))
    assert rows == [["model_filename"], ["'" + names[0]], ["'" + names[1]], [names[2]]]


def test_json_that_is_cut_short_holds_the_finished_tests():
    def records():
        yield {"n_prompt": 8}
        raise KeyboardInterrupt

    lines = report(records(), Format.JSON)
    assert json.loads(next(lines)) == [{"n_prompt": 8}]
    with pytest.raises(KeyboardInterrupt):
        next(lines)
