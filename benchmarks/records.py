"""The files in results/, which the benchmarks write and the pages are made from."""

import fcntl
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from halka.files import staged_file

ROOT = Path(__file__).parent.parent
RESULTS, WORK = ROOT / "benchmarks" / "results", ROOT / "out" / "benchmarks"


def read(path: Path) -> dict:
    """Empty if nothing has been measured."""
    return json.loads(path.read_text(encoding="utf-8")) if path.exists() else {}


def write(path: Path, results: dict) -> None:
    with staged_file(path) as scratch:
        scratch.write_text(json.dumps(results, indent=1) + "\n", encoding="utf-8")


@contextmanager
def updating(path: Path) -> Iterator[dict]:
    """The file's contents, to change in place. Stages may run side by side, so its folder is locked."""
    path.parent.mkdir(parents=True, exist_ok=True)
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        fcntl.flock(folder, fcntl.LOCK_EX)
        results = read(path)
        yield results
        write(path, results)
    finally:
        os.close(folder)
