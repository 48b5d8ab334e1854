"""What a row is given to work with."""

import os
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path

THREADS = int(os.environ.get("OMP_NUM_THREADS", 2))
# A process's peak memory starts at its parent's, so a small one stands between.
_GO_BETWEEN = """import resource, subprocess, sys
status = subprocess.call(sys.argv[1:], stdout=sys.stderr)
print(status, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"""


@dataclass(frozen=True)
class Place:
    """`work` is the row's own folder, and empty at the start."""

    data: Path
    work: Path
    halka_python: str
    peer_python: str

    def compress(self, model: str | Path, out: Path, *flags: str | Path) -> dict:
        """halka's command, with its seconds and peak memory. It may miss its budget, but not fail."""
        command = [self.halka_python, "-m", "halka", "compress", model, f"--out={out}", *flags]
        started = time.monotonic()
        status, peak = subprocess.check_output([self.halka_python, "-c", _GO_BETWEEN, *command]).split()
        if not (result_in(out) / "report.json").exists():
            raise SystemExit(f"halka compress failed on {model}, with status {int(status)}.")
        return {"seconds": time.monotonic() - started, "peak_bytes": 1024 * int(peak), "threads": THREADS}


def result_in(out: Path) -> Path:
    """The output folder, or the one in it with the nearest model, if the budget was missed."""
    return out / "nearest" if (out / "nearest").exists() else out
