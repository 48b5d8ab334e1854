"""The memory that a script takes in a new process.

That process runs this file, which therefore imports neither torch nor halka: a deployed one may not.
"""

import ctypes
import gc
import os
import re
import runpy
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

_STATUS = Path("/proc/self/status")
# glibc then returns a large block when it is freed. Left to itself, it keeps some, by chance.
_EAGER_FREE = {"MALLOC_MMAP_THRESHOLD_": "65536", "MALLOC_TRIM_THRESHOLD_": "65536"}


class Memory(NamedTuple):
    """Resident bytes at the peak."""

    process: int | None  # None for a microcontroller or a phone
    working: int  # the model's part: all but Python, the runtime's code and state, and the inputs


def memory_of(script: Path, *arguments: object) -> Memory | None:
    """The script's `prepare(*arguments)` returns a function that opens a model, runs it and lets it go.

    None if the script fails.
    """
    command = [sys.executable, "-P", __file__, str(script), *map(str, arguments)]
    child = subprocess.run(command, capture_output=True, check=False, env=os.environ | _EAGER_FREE)
    return Memory(*map(int, child.stdout.split()[-2:])) if child.returncode == 0 else None


def peak_bytes() -> int:
    """The most that this process has had resident."""
    if peak := status_bytes("VmHWM"):  # Linux's getrusage would count the parent's peak, which survives exec
        return peak
    if sys.platform == "win32":
        import psutil  # only here, or it would count toward every system's figure

        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def status_bytes(field: str, process: int | str = "self") -> int:
    """From Linux's account of a process. 0 if it has none."""
    with suppress(OSError):
        status = Path(f"/proc/{process}/status").read_text("ascii", "replace")
        if found := re.search(rf"{field}:\s*(\d+) kB", status):
            return int(found[1]) * 1024
    return 0


def _at_rest() -> int:
    gc.collect()
    with suppress(AttributeError):  # glibc keeps what was freed
        ctypes.CDLL(None).malloc_trim(0)
    return status_bytes("VmRSS")


def _measure(script: str, *arguments: str) -> Memory:
    run = runpy.run_path(script)["prepare"](*arguments)
    before = peak_bytes()
    run()
    process = peak_bytes()
    if not _STATUS.exists():  # only Linux can forget a peak, so this is the rise of the first run
        return Memory(process, process - before)
    # The runtime has now started up, and what stays of the first run is its own.
    rest = _at_rest()
    with suppress(OSError):  # forget the peak so far
        Path("/proc/self/clear_refs").write_bytes(b"5")
        run()
    return Memory(process, max(peak_bytes() - rest, 0))


if __name__ == "__main__":
    print("", *_measure(*sys.argv[1:]))
