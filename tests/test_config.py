import pytest

import headrace
from headrace.errors import HeadraceError
from headrace.sizes import parse_rate


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cpu_share": 1.5}, "from 0 to 1"),
        ({"cpu_share": float("nan")}, "from 0 to 1"),
        ({"threads": 0}, "from 1 to 1024 threads"),
        ({"cpu_share": 0.5, "deterministic": True}, "cannot go with"),
        ({"pin": "all"}, "auto or copy"),
        ({"pin_limit": "x"}, "not a size"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(HeadraceError, match=message):
        headrace.load("absent.gguf", **options)


@pytest.mark.parametrize("text", ["", "0", "6", "-1GB/s", "6GB/h", "fast"])
def test_a_bad_rate_is_named(text):
    with pytest.raises(HeadraceError, match=f"{text!r} is not a rate"):
        parse_rate(text)
