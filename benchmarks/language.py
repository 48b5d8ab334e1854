"""halka's language models beside llama-quantize's, auto-round's and llm-compressor's.

python benchmarks/language.py DATA --work DIR [--peer-python PYTHON] [--stages NAME...] [--cases NAME...]

DATA has wikitext2/valid.txt, wikitext2/test-head.txt and chat/eval.jsonl. PYTHON has auto-round and
llmcompressor, which pins its own transformers. Each stage adds to results/language.json.
"""

import argparse
import sys
from pathlib import Path

import no_telemetry  # noqa: F401
import records
from language_cases import CASES
from language_stages import STAGES, Place
from pages.language import BENCHMARK


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--stages", nargs="+", choices=STAGES, default=list(STAGES))
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--peer-python", default=sys.executable)
    parser.add_argument("--device")
    given = parser.parse_args()
    place = Place(given.data, given.work, given.threads, given.peer_python, given.device)
    for stage in given.stages:
        for name, found in STAGES[stage](place, {name: CASES[name] for name in given.cases}):
            print(stage, name, found, flush=True)
            with records.updating(BENCHMARK.results) as results:
                results.setdefault(stage, {})[name] = found


if __name__ == "__main__":
    main()
