"""halka's GGUF files beside llama-quantize's, measured by llama.cpp's own programs.

python benchmarks/language.py DATA --work DIR [--stages peers halka divergence speed large] [--cases NAME...]

DATA has wikitext2/valid.txt and wikitext2/test-head.txt. Each stage adds to results/language.json.
"""

import argparse
import fcntl
import json
from pathlib import Path

import language_stages as stages
from language_cases import CASES

RESULTS = Path(__file__).with_name("results") / "language.json"
STAGES = {name: getattr(stages, name) for name in ("peers", "halka", "divergence", "speed", "large")}


def record(stage: str, name: str, found: object) -> None:
    """Stages may run side by side, so the file is locked."""
    with RESULTS.open("a+") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        file.seek(0)
        results = json.loads(file.read() or "{}")
        results.setdefault(stage, {})[name] = found
        file.truncate(0)
        file.write(json.dumps(results, indent=1, sort_keys=True) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--stages", nargs="+", choices=STAGES, default=list(STAGES))
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--threads", type=int, default=2)
    given = parser.parse_args()
    place = stages.Place(given.data / "wikitext2", given.work, given.threads)
    for stage in given.stages:
        for name, found in STAGES[stage](place, {name: CASES[name] for name in given.cases}):
            print(stage, name, found, flush=True)
            record(stage, name, found)


if __name__ == "__main__":
    main()
