"""Measure halka's budget search beside the fastest quantizer. docs/benchmarks.md has the method."""

import no_telemetry  # noqa: F401
import records
from pages.search import BENCHMARK, render
from search_cases import SEARCHES
from search_stages import STAGES, Run
from staged import parser_for, run_stages


def main() -> None:
    data = "imagenet/, sst2/ and stsb/"
    parser = parser_for(__doc__, data, SEARCHES, STAGES, BENCHMARK.results, records.WORK)
    parser.add_argument("--minutes", type=float, help="in place of each case's time limit")
    parser.add_argument("--target", choices=("openvino", "onnx"), default="openvino")
    run_stages(
        parser,
        lambda name, given: Run(name, SEARCHES[name], given.data, given.work, given.minutes, given.target),
        STAGES,
        render,
    )


if __name__ == "__main__":
    main()
