"""The table in docs/architecture.md, import-linter's contract and the source name the same packages."""

import inspect
import pkgutil
import re
import tomllib
from pathlib import Path

import halka
from halka.tasks.table import TASKS

ROOT = Path(__file__).parents[1]


def contract():
    """The sets of packages that stand side by side, the most basic first."""
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["tool"]["importlinter"]
    (layers,) = (each["layers"] for each in settings["contracts"] if each["type"] == "layers")
    return [set(map(str.strip, layer.split("|"))) for layer in reversed(layers)]


def test_the_table_has_the_contracts_layers_in_its_order():
    page = (ROOT / "docs" / "architecture.md").read_text(encoding="utf-8")
    section = page.partition("## Packages\n")[2].partition("\n## ")[0]
    cells = re.findall(r"^\| (`[^|]*) \|", section, re.MULTILINE)
    assert [set(re.findall(r"`(\w+)`", cell)) for cell in cells] == contract()


def test_no_package_escapes_the_contract():
    found = {module.name for module in pkgutil.iter_modules(halka.__path__)}
    assert found - {"__main__"} == set().union(*contract())


def test_only_a_tasks_own_file_spells_its_name():
    sources = {file: file.read_text(encoding="utf-8") for file in (ROOT / "src").rglob("*.py")}
    for kind in TASKS.keys() - {"embedding"}:  # which is a layer's role too
        assert [file for file, text in sources.items() if f'"{kind}"' in text] == [
            Path(inspect.getfile(TASKS[kind]))
        ]
