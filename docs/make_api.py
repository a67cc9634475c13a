"""Writes api.md from the docstrings of the public names. Run it with `make docs`."""

import importlib
import inspect
import re
import textwrap
from pathlib import Path

from torch import nn

PAGE = Path(__file__).with_name("api.md")
_SUBPACKAGES = "spiking spiking.nir scan attention potential cortex integrations".split()
PACKAGES = ["ranvier", *(f"ranvier.{name}" for name in _SUBPACKAGES)]
SECTION = re.compile(r"^(Args|Attributes|Returns|Yields|Raises):\n((?: {4}.*\n?|\n(?= {4}))+)", re.MULTILINE)
ITEM = re.compile(r"^(\*{0,2}\w+(?:, \w+)*): ", re.MULTILINE)
WIDTH = 110


class Shown(str):
    def __repr__(self):
        return str(self)


def docstring(thing):
    """The thing's own docstring, never an inherited one or one that a dataclass or a NamedTuple made up."""
    text = inspect.cleandoc(thing.__doc__ or "")
    return "" if inspect.isclass(thing) and text.startswith(f"{thing.__name__}(") else text


def markdown(text):
    def section(match):
        title, body = match[1], textwrap.dedent(match[2])
        body = body if title in ("Returns", "Yields") else ITEM.sub(r"- `\1`: ", body)
        return f"**{title}**\n\n{body}"

    return SECTION.sub(section, text).replace("::\n", ":\n").strip()


def signature(name, thing):
    """Without annotations, whose text changes with the versions of Python and torch."""

    def plain(parameter):
        default = parameter.default
        if default is not parameter.empty:
            default = Shown(getattr(default, "__name__", None) or re.sub(r"<.*>", "...", repr(default)))
        return parameter.replace(annotation=parameter.empty, default=default)

    if inspect.isclass(thing) and (thing.__init__ is nn.Module.__init__ or issubclass(thing, BaseException)):
        return f"```py\n{name}\n```"
    parameters = [plain(own) for own in inspect.signature(thing).parameters.values() if own.name != "self"]
    text = textwrap.fill(f"{name}{inspect.Signature(parameters)}", WIDTH, subsequent_indent="    ")
    return f"```py\n{text}\n```"


def public(module):
    """The names in `__all__` or, with none, what the module defines without an underscore."""
    defined = [name for name, own in vars(module).items() if getattr(own, "__module__", None) == module.__name__]
    names = getattr(module, "__all__", [name for name in defined if not name.startswith("_")])
    return [(name, getattr(module, name)) for name in names]


def members(kind):
    """The documented methods and properties that a class defines."""
    for name, member in vars(kind).items():
        own = getattr(kind, name, None)
        wanted = inspect.isroutine(own) or isinstance(member, property)
        ours = getattr(getattr(member, "fget", own), "__module__", "") or ""
        if wanted and ours.startswith("ranvier") and (name == "__call__" or name[0] != "_") and own.__doc__:
            yield name, own


def entries(name, thing):
    """Pairs of a heading and the documented object, for a public name and what lies under it."""
    yield name, thing
    if inspect.ismodule(thing):
        for inner, own in public(thing):
            yield from entries(f"{name}.{inner}", own)


def describe(name, thing):
    yield f"### `{name}`"
    if callable(thing):
        yield signature(name, thing)
    yield markdown(docstring(thing))
    for member, own in members(thing) if inspect.isclass(thing) else ():
        yield f"#### `{name}.{member}`"
        if callable(own):
            yield signature(member, own)
        yield markdown(docstring(own))


def documented():
    """Each package with its entries. A name that two packages export stands under the first."""
    seen = set()
    for package in map(importlib.import_module, PACKAGES):
        found = [entry for name, thing in public(package) for entry in entries(name, thing) if id(entry[1]) not in seen]
        seen.update(id(thing) for _, thing in found)
        yield package, found


def render():
    parts = ["# API reference", "`make docs` makes this page from the docstrings."]
    parts.append(" · ".join(f"[`{name}`](#{name.replace('.', '')})" for name in PACKAGES))
    for package, found in documented():
        parts += [f"## `{package.__name__}`", markdown(docstring(package))]
        parts += [part for name, thing in found for part in describe(name, thing)]
    return "\n\n".join(filter(None, parts)) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
