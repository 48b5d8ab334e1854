"""The command line of a benchmark that takes each case through stages."""

import argparse
import pickle
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import records


class Facts:
    """What the stages have found about each method of one case, kept in its folder."""

    def __init__(self, work: Path) -> None:
        work.mkdir(parents=True, exist_ok=True)
        self._file, self._answers = work / "facts.json", work / "fp32.pickle"

    def read(self) -> dict:
        return records.read(self._file)

    def add(self, method: str, found: dict) -> None:
        with records.updating(self._file) as facts:
            facts[method] = facts.get(method, {}) | found

    def add_score(self, method: str, answers: list, score: Callable[[list, list], float]) -> None:
        """`score` also gets the answers of the method fp32, which must come first."""
        if method == "fp32":
            self._answers.write_bytes(pickle.dumps(answers))
        self.add(
            method,
            {"score": score(answers, pickle.loads(self._answers.read_bytes())), "samples": len(answers)},
        )


def parser_for(
    description: str, data: str, cases: Collection[str], stages: Collection[str], out: Path, work: Path
) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    add = parser.add_argument
    add("--data", type=Path, required=True, metavar="DIR", help=f"holds {data}")
    add("--cases", nargs="+", choices=cases, default=list(cases))
    add("--stages", nargs="+", choices=stages, default=list(stages), help="'time' wants a quiet machine")
    add("--out", type=Path, default=out, help="other entries in it are kept")
    add("--work", type=Path, default=work, help="keeps each stage's files")
    return parser


def run_stages(
    parser: argparse.ArgumentParser,
    start: Callable[[str, argparse.Namespace], Any],
    stages: Mapping[str, Callable[[Any], dict | None]],
    render: Callable[[dict], str],
) -> None:
    """A stage that returns an entry has it recorded and shown."""
    arguments = parser.parse_args()
    if not arguments.data.is_dir():
        parser.error(f"there is no folder {arguments.data}")
    for name in arguments.cases:
        run = start(name, arguments)
        for stage in arguments.stages:
            print(f"== {name}: {stage}", flush=True)
            if entry := stages[stage](run):
                with records.updating(arguments.out) as results:
                    results[name] = entry
                print(render({name: entry}))
