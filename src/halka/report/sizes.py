"""The size of an exported model: on disk, and as a download."""

import gzip
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

# Pieces are compressed apart, so that threads share the work. Joined, they are a valid gzip file.
_PIECE = 8 << 20


def disk_bytes(files: Sequence[Path]) -> int:
    return sum(file.stat().st_size for file in files)


def gzip_bytes(files: Sequence[Path], threads: int = 1) -> int:
    """The size of the files after gzip at its default level."""
    pieces = [(file, start) for file in files for start in range(0, file.stat().st_size, _PIECE)]
    with ThreadPoolExecutor(threads) as pool:
        return sum(pool.map(lambda piece: _gzip_piece(*piece), pieces))


def _gzip_piece(file: Path, start: int) -> int:
    with file.open("rb") as stream:
        stream.seek(start)
        return len(gzip.compress(stream.read(_PIECE), compresslevel=6))
