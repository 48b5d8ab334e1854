"""The journal: a folder of finished work, from which a stopped run goes on.

It is a cache. Another model, other data or settings, or another version of halka starts afresh.
"""

import hashlib
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

from pydantic import TypeAdapter

from halka.files import checksum, remove, staged_file

_VERSION = 6
_INDEX, _SUMS = "sha256.json", TypeAdapter(dict[str, str])


class Journal:
    """An entry is a file or a folder. It counts from `commit` on, for as long as its checksum holds."""

    def __init__(self, parent: Path, stage: str, identity: object) -> None:
        """`identity` is all that the work depends on, with a `repr` that is the same in every process."""
        key = hashlib.sha256(repr((_VERSION, version("halka"), identity)).encode()).hexdigest()[:16]
        self.folder, sums = parent / f"{stage}-{key}", {}
        with suppress(OSError, ValueError):
            sums = _SUMS.validate_json((self.folder / _INDEX).read_bytes())
        self._sums = {
            entry.name: sums[entry.name]
            for entry in self.folder.glob("*")
            if entry.name in sums and checksum(entry) == sums[entry.name]
        }
        if not self._sums:
            remove(self.folder)
        self._write_index()  # so that a folder which cannot be written is found now

    def __contains__(self, name: str) -> bool:
        return name in self._sums

    def __getitem__(self, name: str) -> Path:
        return self.folder / name

    def start(self, name: str) -> Path:
        """The place to write an entry, cleared of any earlier one."""
        self.discard(name)
        return self[name]

    def commit(self, *names: str) -> None:
        self._sums |= {name: checksum(self[name]) for name in names}
        self._write_index()

    def discard(self, *names: str) -> None:
        for name in names:
            self._sums.pop(name, None)
            remove(self[name])

    def _write_index(self) -> None:
        with staged_file(self.folder / _INDEX) as scratch:
            scratch.write_bytes(_SUMS.dump_json(self._sums))
