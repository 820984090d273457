import pytest

from headrace.errors import HeadraceError
from headrace.formats.text import decode

WESTERN = ["", "é", "café", "5 €", "£5", "ÅÄÖ", "¿Qué tal?", "½ ± ¼", "\u201cit\u2019s\u201d \u2013 so…"]
# Each of the last five looks like another encoding to a detector.
OTHER = [
    "日本語",
    "Привет",
    "🙂",
    "Ã©",
    "+AGE-",
    "\x1b$B \x1b(B",
    "# coding: latin-1\né",
    "x" * 300_000 + "é",
]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
def test_text_comes_back_as_it_was_written(encoding):
    mark = "\ufeff" if encoding == "utf-16-be" else ""
    for text in WESTERN + OTHER * (encoding != "cp1252"):
        assert decode(f"{mark}{text}\r\n".encode(encoding), "f").text == text + "\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_an_empty_file_has_no_text(encoding):
    assert decode("".encode(encoding), "f") == ("", "utf-8")


@pytest.mark.parametrize(
    "content", [b"GGUF\3\0\0\0", "words".encode("utf-16-le"), "今日は".encode("shift_jis") + b"\x81\x42"]
)
def test_anything_else_is_refused(content):
    with pytest.raises(HeadraceError, match="f is binary, or is text in an unknown encoding"):
        decode(content, "f")
