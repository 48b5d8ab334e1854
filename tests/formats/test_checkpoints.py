"""Stored checkpoints. NAME-case.safetensors has an input, and what the model gave when it was saved."""

import inspect
import json
import re
from functools import cache, partial

import pytest
import stored_architectures as stored
import torch
from safetensors import safe_open
from safetensors.torch import load_file
from stored_files import FIXTURES, lost
from support import SmallResNet, first

import halka
from halka.layers.edits import Bypassed
from halka.layers.factored import factored
from halka.layers.merging import merge_between
from halka.layers.resizing import ResizingForward

ARCHITECTURES = {
    "checkpoint-v1/static": SmallResNet,
    "checkpoint-v1/pruned": SmallResNet,
    "checkpoint-v1/mixed": stored.Mixed,
    "checkpoint-v1/branches": stored.Residual,
    "checkpoint-v1/compiled": stored.compiled,  # its paths name the wrapper of torch.compile
    "checkpoint-v1/hooked": stored.hooked,  # its graph was traced through the hook
    "checkpoint-v1/half": lambda: stored.table().bfloat16(),
    "checkpoint-v1/no-pooler": lambda: None,
    "checkpoint-v1/own-class": lambda: None,
    "checkpoint-v2/folded": stored.FrozenNorm,
    "checkpoint-v2/windows": stored.wide_convolution,
    "checkpoint-v2/rows": stored.table,
    "checkpoint-v2/cropped": partial(SmallResNet, 4),
}
ARGUMENTS = {"checkpoint-v1/hooked": {"factor": 2}}


def plan_text(path):
    with safe_open(path, "pt") as file:
        return (file.metadata() or {}).get("halka")


def fields_in(plan):
    """Each field, as the name of its table and its own, with its value."""
    ledger, graph = plan["ledger"], plan["graph"] or {}
    edits, grids = ledger.get("edits", []), [*plan["stores"].values(), *plan["quantizers"].values()]
    tables = {
        "plan": [plan],
        "ledger": [ledger],
        "origin": [ledger.get("origin") or {}],
        "graph": [graph],
        "tensors": graph.get("tensors", {}).values(),
        "format": [grid["format"] for grid in grids],
        "edit": edits,
    }
    tables |= {name: plan[name].values() for name in ("layers", "stores", "quantizers")}
    for name in ("bypassed", "factored"):
        tables[name] = [entry for edit in edits for entry in edit.get(name, {}).values()]
    for name in ("merged", "resized"):
        tables[name] = [edit[name] for edit in edits if name in edit]
    return [((table, key), x) for table, rows in tables.items() for row in rows for key, x in row.items()]


@cache
def held():
    """The fields that have a value in some fixture. A format and an origin name only what is not usual."""
    texts = filter(None, map(plan_text, FIXTURES.rglob("*.safetensors")))
    found = (pair for text in texts for pair in fields_in(json.loads(text)))
    return {field for field, value in found if value or field[0] in ("format", "origin")}


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_a_checkpoint_answers_as_it_did_and_is_saved_again_with_nothing_lost(name, tmp_path):
    path, again = FIXTURES / f"{name}.safetensors", tmp_path / "again.safetensors"
    case = load_file(FIXTURES / f"{name}-case.safetensors")
    model = halka.load(path, ARCHITECTURES[name](), trust=name.endswith("own-class"))
    with torch.no_grad():
        answer = first(model(case["input"], **ARGUMENTS.get(name, {})))
    # Another CPU may tip an activation to the next code.
    torch.testing.assert_close(answer, case["output"], rtol=0, atol=0.02 * float(case["output"].abs().max()))

    halka.save(model, again)
    before, after = (json.loads(plan_text(file)) for file in (path, again))
    if not name.endswith("compiled"):
        assert lost(before, after) == {}
        torch.testing.assert_close(load_file(again), load_file(path), rtol=0, atol=0)
    assert {field for field, _ in fields_in(after)} - held() == set(), "no fixture has a value for these"


def test_a_graph_that_was_traced_through_a_hook_opens_after_it_is_saved_again(tmp_path):
    model = halka.load(FIXTURES / "checkpoint-v1" / "hooked.safetensors", stored.hooked())
    halka.save(model, tmp_path)
    again, image = halka.load(tmp_path, stored.hooked()), torch.randn(2, 1, 6, 6)
    assert torch.equal(again(image, factor=2), model(image, factor=2))


def test_every_field_of_an_edit_and_a_format_has_a_value_in_some_fixture():
    """The fields that every plan has are checked as each fixture is saved again."""
    page = (FIXTURES.parents[1] / "docs" / "formats.md").read_text(encoding="utf-8")
    table = page.partition("Each of `edits`")[2].split("\n\n")[1]
    cells = "".join(row.split("|")[1] for row in table.splitlines())
    wanted = {("edit", key) for key in re.findall(r"`(\w+)`", cells)}
    assert ("edit", "resized") in wanted
    takers = {"bypassed": Bypassed, "factored": factored, "merged": merge_between, "format": halka.Format}
    for name, taker in (takers | {"resized": ResizingForward.__init__}).items():
        keys = inspect.signature(taker).parameters.keys() - {"self", "model", "layer", "inner"}
        wanted |= {(name, key) for key in keys}
    assert wanted - held() == set()
