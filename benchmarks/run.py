"""Rerun rows of docs/benchmarks.md, one after the other, and write the pages again.

With no row, it lists them, and where their data comes from. It needs Linux, a clone, and an idle machine.
"""

import argparse
import os
import shutil
import subprocess
import sys
import time
from fnmatch import fnmatchcase
from pathlib import Path

import records
import write_pages
from data_sets import DATA_SETS
from rows import ROWS, Row

# The peers read these when they are imported.
_NO_TELEMETRY = {"NNCF_CI": "1", "OPENVINO_TELEMETRY_OPTOUT": "1", "ORT_DISABLE_TELEMETRY": "1"}
_THREADS = "2"


def show(commit: str) -> None:
    print(f"The source is that of commit {commit}.\n\n{'row':26}{'saved from':14}{'minutes':>7}  data")
    for name, row in ROWS.items():
        saved = row.saved()
        minutes = f"{saved['minutes']:.0f}" if "minutes" in saved else ""
        print(f"{name:26}{saved.get('commit', ''):14}{minutes:>7}  {', '.join(row.data)}")
    print("", *map(describe, DATA_SETS), sep="\n")


def describe(name: str) -> str:
    return f"{name}: {DATA_SETS[name].contents}.\n    From {DATA_SETS[name].source}."


def measure(name: str, row: Row, data: Path) -> bool:
    """As a first run would be: in a new process and an empty folder, with none of halka's caches."""
    commit, work = records.source_commit(), records.WORK / name
    peers = row.peers.python() if row.peers else sys.executable
    shutil.rmtree(work, ignore_errors=True)
    work.mkdir(parents=True)
    settings = {"PYTHONPATH": str(records.ROOT / "src"), "HALKA_CACHE": str(work / "cache")}
    environment = {"OMP_NUM_THREADS": _THREADS, **os.environ, **_NO_TELEMETRY, **settings}
    python = peers if row.peers and not row.peers.apart else sys.executable
    command = [python, Path(__file__).with_name("measure_row.py"), name, data, work, sys.executable, peers]
    started = time.monotonic()
    if subprocess.run(command, env=environment).returncode:
        return False
    row.save(
        records.read(work / "row.json") | {"commit": commit, "minutes": (time.monotonic() - started) / 60}
    )
    return True


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help="a name, or a glob such as 'search/*'")
    parser.add_argument("--data", type=Path, default=records.ROOT / "out" / "data", metavar="DIR")
    parser.add_argument("--stale", action="store_true", help="only those that were saved from other source")
    given = parser.parse_args()
    if not given.rows:
        return show(records.source_commit())
    chosen = {}
    for glob in given.rows:
        if not (matched := {name: row for name, row in ROWS.items() if fnmatchcase(name, glob)}):
            parser.error(f"no row matches {glob}. With no row, this lists them")
        chosen |= matched
    if given.stale:
        commit = records.source_commit()
        chosen = {
            name: row for name, row in chosen.items() if row.saved() and row.saved()["commit"] != commit
        }
    needed = dict.fromkeys(name for row in chosen.values() for name in row.data)
    if missing := [name for name in needed if not DATA_SETS[name].is_in(given.data)]:
        sys.exit("\n".join([f"{given.data} lacks:", *map(describe, missing)]))
    failed = []
    for name, row in chosen.items():
        print(f"== {name}", *map(describe, row.data), sep="\n", flush=True)
        if measure(name, row, given.data.resolve()):
            write_pages.main()
        else:
            failed.append(name)
    sys.exit(f"These failed, and keep their saved results: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
