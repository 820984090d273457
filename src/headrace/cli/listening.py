"""Options that `serve` and `receive` share."""

from typing import Annotated

from typer import Option

from headrace.errors import HeadraceError

AllowedNames = Annotated[
    str | None, Option(metavar="NAME,...", help="Answer to these names beside localhost; * is any.")
]


def entries(flag: str, value: str | None) -> tuple[str, ...]:
    """Splits a flag's comma-separated value."""
    parts = () if value is None else tuple(entry.strip() for entry in value.split(","))
    if "" in parts:  # as from an unset shell variable, which must not leave the server open
        raise HeadraceError(f"{flag} has an empty entry")
    return parts
