"""Optional dependencies."""

from importlib.util import find_spec


class MissingExtraError(ImportError):
    """An optional dependency is not installed. The message is one line, ending in the install command."""


def require(extra: str, *modules: str) -> None:
    """Raise `MissingExtraError` unless each of `modules`, which the package's `extra` provides, is installed."""
    missing = [name for name in modules if find_spec(name) is None]
    if missing:
        raise MissingExtraError(f"this needs {', '.join(missing)}; install with: pip install 'ranvier[{extra}]'")
