"""What halka refuses, and what it warns about."""

import importlib
import os
import platform
import re
import sys
import traceback
import warnings
from importlib.util import find_spec
from itertools import takewhile
from types import ModuleType
from typing import Any

_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
_FOLDERS = re.compile(r"""(?<![^\s'"(\[<=])(?:~?/|[A-Za-z]:[\\/]+|\\\\)(?:[^\s'"\\/]+[\\/]+)+""")


class HalkaError(Exception):
    """Something halka refuses to do. The message names the cause and, where there is one, the fix."""

    def __str__(self) -> str:
        return printable(super().__str__())


class ModelError(HalkaError):
    """The model cannot be loaded, run or compressed."""


class DataError(HalkaError):
    """The data cannot be read, or does not fit the model."""


class RecipeError(HalkaError):
    """A recipe, format or option is not valid."""


class CheckpointError(HalkaError):
    """A checkpoint is damaged, too new, or made for another architecture."""


class ExportError(HalkaError):
    """The target cannot hold the model, or its file does not behave like the model."""


class DiskFullError(HalkaError):
    """There is no room where halka has to write."""


class BudgetError(HalkaError):
    """Nothing met the budget. `nearest` is the `Result` that came closest, if any was built."""

    nearest: Any = None


class HalkaWarning(UserWarning):
    """The work went on, but not quite as asked: a skipped layer, a fallback, a slowdown."""


def warn(message: str) -> None:
    """It points at the user's own line."""
    frames = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe()))
    ours = takewhile(lambda name: name.partition(".")[0] in ("halka", "contextlib"), frames)
    warnings.warn(printable(message), HalkaWarning, stacklevel=len(list(ours)) + 1)


def printable(text: str) -> str:
    """With what a terminal would obey, or UTF-8 cannot hold, spelled out as in Python: \\x1b, \\ud83d."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)


def is_absolute_path(value: object) -> bool:
    return isinstance(value, str) and _FOLDERS.match(value.removeprefix("file://")) is not None


def without_paths(text: str) -> str:
    """With each absolute path cut to its last name, for what is written into a folder to hand on."""
    home = os.path.expanduser("~")  # a user's name may have spaces, at which the pattern would stop
    return _FOLDERS.sub("", text.replace(home, home.replace(" ", "_")))


def brief(error: BaseException) -> str:
    """One line about another library's exception, for quoting in a message of our own."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    return f"{type(error).__name__}: {lines[0][:300]}" if lines else type(error).__name__


def reason(error: BaseException) -> str:
    """All of halka's own message, or one line of another's."""
    return str(error) if isinstance(error, HalkaError) else brief(error)


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or name the extra that brings it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise HalkaError(
            f"This needs '{module}' ({brief(error)}), which comes with halka's '{extra}' extra. "
            f"{how_to_install(extra)}."
        ) from error


def how_to_install(extra: str) -> str:
    """A command for this very Python, or why there is none, as a sentence without its full stop.

    The command names the extra's own packages. It then suits a clone, a wheel and a git URL alike,
    and never asks an index for "halka", which there could be a stranger's package.
    """
    # Imported here, since `halka --help` would wait for them.
    from importlib.metadata import PackageNotFoundError, requires

    from packaging.requirements import Requirement
    from packaging.version import Version

    on_arm_linux = (sys.platform, platform.machine()) == ("linux", "aarch64")
    if extra == "openvino" and on_arm_linux and Version(platform.libc_ver()[1]) < Version("2.35"):
        return "It cannot be installed here: on Arm Linux, OpenVINO needs glibc 2.35 or later"
    try:
        listed = map(Requirement, requires("halka") or [])
    except PackageNotFoundError:
        return f'In your clone of halka, run `pip install ".[{extra}]"`'
    packages = " ".join(
        f'"{each.name}{each.specifier}"'
        for each in listed
        if each.marker and each.marker.evaluate({"extra": extra})
    )
    python = f'"{sys.executable}"' if " " in sys.executable else sys.executable
    if find_spec("pip") is None:  # as in an environment that uv made
        return f"To install it, run `uv pip install --python {python} {packages}`"
    return f"To install it, run `{python} -m pip install {packages}`"
