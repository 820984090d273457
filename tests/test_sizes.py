import pytest

from headrace.errors import HeadraceError
from headrace.sizes import format_size, parse_size


@pytest.mark.parametrize(
    ("text", "size"),
    [("8GiB", 8 << 30), ("8G", 8 << 30), ("8000MB", 8 * 10**9), (" 1.5 gib", 3 << 29), (77, 77), ("0", 0)],
)
def test_sizes_are_read_as_people_write_them(text, size):
    assert parse_size(text) == size
    assert size <= parse_size(format_size(size)) <= size * 1.01


@pytest.mark.parametrize("text", ["", "-1G", "8 gallons", "1e9", "nan", "8,5G", "9" * 400])
def test_a_bad_size_is_named(text):
    with pytest.raises(HeadraceError, match="is not a size"):
        parse_size(text)
