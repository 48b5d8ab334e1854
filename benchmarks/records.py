"""The files in results/, which the benchmarks write and the pages are made from."""

import json
import subprocess
from pathlib import Path

from halka.files import staged_file

ROOT = Path(__file__).resolve().parent.parent
RESULTS, WORK = ROOT / "benchmarks" / "results", ROOT / "out" / "benchmarks"
_SOURCE = "src", "pyproject.toml", "constraints.txt"


def read(path: Path) -> dict:
    """Empty if nothing has been measured."""
    return json.loads(path.read_text(encoding="utf-8")) if path.exists() else {}


def write(path: Path, results: dict) -> None:
    with staged_file(path) as scratch:
        scratch.write_text(json.dumps(results, indent=1) + "\n", encoding="utf-8")


def source_commit() -> str:
    """The last commit that changed halka itself, so that saving a result does not outdate the others."""

    def git(*arguments: str) -> str:
        return subprocess.check_output(["git", *arguments, "--", *_SOURCE], cwd=ROOT, text=True).strip()

    commit = git("log", "-1", "--format=%H")[:7]
    return f"{commit}-dirty" if git("status", "--porcelain") else commit
