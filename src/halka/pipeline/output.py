"""The output folder: which of its files are halka's to replace, and putting a result there in one step."""

import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Literal

from pydantic import BaseModel
from safetensors import SafetensorError, safe_open

from halka.backends.table import get_backend
from halka.checkpoint import CHECKPOINT, HUB_WEIGHTS
from halka.errors import HalkaError
from halka.files import checksum, claimed, remove, staged
from halka.layers import name_some
from halka.report.report import REPORT
from halka.scratch import writing_in
from halka.tasks.task import TASK_FILE, Task

CHECKSUMS = "halka_files.json"
RECIPE, PAGE = "recipe.yaml", "report.html"
NEAREST = "nearest"  # the folder, inside an output, for a search that missed its budget
STATE = ".search"
_IN_STATE = re.compile(r"(search|sensitivity|study|solve|text)-[0-9a-f]{16}|training-\d+\.safetensors")
# Libraries look for these in every subfolder, and could open a candidate in place of the result.
_SOUGHT, _SET_ASIDE = (".onnx", ".xml", ".gguf"), ".aside"


class Checksums(BaseModel):
    """What halka wrote into a folder. docs/formats.md describes the file."""

    version: Literal[1] = 1
    target: str
    missed_budget: bool = False
    sha256: dict[str, str]

    @classmethod
    def load(cls, folder: Path) -> "Checksums | None":
        with suppress(OSError, ValueError):
            return cls.model_validate_json((folder / CHECKSUMS).read_bytes())
        return None

    def unchanged(self, folder: Path) -> set[str]:
        """The entries of `folder` that are as halka wrote them."""
        listed = (entry for entry in folder.iterdir() if entry.name in self.sha256)
        return {CHECKSUMS, *(entry.name for entry in listed if checksum(entry) == self.sha256[entry.name])}


def write_checksums(folder: Path, target: str, missed_budget: bool) -> None:
    sums = {entry.name: checksum(entry) for entry in sorted(folder.iterdir()) if entry.name != CHECKSUMS}
    checksums = Checksums(target=target, missed_budget=missed_budget, sha256=sums)
    (folder / CHECKSUMS).write_text(checksums.model_dump_json(indent=1) + "\n", encoding="utf-8")


class Output:
    """A folder that this run has claimed. `may_miss` says that the result may belong in `NEAREST`."""

    def __init__(self, folder: Path, target: str, may_miss: bool) -> None:
        self.folder, self._target, self._may_miss = folder, target, may_miss

    def check(self, assets: Iterable[str] = (), task: Task | None = None) -> None:
        """Refuse now what `deliver` would refuse. `assets` are the names of the model's own files."""
        files = get_backend(self._target).names_for(task)
        names = [*files, CHECKPOINT, RECIPE, REPORT, PAGE, TASK_FILE, *assets]
        _replaceable(self.folder, self._target, names, self._own)
        if self._may_miss:
            _replaceable_nearest(self.folder / NEAREST, self._target, names)

    @cached_property
    def _own(self) -> set[str]:
        """As the run began."""
        return _own_entries(self.folder)

    def deliver(self, source: Path, missed_budget: bool) -> None:
        """Publish a finished folder. If that fails, it is kept somewhere else."""
        nearest = self.folder / NEAREST
        try:
            if missed_budget:  # it must not pass for a result
                _replaceable_nearest(nearest, self._target, ())
            publish(source, nearest if missed_budget else self.folder)
        except HalkaError as error:
            raise type(error)(f"{error} The finished result is kept in {_kept(source)}.") from error
        stale = None if missed_budget else Checksums.load(nearest)
        if stale and stale.missed_budget and stale.target == self._target and not nearest.is_symlink():
            _discard(nearest, stale)

    def state(self) -> Path:
        """The folder that a long run resumes from. All in it is a cache, so what is damaged goes."""
        for file in (self.folder / STATE).glob("training-*.safetensors"):
            try:
                with safe_open(file, "pt"):
                    pass
            except SafetensorError:
                file.unlink()
        for file in list((self.folder / STATE).rglob(f"*{_SET_ASIDE}")):
            file.replace(file.with_suffix(""))
        return self.folder / STATE

    def clear_state(self, keep_work: bool = False) -> None:
        """With `keep_work`, what the last run can go on from stays."""
        state = self.folder / STATE
        if not state.is_dir():
            return
        entries = [entry for entry in state.iterdir() if _IN_STATE.fullmatch(entry.name)]
        for file in [file for entry in entries for file in entry.rglob("*") if file.suffix in _SOUGHT]:
            file.replace(file.with_name(file.name + _SET_ASIDE))
        if keep_work and any(state.rglob("*.safetensors")):  # an earlier search may have shown samples
            searches = (entry for entry in entries if entry.name.startswith("search-"))
            entries = sorted(searches, key=lambda entry: entry.stat().st_mtime)[:-1]
        for entry in entries:
            remove(entry)
        with suppress(OSError):
            state.rmdir()


@contextmanager
def output_in(folder: str | os.PathLike[str], target: str, may_miss: bool = False) -> Iterator[Output]:
    """Claim a folder, and refuse it at once if it could not take a result."""
    output = Output(_as_folder(Path(folder).expanduser()), target, may_miss)
    with claimed(output.folder):
        output.check()
        with staged(output.folder) as scratch:  # which also clears what a killed run left
            (scratch / "room").write_bytes(bytes(1 << 16))
            (scratch / "room").unlink()
        try:
            with writing_in(output.folder):
                yield output
        finally:
            output.clear_state(keep_work=True)


def publish(source: Path, folder: Path) -> None:
    """Copy a finished folder into a claimed one, in place of an earlier output. Other files there stay."""
    checksums, entries = Checksums.load(source), sorted(source.iterdir())
    assert checksums is not None
    with staged(folder, last=REPORT) as scratch:
        for entry in entries:
            (shutil.copytree if entry.is_dir() else shutil.copyfile)(entry, scratch / entry.name)
        names = [entry.name for entry in entries]
        earlier = _replaceable(folder, checksums.target, names)  # now, since copying takes a while
    for name in earlier - set(names):  # another model's tokenizer, say
        remove(folder / name)


def _own_entries(folder: Path) -> set[str]:
    return checksums.unchanged(folder) if (checksums := Checksums.load(folder)) else set()


def _replaceable(folder: Path, target: str, names: Iterable[str], ours: set[str] | None = None) -> set[str]:
    """The entries that are halka's own. Raises HalkaError if writing `names` would harm any other."""
    if not _as_folder(folder).exists():
        return set()
    checksums = Checksums.load(folder)
    ours = _own_entries(folder) if ours is None else ours
    if checksums and checksums.target != target and ours != {CHECKSUMS}:
        raise HalkaError(
            f"{folder} holds an output for the target {checksums.target}, which one for {target} would "
            "replace. Choose another output folder."
        )
    wanted = dict.fromkeys([*names, CHECKSUMS])
    if "config.json" in wanted:  # transformers would take the two for a model, and this one for the result
        wanted |= dict.fromkeys(HUB_WEIGHTS)
    if not (taken := [name for name in wanted if name not in ours and os.path.lexists(folder / name)]):
        return ours
    if checksums is None and (folder / TASK_FILE).exists():
        raise HalkaError(
            f"{folder} holds an output without its {CHECKSUMS}, so halka cannot tell its own files from "
            "yours. Remove that output, or choose another folder."
        )
    raise HalkaError(
        f"{folder} already holds {name_some(taken)}, which halka did not write, or which changed since. "
        "Move what you want to keep, or choose another output folder."
    )


def _replaceable_nearest(folder: Path, target: str, names: Iterable[str]) -> None:
    if _replaceable(folder, target, names) and (found := Checksums.load(folder)) and not found.missed_budget:
        raise HalkaError(
            f"{folder} holds a result of its own, and is where a search that misses its budget writes. "
            "Move it, or choose another output folder."
        )


def _as_folder(folder: Path) -> Path:
    if os.path.lexists(folder) and not folder.is_dir():
        raise HalkaError(f"Cannot write to {folder}: it is a file, and the output is a folder.")
    return folder


def _discard(folder: Path, checksums: Checksums) -> None:
    """Remove an output, unless someone has worked in its folder."""
    if checksums.unchanged(folder) == {entry.name for entry in folder.iterdir()}:
        remove(folder)


def _kept(source: Path) -> Path:
    """Move a folder out of the scratch space, within its disk, which takes no room."""
    place = Path(tempfile.mkdtemp(prefix="halka-result-"))
    for entry in list(source.iterdir()):
        shutil.move(entry, place)
    return place
