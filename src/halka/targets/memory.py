"""The peak memory of a script in a new process.

That process runs this file, which therefore imports neither torch nor halka: a deployed one may not.
"""

import runpy
import subprocess
import sys
from pathlib import Path


def peak_of(script: Path, *arguments: object) -> int | None:
    """Peak resident bytes; None if the script fails, or the system doesn't tell."""
    command = [sys.executable, "-P", __file__, str(script), *map(str, arguments)]
    child = subprocess.run(command, capture_output=True, text=True, check=False)
    return int(child.stdout.split()[-1]) if child.returncode == 0 else None


def peak_bytes() -> int:
    status = Path("/proc/self/status")
    if status.exists():  # Linux's getrusage would count the parent's peak, which survives exec
        line = next(line for line in status.read_text().splitlines() if line.startswith("VmHWM:"))
        return int(line.split()[1]) * 1024
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


if __name__ == "__main__":
    runpy.run_path(sys.argv[1])["main"](*sys.argv[2:])
    print(f"\n{peak_bytes()}")
