"""Importing ExecuTorch, and keeping its logs off the screen."""

import importlib
import logging
import os
import re
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from importlib.util import find_spec
from typing import Any

import torch

from halka.errors import HalkaError, brief, require
from halka.graph import quietly

BINDINGS = "extension.pybindings.portable_lib"
PARTITIONER = "backends.xnnpack.partition.xnnpack_partitioner"
_OLDEST = 5  # ExecuTorch 1.5
_TORCH_AHEAD = 9  # its 1.n is compiled for PyTorch 2.(n + 9)


def installed_version() -> str | None:
    try:
        return version("executorch")
    except PackageNotFoundError:
        return None


def module(name: str) -> Any:
    """A module of ExecuTorch's. Raises HalkaError if it is missing, or does not go with this PyTorch."""
    check()
    with _importing():
        return importlib.import_module(f"executorch.{name}")


@cache
def check() -> None:
    if sys.modules.get("executorch", True) is None or find_spec("executorch") is None:
        require("executorch", "executorch")
    if (minor := _minor(installed_version(), 1)) is not None and minor < _OLDEST:
        raise HalkaError(f"ExecuTorch {installed_version()} is too old for halka. {_advice()}")
    try:
        with _importing(), captured_log():
            for name in ("runtime", "exir", PARTITIONER):
                importlib.import_module(f"executorch.{name}")
            sys.modules[f"executorch.{BINDINGS}"]._threadpool_get_thread_count()  # which logs, the first time
    except Exception as error:
        raise HalkaError(
            f"ExecuTorch {installed_version() or ''} does not match the installed torch {torch.__version__}: "
            f"each of its releases is compiled for one of PyTorch's. {_advice()} ({brief(error)})"
        ) from error


def _minor(text: str | None, major: int) -> int | None:
    return int(match[1]) if (match := re.match(rf"{major}\.(\d+)", text or "")) else None


def _advice() -> str:
    minor = max(_minor(installed_version(), 1) or 0, _OLDEST)
    return (
        f'This pair goes together: pip install "executorch==1.{minor}.*" "torch==2.{minor + _TORCH_AHEAD}.*"'
    )


@contextmanager
def _importing() -> Iterator[None]:
    """Its modules call `logging.basicConfig`, which would make the user's own call of that do nothing."""
    logging.root.addHandler(stand_in := logging.NullHandler())
    try:
        with quietly():
            yield
    finally:
        logging.root.removeHandler(stand_in)


@contextmanager
def captured_log() -> Iterator[Callable[[], str]]:
    """Its C++ writes to the process's stderr. Yields what gives the first line so far."""
    with tempfile.TemporaryFile() as log:

        def first_line() -> str:
            log.seek(0)
            return log.readline().decode(errors="replace").strip()

        saved = os.dup(2)
        try:
            os.dup2(log.fileno(), 2)
            yield first_line
        finally:
            os.dup2(saved, 2)
            os.close(saved)
