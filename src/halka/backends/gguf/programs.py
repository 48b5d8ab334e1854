"""Finding and running llama.cpp's command-line programs."""

import os
import re
import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from halka.backends.memory import status_bytes
from halka.deadline import check_deadline
from halka.errors import ExportError, brief

HOW_TO_INSTALL = (
    "Install llama.cpp with `conda install -c conda-forge llama.cpp` or `brew install llama.cpp`."
)
_COMPLAINT = re.compile(r"error|failed|assert|invalid|unable|what\(\)|too long", re.IGNORECASE)
_TRIES, _TRIES_IF_QUICK, _QUICK_SECONDS = 3, 30, 5


class Output(NamedTuple):
    text: str
    log: str
    status: int
    peak_bytes: int | None

    @property
    def complaint(self) -> str:
        """The first line that tells of a failure: the later ones only pass it on."""
        lines = [line.strip() for line in self.log.splitlines() if line.strip()] or ["it gave no reason"]
        return next(filter(_COMPLAINT.search, lines), lines[-1])[:300]


def find_folder() -> Path | None:
    program = shutil.which("llama-perplexity", path=os.environ.get("HALKA_LLAMA_CPP") or None)
    return None if program is None else Path(program).absolute().parent


def run(
    folder: Path, name: str, *arguments: object, threads: int = 1, whole: Callable[[Output], object] = bool
) -> Output:
    """Run a program, and again if its output is not `whole`.

    llama.cpp prints from a thread that it does not wait for at exit. With a tiny model on a busy machine,
    the last lines are lost about every other time.
    """
    program = shutil.which(name, path=folder)
    if program is None:
        raise ExportError(f"The llama.cpp in {folder} has no {name}, and may be too old. {HOW_TO_INSTALL}")
    tries, started = 0, time.monotonic()
    while True:
        output, tries = _run_once([program, *map(str, arguments)], threads), tries + 1
        if output.status == 0 and whole(output):
            return output
        explained = output.status < 0 or (output.status > 0 and _COMPLAINT.search(output.log))
        spent = time.monotonic() - started
        if explained or tries >= (_TRIES_IF_QUICK if spent < _QUICK_SECONDS * tries else _TRIES):
            ending = f"signal {-output.status}" if output.status < 0 else f"status {output.status}"
            raise ExportError(f"{name} ended with {ending} and no result: {output.complaint}")


def _run_once(command: list[str], threads: int) -> Output:
    # llama.cpp takes options from the environment too, and its BLAS takes its threads from there.
    environment = {key: value for key, value in os.environ.items() if not key.startswith("LLAMA_")}
    environment |= {f"{library}_NUM_THREADS": str(threads) for library in ("OMP", "MKL", "OPENBLAS")}
    environment["GGML_NO_BACKTRACE"] = "1"  # or a failed assertion starts a debugger
    with tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as log:
        try:
            child = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=out, stderr=log, env=environment
            )
        except OSError as error:
            raise ExportError(f"{command[0]} does not start ({brief(error)}). {HOW_TO_INSTALL}") from error
        peak = _wait(child)
        out.seek(0)
        log.seek(0)
        text, said = (file.read().decode(errors="replace").replace(os.linesep, "\n") for file in (out, log))
    return Output(text, said, child.returncode, peak)


def _wait(child: subprocess.Popen[bytes]) -> int | None:
    """Returns the child's peak memory: Linux's own record of it, and elsewhere the most that was seen.

    `getrusage` would give this process's, which a child inherits.
    """
    peak, pause = 0, 0.001
    try:
        while child.poll() is None:
            with suppress(psutil.Error):  # it has just ended
                now = status_bytes("VmHWM", child.pid) or psutil.Process(child.pid).memory_info().rss
                peak = max(peak, now)
            check_deadline()
            time.sleep(pause := min(1.1 * pause, 0.1))
    finally:
        child.kill()
        child.wait()
    return peak or None
