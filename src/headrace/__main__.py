"""The entry point of the `headrace` command and of `python -m headrace`."""

import sys

from headrace.errors import HeadraceError
from headrace.platforms.system import check_platform


def main() -> None:
    try:
        check_platform()
    except HeadraceError as error:
        sys.exit(f"Error: {error}")

    from headrace.cli import main as cli  # only now, since it imports modules that Windows lacks

    cli.main()


if __name__ == "__main__":
    main()
