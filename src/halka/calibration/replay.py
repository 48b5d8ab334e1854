"""Running a captured graph over all batches one stretch at a time, with what is still needed kept on disk."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, fx

from halka.calibration.data import CalibrationData
from halka.graph import StaticModel, map_tensors
from halka.scratch import Scratch, writing_in

_SMALL = 256  # tensors of fewer values stay in memory


class Replay:
    """Each layer can be changed before its turn, and the whole model is still run only once."""

    def __init__(self, model: StaticModel, batches: CalibrationData, numbers: Iterable[int]) -> None:
        self._interpreter = fx.Interpreter(model, graph=model.captured_graph)
        self._batches, self._device = batches, next(model.parameters()).device
        self._nodes = list(model.captured_graph.nodes)
        self._inputs = dict(zip(self._nodes_of("placeholder"), model.size_limits, strict=True))
        self._next = 0
        self._folder = Scratch()
        self._held: dict[int, dict[fx.Node, Any]] = {number: {} for number in numbers}

    def _nodes_of(self, kind: str) -> list[fx.Node]:
        return [node for node in self._nodes if node.op == kind]

    def advance(self, stop: fx.Node, wanted: Sequence[fx.Node]) -> Iterator[list[Any]]:
        """Run up to, but not including, `stop`. Yields the values of `wanted` for each batch."""
        end = self._nodes.index(stop)
        stretch, self._next = self._nodes[self._next : end], end
        stretch = [node for node in stretch if node.op == "placeholder" or node.op.startswith("call")]
        last_use = {source: node for node in stretch for source in node.all_input_nodes}

        def is_live(node: fx.Node) -> bool:
            return any(user >= stop for user in node.users)

        for index, held in self._held.items():
            values = _Values(self._interpreter, held, self._device)
            self._interpreter.env = values
            inputs = self._batches[index].tensors if self._inputs.keys() & stretch else {}
            for node in stretch:
                fed = node.op == "placeholder"
                values[node] = (
                    inputs[self._inputs[node]].to(self._device) if fed else self._interpreter.run_node(node)
                )
                for source in node.all_input_nodes:
                    if last_use[source] is node and not is_live(source) and source not in wanted:
                        values.pop(source, None)
            yield [values[node] for node in wanted]
            for node in [node for node in held if not is_live(node)]:
                for path in _paths(held.pop(node)):
                    path.unlink()
            for node in filter(is_live, stretch):
                held[node] = map_tensors(values[node], self._spool, f"{index}-{node}")

    def _spool(self, name: str, tensor: Tensor) -> Tensor | Path:
        if tensor.numel() < _SMALL:
            return tensor.clone()
        path = self._folder.path / name
        # Saving a view would write all of its base.
        whole = tensor.untyped_storage().nbytes() <= tensor.nbytes
        with writing_in(self._folder.parent):
            torch.save(tensor if whole else tensor.clone(), path)
        return path

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._folder.remove()


class _Values(dict[fx.Node, Any]):
    """One batch's values. Those from earlier stretches, and the model's own, are fetched when used."""

    def __init__(self, interpreter: fx.Interpreter, held: dict[fx.Node, Any], device: torch.device) -> None:
        self._interpreter, self._held, self._device = interpreter, held, device

    def __contains__(self, node: object) -> bool:
        return True

    def __missing__(self, node: fx.Node) -> Any:
        stored = node.op == "get_attr"
        self[node] = (
            self._interpreter.fetch_attr(str(node.target)) if stored else self._load(self._held[node])
        )
        return self[node]

    def _load(self, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [self._load(item) for item in value]
        return (
            torch.load(value, self._device, weights_only=True, mmap=True)
            if isinstance(value, Path)
            else value
        )


def _paths(value: Any) -> list[Path]:
    if isinstance(value, list | tuple):
        return [path for item in value for path in _paths(item)]
    return [value] if isinstance(value, Path) else []
