"""One row, in the process that run.py starts for it. It leaves its figures in WORK/row.json.

python measure_row.py ROW DATA WORK HALKA_PYTHON PEER_PYTHON
"""

import datetime
import importlib
import sys
from pathlib import Path

import records
import torch
from place import THREADS, Place
from rows import ROWS

from halka.kernels import chosen
from halka.measure.machine import this_machine


def main(name: str, data: str, work: str, halka_python: str, peer_python: str) -> None:
    row, place = ROWS[name], Place(Path(data), Path(work), halka_python, peer_python)
    torch.manual_seed(0)
    figures = importlib.import_module(row.benchmark).row(row.case, place)
    machine = this_machine().model_dump() | {"isa": chosen().name}
    machine["versions"] |= (row.peers.versions if row.peers else {}) | figures.pop("versions", {})
    circumstances = {"machine": machine, "threads": THREADS, "date": datetime.date.today().isoformat()}
    records.write(place.work / "row.json", figures | circumstances)


if __name__ == "__main__":
    main(*sys.argv[1:])
