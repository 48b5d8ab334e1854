"""Measure halka's budget search beside the fastest quantizer. docs/search-benchmarks.md has the method."""

import argparse
import json
import os
from pathlib import Path

# These libraries read their switches when they are imported, so the imports wait in `main`.
os.environ.update(NNCF_CI="1", OPENVINO_TELEMETRY_OPTOUT="1", ORT_DISABLE_TELEMETRY="1")

HERE = Path(__file__).parent


def main() -> None:
    from search_cases import SEARCHES
    from search_stages import STAGES, Run
    from search_tables import render

    from halka.files import staged_file

    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--data", type=Path, required=True, metavar="DIR", help="holds imagenet/, sst2/ and stsb/")
    add("--cases", nargs="+", choices=SEARCHES, default=list(SEARCHES))
    add("--stages", nargs="+", choices=STAGES, default=list(STAGES), help="'time' wants a quiet machine")
    add("--minutes", type=float, help="in place of each case's time limit")
    add("--out", type=Path, default=HERE / "results" / "search.json", help="other entries in it are kept")
    add("--work", type=Path, default=HERE.parent / "out" / "benchmarks", help="keeps each stage's files")
    arguments = parser.parse_args()
    if not arguments.data.is_dir():
        parser.error(f"there is no folder {arguments.data}")
    for name in arguments.cases:
        run = Run(name, SEARCHES[name], arguments.data, arguments.work, arguments.minutes)
        for stage in arguments.stages:
            print(f"== {name}: {stage}", flush=True)
            if entry := STAGES[stage](run):
                results = json.loads(arguments.out.read_text()) if arguments.out.exists() else {}
                with staged_file(arguments.out) as scratch:
                    scratch.write_text(json.dumps(results | {name: entry}, indent=1) + "\n")
                print(render({name: entry}))


if __name__ == "__main__":
    main()
