"""Rewrite the tables and curves in docs/ from benchmarks/results/. It measures nothing."""

from pages import BENCHMARKS, current_pages
from records import ROOT

DOCS = ROOT / "docs"


def main() -> None:
    for path, text in current_pages(DOCS).items():
        path.write_text(text, encoding="utf-8")
    for benchmark in BENCHMARKS:
        if benchmark.draw and (results := benchmark.read()):
            benchmark.draw(results, DOCS)


if __name__ == "__main__":
    main()
