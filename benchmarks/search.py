"""Measure halka's budget search beside the fastest quantizer. docs/search-benchmarks.md has the method."""

import argparse
from pathlib import Path

import no_telemetry  # noqa: F401
import records
from pages.search import BENCHMARK, render
from search_cases import SEARCHES
from search_stages import STAGES, Run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--data", type=Path, required=True, metavar="DIR", help="holds imagenet/, sst2/ and stsb/")
    add("--cases", nargs="+", choices=SEARCHES, default=list(SEARCHES))
    add("--stages", nargs="+", choices=STAGES, default=list(STAGES), help="'time' wants a quiet machine")
    add("--minutes", type=float, help="in place of each case's time limit")
    add("--out", type=Path, default=BENCHMARK.results, help="other entries in it are kept")
    add("--work", type=Path, default=records.WORK, help="keeps each stage's files")
    arguments = parser.parse_args()
    if not arguments.data.is_dir():
        parser.error(f"there is no folder {arguments.data}")
    for name in arguments.cases:
        run = Run(name, SEARCHES[name], arguments.data, arguments.work, arguments.minutes)
        for stage in arguments.stages:
            print(f"== {name}: {stage}", flush=True)
            if entry := STAGES[stage](run):
                with records.updating(arguments.out) as results:
                    results[name] = entry
                print(render({name: entry}))


if __name__ == "__main__":
    main()
