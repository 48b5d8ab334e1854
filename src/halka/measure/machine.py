"""The machine and the versions that a measurement belongs to."""

import os
import platform
import re
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

from halka.backends.backend import Backend
from halka.backends.table import BACKENDS
from halka.backends.timing import Timings
from halka.measure.results import Machine

_CPU_INFO = Path("/proc/cpuinfo")


def this_machine(used: Backend | None = None) -> Machine:
    """With the versions of all libraries, and of the program that was `used`."""
    backends = (each for each in BACKENDS.values() if each is used or not each.program)
    libraries = {name: number for each in backends for name, number in each.versions.items()}
    return Machine(
        cpu=_cpu_name(),
        cores=len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1,
        system=f"{platform.system()} {platform.machine()}",
        versions={"python": platform.python_version(), "halka": version("halka"), **libraries},
    )


def timings_here(runtime: Backend, threads: int) -> Timings:
    return runtime.timings(repr(_cpu_name()), threads)


def _cpu_name() -> str:
    """Timing tables are cached under it. Python names only the architecture, except on Windows."""
    if sys.platform == "darwin":
        command = ["/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string"]
        return subprocess.run(command, capture_output=True, encoding="utf-8", check=True).stdout.strip()
    info = _CPU_INFO.read_text(encoding="utf-8", errors="replace") if _CPU_INFO.exists() else ""
    if name := re.search(r"^model name\s*: (.+)", info, re.MULTILINE):
        return name[1].strip()
    if parts := sorted(set(re.findall(r"^CPU part\s*: (\w+)", info, re.MULTILINE))):  # Arm's have numbers
        return f"{platform.machine()} (CPU part {' and '.join(parts)})"
    return platform.processor() or platform.machine()
