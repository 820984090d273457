import pytest

from headrace.bench.workloads import parse_counts, parse_workloads
from headrace.errors import HeadraceError


@pytest.mark.parametrize(
    ("values", "counts"),
    [
        (["0"], [0]),
        (["512,8192", "7"], [512, 8192, 7]),
        (["3-5"], [3, 4, 5]),
        (["0-2500+1024"], [0, 1024, 2048]),
        (["512-4096*2,1,"], [512, 1024, 2048, 4096, 1]),
    ],
)
def test_lists_and_ranges(values, counts):
    assert parse_counts("-p", values) == counts


@pytest.mark.parametrize(
    "value", ["", "8k", "-1", "1,,2", "1.5", "5-3", "0-8*2", "1-8*1", "1-8+0", "9" * 5000]
)
def test_a_bad_list_is_refused_by_flag(value):
    with pytest.raises(HeadraceError, match=r"^-d '"):
        parse_counts("-d", [value])


def test_a_range_without_a_step_is_refused_before_it_is_spelled_out():
    with pytest.raises(HeadraceError, match="more than 256 values"):
        parse_counts("-p", ["1-999999999"])


def test_context_covers_depth_prompt_and_reply():
    (workload,) = parse_workloads(["0"], ["0"], ["100,20"], ["3"])
    assert (workload.name, workload.context) == ("pp100+tg20 @ d3", 123)
