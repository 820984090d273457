"""The file given with -f."""

from pathlib import Path

from headrace.errors import HeadraceError

MAX_CHARACTERS = 16_000_000


def read_text(path: Path) -> str:
    """Without a byte-order mark or carriage returns and, as in llama.cpp, without its last newline."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MAX_CHARACTERS + 1)
    except OSError as error:
        raise HeadraceError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise HeadraceError(f"{path} is not UTF-8 text; save it as UTF-8") from error
    if len(text) > MAX_CHARACTERS:
        raise HeadraceError(f"{path} is longer than the limit of {MAX_CHARACTERS:,} characters")
    if not text.strip():
        raise HeadraceError(f"{path} has no text in it")
    return text.removesuffix("\n")
