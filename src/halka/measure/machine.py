"""The machine and the versions that a measurement belongs to."""

import os
import platform
from importlib.metadata import version
from pathlib import Path

from halka.backends.backend import Backend
from halka.backends.table import BACKENDS
from halka.backends.timing import Timings
from halka.measure.results import Machine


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
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return names[0] if names else platform.processor() or platform.machine()
