"""Writing files safely: atomically, and one run at a time. And the cache's place."""

import hashlib
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from halka.errors import HalkaError
from halka.scratch import scratch_folder, writing_in

_CLAIM = ".halka-lock"


@contextmanager
def staged(folder: str | os.PathLike[str], last: str | None = None) -> Iterator[Path]:
    """Yield an empty scratch folder whose entries move into `folder` if the block succeeds.

    The scratch folder lies inside `folder`, so each move is a rename and needs no disk space. The
    entry named `last` moves last. Other files in `folder` stay; if a move fails or is interrupted,
    the entries already replaced are put back.
    """
    folder = Path(folder)
    with _made(folder), _writable(folder), scratch_folder(folder) as scratch:
        new, old = scratch / "new", scratch / "old"
        new.mkdir()
        old.mkdir()
        yield new
        _publish(sorted(new.iterdir(), key=lambda entry: entry.name == last), folder, old)


@contextmanager
def staged_file(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a scratch path that becomes `path` if the block succeeds, with any files written beside it."""
    path = Path(path)
    if path.is_dir():
        raise HalkaError(f"Cannot write the file {path}: it is a folder.")
    with staged(path.parent, last=path.name) as scratch:
        yield scratch / path.name


@contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """Refuse `folder` to every other run while the block lasts. A killed run's claim ends with it."""
    lock = FileLock(folder / _CLAIM)
    with _made(folder):
        with _writable(folder), writing_in(folder):
            try:
                lock.acquire(timeout=0)
            except Timeout:
                raise HalkaError(
                    f"Another run of halka is writing to {folder}. Wait for it, or choose another folder."
                ) from None
        try:
            yield
        finally:
            with suppress(OSError):  # while it is held, or it might be the next run's
                (folder / _CLAIM).unlink()
            lock.release()


@contextmanager
def _made(folder: Path) -> Iterator[None]:
    """Make the folder, and take it away again if the block puts nothing into it."""
    created = [each for each in (folder, *folder.parents) if not each.exists()]
    try:
        with _writable(folder), writing_in(folder):
            folder.mkdir(parents=True, exist_ok=True)
        yield
    finally:
        with suppress(OSError):
            for each in created:
                each.rmdir()


@contextmanager
def _writable(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise HalkaError(f"Cannot write to {folder}: {error.strerror or error}.") from error


def checksum(entry: Path) -> str:
    """The SHA-256 of a file, or of a folder's contents. Empty for anything else."""
    if entry.is_dir():
        # By name, since paths are sorted without their case on Windows.
        inside = sorted((each.name, checksum(each)) for each in entry.iterdir() if not each.is_symlink())
        return hashlib.sha256(repr(inside).encode()).hexdigest()
    if not entry.is_file():
        return ""
    with entry.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def remove(entry: Path) -> None:
    if entry.is_dir() and not entry.is_symlink():
        shutil.rmtree(entry, ignore_errors=True)
    else:
        entry.unlink(missing_ok=True)


def cache_folder() -> Path:
    if named := os.environ.get("HALKA_CACHE"):
        return Path(named)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "halka")


def _publish(entries: list[Path], folder: Path, old: Path) -> None:
    for entry in entries:
        if entry.is_file():
            with entry.open("rb+") as file:
                os.fsync(file.fileno())
    started: list[str] = []
    try:
        for entry in entries:
            started.append(entry.name)
            # A lone file is replaced in one step; several need their predecessors kept for undoing.
            if (len(entries) > 1 or entry.is_dir()) and os.path.lexists(folder / entry.name):
                os.replace(folder / entry.name, old / entry.name)
            os.replace(entry, folder / entry.name)
    except BaseException:
        for entry, name in zip(entries, started, strict=False):
            if len(entries) > 1 and not entry.exists():
                shutil.move(folder / name, entry)
            if os.path.lexists(old / name):
                shutil.move(old / name, folder / name)
        raise
