"""`OnnxModel`: an ONNX file as a module, whose layers are calibrated, cut and swapped like any others."""

from collections.abc import Mapping
from functools import cached_property
from inspect import Parameter, Signature
from pathlib import Path
from typing import Any, Self, TypeGuard

import onnx_ir as ir
import torch
from onnx_ir.passes import common as passes
from torch import Tensor, fx, nn

from halka.errors import HalkaError, ModelError, brief
from halka.graph import Interface, StaticModel, bind
from halka.graph.calls import WatchedOutputs, named_parameter
from halka.layers.surgery import recast
from halka.lifting.files import OLDEST_OPSET, read_onnx, sign_of_quantization
from halka.lifting.held import held_in, parts_of_outputs
from halka.lifting.layers import CONSTANTS, DOMAIN, Lifter
from halka.lifting.nodes import as_tensor, as_value
from halka.lifting.outline import edges_of, outline
from halka.lifting.ports import Ports, check_inputs, ports_of
from halka.lifting.program import Call, Program
from halka.lifting.simplify import in_half, simplify


class LiftedGraph:
    """All of a file but its layers. The copies of a model share it.

    Attributes:
        skeleton: the graph, with a placeholder for each layer.
        reshapes, constants: the model's modules and parameters that stand for other values, by their names.
        original: the model as it was lifted.
    """

    def __init__(self, path: Path, file: ir.Model, original: "OnnxModel", ports: Ports) -> None:
        self.path, self.skeleton, self.original = path, file, original
        graph, lifter = file.graph, Lifter(original)
        self.ports, self.in_half = ports, in_half(graph)
        ir.external_data.load_to_model(file)
        file.opset_imports.setdefault("", OLDEST_OPSET)
        simplify(file)
        lifter.lift_layers(graph)
        passes.RemoveUnusedNodesPass()(file)
        self.reshapes, self.constants = lifter.lift_reshapes(graph), lifter.lift_constants(graph)
        self.program = Program(graph, file.opset_imports, self.reshapes)
        file.opset_imports[DOMAIN] = 1
        others = (
            (name, x.const_value) for name, x in graph.initializers.items() if name not in self.constants
        )
        self._fixed = {name: as_value(tensor) for name, tensor in others if tensor is not None}
        self.held = held_in(graph, self._held_values)
        self.watched = {*parts_of_outputs(graph), *(self.held.watched if self.held else ())}

    def __deepcopy__(self, memo: object) -> Self:
        return self

    @cached_property
    def outline(self) -> fx.Graph:
        return outline(self.skeleton.graph, self.original)

    def run(self, call: Call, inputs: Mapping[str, Tensor]) -> list[Any]:
        check_inputs(self.ports, inputs)
        own = call.model.get_submodule(CONSTANTS)
        scope: dict[str, Any] = self._fixed | {name: getattr(own, x) for name, x in self.constants.items()}
        for name, port in self.ports.items():
            scope[name] = inputs[name].to(
                torch.float32 if port.dtype == "float16" else getattr(torch, port.dtype)
            )
        return self.program(call, scope)

    def _held_values(self, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        assert self.held is not None
        call = Call(self.original, torch.device("cpu"), wanted=self.held.names, brief=True)
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            self.run(call, {name: x.cpu() for name, x in inputs.items()})
        return call.kept


class OnnxModel(nn.Module):
    """Takes the file's inputs, in order or by name, and returns a dict of its outputs."""

    lifted: LiftedGraph
    original_signature: Signature

    def forward(self, *args: Tensor, **kwargs: Tensor) -> dict[str, Tensor]:
        lifted, inputs, exporting = self.lifted, bind(self, args, kwargs), torch.compiler.is_exporting()
        call = Call(self, next(iter(inputs.values())).device, edges_of(self), wanted=lifted.watched)
        if lifted.held and not exporting:
            call.held = lifted.held.values(inputs)
        results = (as_tensor(x, call.device) for x in lifted.run(call, inputs))
        outputs = dict(zip(lifted.program.outputs, results, strict=True))
        return outputs if exporting else WatchedOutputs(outputs, list(call.kept.values()))

    def as_static(self) -> StaticModel:
        """The same layers, with room for quantizers between the operators. It needs no tracing."""
        static: Any = recast(self, StaticOnnxModel)
        static.original_name, static.call_interface = OnnxModel.__name__, Interface({}, {})
        static.copied_layers, static.stream_gains, static.folded_affine, static.io_dtype = {}, [], [], None
        static.edge_quantizers = nn.ModuleDict()
        return static


class StaticOnnxModel(OnnxModel, StaticModel):
    @property
    def captured_graph(self) -> fx.Graph:  # type: ignore[override]
        return self.lifted.outline


def is_as_lifted(model: nn.Module) -> TypeGuard[OnnxModel]:
    """Whether its file still stands for it."""
    return isinstance(model, OnnxModel) and model is model.lifted.original


def lift(path: Path, quantized: bool = False) -> OnnxModel:
    """A file that is `quantized` already is refused, unless that is allowed."""
    file, model = read_onnx(path, OLDEST_OPSET), OnnxModel()
    if not quantized and (sign := sign_of_quantization(file)):
        raise ModelError(
            f"{path} is already quantized: it has {sign}. Start from the float file that it was made from."
        )
    ports = ports_of(file.graph)
    model.original_signature = Signature([named_parameter(name, Parameter.empty) for name in ports])
    model.lifted = None  # type: ignore[assignment]  # so that no layer takes the name
    try:
        model.lifted = LiftedGraph(path, file, model, ports)
    except HalkaError:
        raise
    except Exception as error:
        raise ModelError(f"Cannot read the graph of {path}: {brief(error)}") from error
    return model.eval()
