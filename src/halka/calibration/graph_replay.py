"""Sequential calibration on a captured graph."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, fx

from halka.calibration.cache import ActivationCache
from halka.calibration.data import CalibrationData
from halka.calibration.sequential import Activations, LayerGroup
from halka.graph import StaticModel, map_tensors
from halka.graph.residuals import bypass_of
from halka.graph.rules import operands


@dataclass
class _Cached:
    key: str


class GraphReplay:
    """A `Replay` of the batches that have these `numbers`. Each layer is a group of its own."""

    def __init__(
        self, model: StaticModel, batches: CalibrationData, numbers: Iterable[int], paths: Mapping[str, str]
    ) -> None:
        """`paths` has this model's path for each layer that is asked for by another."""
        self._model, self._batches, self._paths = model, batches, paths
        self._interpreter = fx.Interpreter(model, graph=model.captured_graph)
        self._device = next(model.parameters()).device
        self._layers = {node.target: node for node in model.captured_graph.find_nodes(op="call_module")}
        placeholders = model.captured_graph.find_nodes(op="placeholder")
        self._inputs = dict(zip(placeholders, model.size_limits, strict=True))
        self._next = next(iter(model.captured_graph.nodes))
        self._cache = ActivationCache(device=self._device)
        self._held: dict[int, dict[fx.Node, Any]] = {number: {} for number in numbers}

    def node(self, name: str) -> fx.Node:
        return self._layers[self._paths.get(name, name)]

    def up_to(self, group: LayerGroup) -> Iterator[Activations]:
        node = self.node(group[0])
        return self._advance(node, input=operands(node)[0], residual=bypass_of(node, self._model))

    def through(self, group: LayerGroup) -> Iterator[Activations]:
        node = self.node(group[0])
        return self._advance(
            node.next, input=operands(node)[0], output=node, residual=bypass_of(node, self._model)
        )

    def close(self) -> None:
        self._cache.close()

    def _advance(self, stop: fx.Node, **wanted: fx.Node | None) -> Iterator[Activations]:
        """Run up to, but not including, `stop`."""
        stretch = self._stretch(stop)
        last_use = {source: node for node in stretch for source in node.all_input_nodes}

        def is_live(node: fx.Node) -> bool:
            return any(user >= stop for user in node.users)

        for index, held in self._held.items():
            values = self._interpreter.env = _Values(self._interpreter, held, self._cache)
            inputs = self._batches[index].tensors if self._inputs.keys() & stretch else {}
            for node in stretch:
                if node.op == "placeholder":
                    values[node] = inputs[self._inputs[node]].to(self._device)
                else:
                    values[node] = self._interpreter.run_node(node)
                for source in node.all_input_nodes:
                    if last_use[source] is node and not is_live(source) and source not in wanted.values():
                        values.pop(source, None)
            yield Activations(**{name: values[node] for name, node in wanted.items() if node is not None})
            for node in [node for node in held if not is_live(node)]:
                for key in _keys(held.pop(node)):
                    del self._cache[key]
            for node in filter(is_live, stretch):
                held[node] = map_tensors(values[node], self._keep, f"{index}-{node}")

    def _stretch(self, stop: fx.Node) -> Sequence[fx.Node]:
        nodes = []
        while self._next is not stop:
            nodes.append(self._next)
            self._next = self._next.next
        return [node for node in nodes if node.op == "placeholder" or node.op.startswith("call")]

    def _keep(self, key: str, tensor: Tensor) -> _Cached:
        self._cache[key] = tensor
        return _Cached(key)


class _Values(dict[fx.Node, Any]):
    """One batch's values. Those from earlier stretches, and the model's own, are fetched when used."""

    def __init__(self, interpreter: fx.Interpreter, held: dict[fx.Node, Any], cache: ActivationCache) -> None:
        self._interpreter, self._held, self._cache = interpreter, held, cache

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
        return self._cache[value.key] if isinstance(value, _Cached) else value


def _keys(value: Any) -> list[str]:
    if isinstance(value, list | tuple):
        return [key for item in value for key in _keys(item)]
    return [value.key] if isinstance(value, _Cached) else []
