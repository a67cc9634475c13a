"""The entry point of `ranvier` and `python -m ranvier`."""

import sys

from ranvier.errors import InputError
from ranvier.runtime.extras import MissingExtraError, require


def main() -> None:
    """Run the command line, showing what the user can mend as one line instead of a traceback."""
    try:
        require("recipes", "typer")
        from ranvier.cli import app

        app(prog_name="ranvier")
    except (InputError, MissingExtraError, OSError) as error:
        sys.exit(f"ranvier: {error}")


if __name__ == "__main__":
    main()
