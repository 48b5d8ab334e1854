"""Rewrite the tables and pictures of the docs from benchmarks/results/. It measures nothing."""

from pages import headline, kernels, with_headline, with_results
from records import ROOT

PAGES = {ROOT / "docs" / "benchmarks.md": with_results, ROOT / "README.md": with_headline}
PICTURES = {ROOT / "docs" / "kernel-curves.svg": kernels.draw, ROOT / "docs" / "results.svg": headline.draw}


def main() -> None:
    for page, rewritten in PAGES.items():
        page.write_text(rewritten(page.read_text(encoding="utf-8")), encoding="utf-8")
    for picture, draw in PICTURES.items():
        draw(picture)


if __name__ == "__main__":
    main()
