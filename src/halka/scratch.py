"""Temporary folders that do not outlive a killed run for long, and telling when their disk is full."""

import atexit
import errno
import os
import re
import secrets
import shutil
import tempfile
import traceback
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Self

from filelock import FileLock

from halka.deadline import interruptible
from halka.errors import DiskFullError, HalkaError

_PREFIX, _HIDDEN_PREFIX = "halka-scratch-", ".halka-partial-"
_LOCK, _FILES = "lock", "files"
_NO_SPACE = errno.ENOSPC, errno.EDQUOT
_SAYS_NO_SPACE = re.compile(
    "no space left on device|dis[ck] quota exceeded|not enough space on the disk", re.I
)
_ROOM = 1 << 17  # bytes. A disk that cannot take this many is full

_swept: set[Path] = set()
_places: list[Path] = []  # that are being written in, the latest last


class Scratch:
    """An empty folder, in the system's temporary one unless a `parent` is given.

    It is locked for as long as its process lives, which is how a later run tells that it was abandoned.
    """

    def __init__(self, parent: Path | None = None) -> None:
        prefix, self.parent = _HIDDEN_PREFIX if parent else _PREFIX, parent or temporary_folder()
        if parent or self.parent not in _swept:  # the system's folder may be long to list
            _swept.add(self.parent)
            _sweep(self.parent, prefix)
        with writing_in(self.parent):
            # On Windows, a file that was made in a private folder stays private when it moves into `parent`.
            root = self.parent.absolute() / f"{prefix}{secrets.token_hex(6)}"
            root.mkdir(0o777 if parent else 0o700)
            lock = FileLock(root / _LOCK, thread_local=False)
            self.remove = weakref.finalize(self, _remove, root, lock, os.getpid())
            lock.acquire()
            self.path = root / _FILES
            self.path.mkdir()

    def __deepcopy__(self, memo: object) -> Self:
        return self


@contextmanager
def scratch_folder(parent: Path | None = None) -> Iterator[Path]:
    """A `Scratch` for the length of the block."""
    scratch = Scratch(parent)
    try:
        with writing_in(scratch.parent):
            yield scratch.path
    finally:
        scratch.remove()


def temporary_folder() -> Path:
    return Path(tempfile.gettempdir())


def _remove(root: Path, lock: FileLock, owner: int) -> None:
    if os.getpid() == owner:  # and not a fork of it, such as a loader's worker
        shutil.rmtree(root / _FILES, ignore_errors=True)
        lock.release()
        shutil.rmtree(root, ignore_errors=True)
        if os.path.exists(root):  # Windows keeps a file for as long as it is open or mapped
            atexit.register(shutil.rmtree, root, ignore_errors=True)


def _sweep(parent: Path, prefix: str) -> None:
    """A folder gets its files only once it is locked, so one that has them and no holder is abandoned."""
    for files in list(parent.glob(f"{prefix}*/{_FILES}")):
        lock = FileLock(files.with_name(_LOCK))
        with suppress(OSError):  # which a lock that is held raises too
            if not files.parent.is_symlink():
                lock.acquire(timeout=0)
                _remove(files.parent, lock, os.getpid())


@contextmanager
def writing_in(place: Path) -> Iterator[None]:
    """Turn a failure that a full disk explains into `DiskFullError`.

    Libraries tell of one in many ways, and some leave a cut file for its reader to stumble on. So after
    any failure, each place that is being written in is tried for room.
    """
    _places.append(place)
    try:
        yield
    except DiskFullError:
        raise
    except Exception as error:
        full = next(filter(_is_full, reversed(_places)), place if _tells_of_no_space(error) else None)
        if full is None:
            raise
        full = next((x.parent for x in full.parents if x.name.startswith(_PREFIX)), full)
        other = "set TMPDIR to" if full == temporary_folder() else "choose"
        advice = f"Make room, or {other} another place."
        raise DiskFullError(f"The disk that holds {full} is full. {advice}") from error
    finally:
        _places.remove(place)


def _is_full(place: Path) -> bool:
    try:
        with tempfile.TemporaryFile(dir=place) as file:
            file.write(os.urandom(_ROOM))
    except OSError as error:
        return error.errno in _NO_SPACE
    return False


def _tells_of_no_space(error: Exception) -> bool:
    """A writer that removes its cut file leaves room behind, and only its message as evidence."""
    said = "".join(traceback.format_exception_only(error))
    coded = isinstance(error, OSError) and error.errno in _NO_SPACE  # Windows says it in the user's language
    return coded or (not isinstance(error, HalkaError) and bool(_SAYS_NO_SPACE.search(said)))


@contextmanager
def long_work() -> Iterator[None]:
    """What every command, and every public call that takes a while, runs in."""
    with interruptible(), writing_in(temporary_folder()):
        yield
