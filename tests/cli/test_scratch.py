"""Temporary folders, where a system behaves as Windows does."""

import errno

import pytest

from halka.errors import DiskFullError
from halka.scratch import Scratch, writing_in


def test_a_folder_that_is_still_in_use_goes_when_the_process_ends(tmp_path, monkeypatch):
    at_exit, scratch = [], Scratch(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr("atexit.register", lambda _, *args, **options: at_exit.append(args))
        patch.setattr("shutil.rmtree", lambda *args, **options: None)
        scratch.remove()
    assert at_exit == [(scratch.path.parent,)]


@pytest.mark.parametrize(
    "error",
    [
        OSError(errno.ENOSPC, "Espace insuffisant sur le disque"),
        RuntimeError("I/O error: There is not enough space on the disk. (os error 112)"),
        RuntimeError("I/O error: No space left on device (os error 28)"),
        RuntimeError("Disc quota exceeded"),
    ],
)
def test_a_full_disk_is_known_in_each_systems_words(tmp_path, error):
    with pytest.raises(DiskFullError), writing_in(tmp_path):
        raise error
    with pytest.raises(RuntimeError), writing_in(tmp_path):
        raise RuntimeError("Unknown error")
