"""Run as a script, rewrites the manual's table of architectures from the registry."""

import re
from collections import defaultdict
from pathlib import Path

from headrace.models.registry import FAMILIES

PAGE = Path(__file__).parents[2] / "docs" / "models.md"
HEAD = "| GGUF architecture | Models | Token mixing | Checked against |\n|---|---|---|---|\n"


def page_with_current_table():
    spellings = defaultdict(list)
    for name, family in FAMILIES.items():
        spellings[family].append(f"`{name}`")
    rows = "".join(
        f"| {', '.join(names)} | {family.models} | {family.token_mixing} | {family.oracles} |\n"
        for family, names in spellings.items()
    )
    page, tables = re.subn(rf"{re.escape(HEAD)}(\|.*\n)*", HEAD + rows, PAGE.read_text())
    assert tables == 1
    return page


if __name__ == "__main__":
    PAGE.write_text(page_with_current_table())
