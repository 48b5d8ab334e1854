"""The command line of a benchmark that takes each case through stages."""

import argparse
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import records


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
