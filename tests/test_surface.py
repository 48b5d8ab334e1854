"""The public surface is pinned in surface.txt, since a name that has been released cannot be taken back."""

import dataclasses
import difflib
import inspect
import re
from pathlib import Path
from typing import get_type_hints

import pytest
import typer
from pydantic import BaseModel

import halka
from halka.cli import app

PINNED = Path(__file__).with_name("surface.txt")
ROOT = Path(__file__).parents[1]


def arguments(function):
    """Without annotations, whose text depends on Python's version."""
    signature = inspect.signature(function)
    kept = [each for each in signature.parameters.values() if each.name != "self" and each.name[0] != "_"]
    bare = inspect.Signature([each.replace(annotation=each.empty) for each in kept])
    return str(bare)[1:-1], [each.name for each in kept]


def of_function(path, function, mark=""):
    text, names = arguments(function)
    short, parts = f"{path}({text}){mark}", re.split(r", (?=[*/]|\w+(?:=|,|$))", text)
    lines = [short] if len(short) <= 100 else [f"{path}(", *(f"    {part}," for part in parts), f"){mark}"]
    yield "\n".join(lines), [path.rpartition(".")[2], *names]


def own_members(cls):
    return {name for base in cls.__mro__ if base.__module__.startswith("halka.") for name in vars(base)}


def of_class(path, cls):
    errors = [base.__name__ for base in cls.__bases__ if issubclass(base, BaseException)]
    yield f"class {path}" + f"({', '.join(errors)})" * bool(errors), [cls.__name__]
    if "__init__" in own_members(cls):
        yield from of_function(path, cls.__init__)
    yield from of_members(path, cls)


def fields_of(cls):
    """With the default of each, unless the constructor's signature has it."""
    if issubclass(cls, BaseModel):
        return {name: "" if x.is_required() else f" = {x.default!r}" for name, x in cls.model_fields.items()}
    names = (
        [field.name for field in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else vars(cls())
    )
    return {name: "" for name in names if name[0] != "_"}


def of_members(path, cls):
    fields = fields_of(cls)
    yield from ((f"{path}.{name}{default}", [name]) for name, default in fields.items())
    for name in sorted(own_members(cls) - {*fields}):
        if name.startswith(("_", "model_")):  # the latter are pydantic's
            continue
        member = inspect.getattr_static(cls, name)
        if inspect.isfunction(member) or isinstance(member, classmethod | staticmethod):
            mark = "" if inspect.isfunction(member) else "  # on the class"
            yield from of_function(f"{path}.{name}", getattr(cls, name), mark)
        else:
            yield f"{path}.{name}", [name]


def of_module(module):
    for name in sorted(module.__all__):
        path, value = f"{module.__name__}.{name}", getattr(module, name)
        if module is not halka and name in halka.__all__:
            yield f"{path} is halka.{name}" if value is getattr(halka, name) else path, [name]
        elif inspect.isclass(value):
            yield from of_class(path, value)
        elif inspect.isfunction(value):
            yield from of_function(path, value)
        else:
            yield path, [name]


def of_command(path, command):
    yield f"$ {path}", [path]
    for each in command.params:
        flags = [*each.opts, *each.secondary_opts] if each.param_type_name == "option" else []
        if flags:
            text = " ".join(flags) + " VALUE" * (not each.is_flag) + "..." * each.multiple
        else:
            text = each.name.upper() + "..." * (each.nargs < 0)
        yield f"$ {path} {text}" + (" (required)" if each.required else f" = {each.default!r}"), flags
    for name, inner in sorted(getattr(command, "commands", {}).items()):
        yield from of_command(f"{path} {name}", inner)


def surface():
    """Each entry's text, and the words of it that the docs must have."""
    yield from of_module(halka)
    yield from of_module(halka.numerics)
    returned = get_type_hints(halka.export)["return"]  # whose own name and constructor are not public
    yield from of_members("halka.export(...)", returned)
    yield from of_command("halka", typer.main.get_command(app))


def surface_text():
    return "".join(f"{text}\n" for text, _ in surface())


def test_the_public_surface_is_as_pinned():
    pinned, now = PINNED.read_text(encoding="utf-8").splitlines(), surface_text().splitlines()
    changes = "\n".join(difflib.unified_diff(pinned, now, PINNED.name, "now", lineterm=""))
    if changes:
        pytest.fail(
            f"The public surface has changed:\n{changes}\n"
            "Programs rely on what is marked -, so bring that back. To pin what was added on purpose, run: "
            "python tests/test_surface.py",
            pytrace=False,
        )


def test_the_docs_mention_every_public_name_argument_and_flag():
    pages = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]
    texts = [page.read_text(encoding="utf-8") for page in pages]
    code = "\n".join(part for text in texts for part in re.findall(r"```.*?```|`[^`]+`", text, re.DOTALL))
    # `halka.compress` is documented as taking each flag for an argument.
    code += "\n" + " ".join(flag.replace("-", "_") for flag in re.findall(r"--([\w-]+)", code))
    absent = [
        f"{word} (of {text.splitlines()[0]})"
        for text, words in surface()
        for word in words
        if not re.search(rf"(?<![\w-]){re.escape(word)}(?![\w-])", code)
    ]
    assert not absent, "No page has these in code type:\n" + "\n".join(absent)


if __name__ == "__main__":
    PINNED.write_text(surface_text(), encoding="utf-8")
