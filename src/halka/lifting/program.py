"""Running a lifted graph, with a model's layers in the places of its placeholders."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from typing import Any, NamedTuple

import onnx_ir as ir
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from halka.errors import ModelError
from halka.lifting import windows
from halka.lifting.layers import DOMAIN, ENTERED, PART, padding_of
from halka.lifting.nodes import Operator, Value, as_tensor, attributes_of, reads, subgraphs_of, within

Scope = dict[str, Any]  # values by name


@dataclass
class Call:
    """One call of a model.

    Attributes:
        edges: the modules that some values pass through.
        held: values to go on with, in place of those that are computed.
        wanted: the values to put into `kept`. If it is `brief`, the call ends when it has them all.
    """

    model: nn.Module
    device: torch.device
    edges: Mapping[str, nn.Module] = field(default_factory=dict)
    held: Mapping[str, Tensor] = field(default_factory=dict)
    wanted: Collection[str] = ()
    brief: bool = False
    kept: dict[str, Tensor] = field(default_factory=dict)


Run = Callable[[Call, Scope, list[Any]], Sequence[Value]]


class _Step(NamedTuple):
    run: Run
    inputs: list[str]  # empty for one that is left out
    outputs: list[str]
    last_read: list[str]


class Program:
    def __init__(self, graph: ir.Graph, opsets: Mapping[str, int], reshapes: Mapping[str, str]) -> None:
        """`reshapes` has the paths of the `Reshape` modules, by the names of their outputs."""
        self.inputs, self.outputs = ([str(x.name) for x in side] for side in (graph.inputs, graph.outputs))
        self._steps: list[_Step] = []
        needed = set(graph.outputs)
        for node in reversed(graph):
            read = reads(node)
            own = (x for x in dict.fromkeys(read) if x and x.producer() and x.graph is graph)
            last = [str(x.name) for x in own if x not in needed]
            needed.update(filter(None, read))
            names = [str(x.name) if x else "" for x in read], [x.name or "" for x in node.outputs]
            self._steps.append(_Step(_run_of(node, opsets, reshapes), *names, last))
        self._steps.reverse()

    def __call__(self, call: Call, scope: Scope) -> list[Any]:
        """`scope` has the inputs and the constants, and is used up."""
        for run, inputs, outputs, last_read in self._steps:
            results = run(call, scope, [scope[name] if name else None for name in inputs])
            for name, value in zip(outputs, results, strict=False):
                if name in call.edges:
                    value = call.edges[name](value)
                if name in call.wanted:
                    call.kept[name] = as_tensor(value, call.device)
                scope[name] = call.held.get(name, value)
            if call.brief and len(call.kept) == len(call.wanted):
                return [scope.get(name) for name in self.outputs]
            for name in last_read:
                del scope[name]
        return [scope[name] for name in self.outputs]


def _run_of(node: ir.Node, opsets: Mapping[str, int], reshapes: Mapping[str, str]) -> Run:
    settings = attributes_of(node)
    if node.domain == DOMAIN:
        path, run = settings.pop(PART), _LAYERS[node.op_type]
        return lambda call, _, given: [
            run(call.model.get_submodule(path), *(as_tensor(x, call.device) for x in given), **settings)
        ]
    if not node.domain and node.op_type in ENTERED:
        inner: dict[str, Any] = {
            name: Program(graph, opsets, reshapes) for name, graph in subgraphs_of(node).items()
        }
        has_weights = any(x.domain == DOMAIN for x in within(node)) or any(
            x and x.is_initializer() and x.dtype == ir.DataType.FLOAT and x.shape for x in reads(node)
        )
        return (
            partial(_branch, has_weights=has_weights, **inner)
            if node.op_type == "If"
            else partial(_loop, **inner)
        )
    if path := reshapes.get(str(node.outputs[0].name)):
        return lambda call, _, given: [
            call.model.get_submodule(path)(as_tensor(given[0], call.device), given[1].tolist(), **settings)
        ]
    operator = Operator(node, opsets)
    return lambda call, _, given: operator(given, call.device)


def _convolve(layer: Any, x: Tensor, **settings: Any) -> Tensor:
    if padding_of(x.ndim - 2, **settings) is None:
        x = F.pad(x, windows.sides(*windows.padding(x, layer.kernel_size, **settings)))
    return layer(x)


def _convolve_transposed(layer: nn.Module, x: Tensor, **settings: Any) -> Tensor:
    y = layer(x)
    return F.pad(y, windows.cropping(x, y, **settings)) if padding_of(x.ndim - 2, **settings) is None else y


def _look_up(table: Any, index: Tensor) -> Tensor:
    """A negative index counts from the end."""
    return table(torch.where(index < 0, index + table.num_embeddings, index).long())


_LAYERS: dict[str, Callable[..., Tensor]] = {
    "Linear": lambda layer, x: layer(x),
    "Conv": _convolve,
    "ConvTranspose": _convolve_transposed,
    "Embedding": _look_up,
    "Weight": lambda table, shape: table.weight.reshape(list(shape)),
}


def _item(value: Any) -> Any:
    return as_tensor(value, torch.device("cpu")).item()


def _branch(
    call: Call, scope: Scope, given: list[Any], then_branch: Program, else_branch: Program, has_weights: bool
) -> list[Any]:
    if has_weights and torch.compiler.is_exporting():  # a cut would leave the other branch as it was
        raise ModelError("it has weights inside an If node")
    return (then_branch if _item(given[0]) else else_branch)(call, dict(scope))


def _loop(call: Call, scope: Scope, given: list[Any], body: Program) -> list[Any]:
    most, condition, *carried = given[: len(body.inputs)]
    scans: list[list[Tensor]] = [[] for _ in body.outputs[1 + len(carried) :]]
    going = torch.tensor(True) if condition is None else condition
    for turn in count() if most is None else range(_item(most)):
        if not _item(going):
            break
        going, *results = body(
            call, scope | dict(zip(body.inputs, (torch.tensor(turn), going, *carried), strict=True))
        )
        carried, scanned = results[: len(carried)], results[len(carried) :]
        for scan, value in zip(scans, scanned, strict=True):
            scan.append(as_tensor(value, call.device))
    return [*carried, *(torch.stack(scan) if scan else torch.empty(0) for scan in scans)]
