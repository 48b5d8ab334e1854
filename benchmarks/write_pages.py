"""Rewrite the tables and picture of docs/benchmarks.md from benchmarks/results/. It measures nothing."""

from pages import kernels, with_results
from records import ROOT

PAGE = ROOT / "docs" / "benchmarks.md"


def main() -> None:
    PAGE.write_text(with_results(PAGE.read_text(encoding="utf-8")), encoding="utf-8")
    if results := kernels.BENCHMARK.read():
        kernels.draw(results, PAGE.with_name("kernel-curves.svg"))


if __name__ == "__main__":
    main()
