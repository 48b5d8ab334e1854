"""Checks `halka evaluate` against a published perplexity of GPT-2.

python benchmarks/perplexity.py DATA/wikitext2/valid.txt
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import records
from pages.language import PERPLEXITY

# On WikiText-2's validation split, by the script in the Transformers guide to perplexity.
PUBLISHED = {
    "perplexity": 31.04,
    "window": 1024,
    "stride": 1024,
    "source": "karpathy/llm.c, pull request 276",
}


def main(text: Path) -> None:
    # That script joins the data set's rows by blank lines. A blank line of the file is an empty row.
    rows = [line if line.strip() else "" for line in text.read_text(encoding="utf-8").splitlines(True)]
    with tempfile.TemporaryDirectory() as scratch:
        (joined := Path(scratch, "joined.txt")).write_text("\n\n".join(rows), encoding="utf-8")
        options = ["--data", joined, "--seq-len", str(PUBLISHED["window"]), "--samples", "1000", "--json"]
        command = [sys.executable, "-m", "halka", "evaluate", "openai-community/gpt2", *options]
        found = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    result = {
        "published": PUBLISHED,
        "perplexity": found["scores"]["perplexity"],
        "windows": found["samples"],
    }
    records.write(PERPLEXITY, result)
    print(result)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
