"""From a module to the bytes of a program."""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node

from halka.backends.executorch import library
from halka.backends.executorch.attention import DelegatedAttention
from halka.backends.executorch.interface import METHOD, Interface
from halka.backends.executorch.one_token import narrow_to_one_token
from halka.backends.executorch.parts import lowerable
from halka.backends.executorch.rewrites import name_of, passes
from halka.backends.executorch.volumes import VolumesAsImages
from halka.graph import Shapes, call, named_outputs, quietly, size_limits, traceable
from halka.graph.axes import Member
from halka.graph.capture import PREFIX

DELEGATE = "XnnpackBackend"
_PRODUCTS = ("aten.linear.default", "aten.convolution.default", "aten.addmm.default", "aten.mm.default")


class Lowered(NamedTuple):
    program: bytes
    operators: dict[str, int]  # calls of the delegate, and all that runs outside it


def trace(model: nn.Module, shapes: Shapes, most: Mapping[Member, int]) -> ExportedProgram:
    library.check()
    copy = lowerable(model)
    with _tracing():
        call(copy, shapes.example)
        module, args, dynamic = traceable(
            copy,
            shapes.example,
            shapes.free,
            lambda y: tuple(named_outputs(y).values()),
            most,
            [DelegatedAttention, VolumesAsImages],
        )
        run: Any = module.run
        # On copies, or an input that is written to would become an output.
        module.run = lambda tensors: run([x.clone() for x in tensors])  # type: ignore[assignment]
        return torch.export.export(module, args, dynamic_shapes=dynamic, strict=False)


def lower(program: ExportedProgram, interface: Interface) -> Lowered:
    """`interface` has the names, and gets the rest."""
    exir, interface = library.module("exir"), interface.model_copy(deep=True)
    for given, limits in zip(interface.inputs.values(), size_limits(program), strict=True):
        given.most = [high or low for low, high in limits]
        given.free = [dim for dim, (low, high) in enumerate(limits) if low != high]
    for node in narrow_to_one_token(program.graph):
        interface.one_token[_path(node)] = node.meta["val"].shape[-1]
    program.graph_module.recompile()
    with _tracing():
        edge = exir.to_edge_transform_and_lower(
            program,
            transform_passes=passes(),
            partitioner=[library.module(library.PARTITIONER).XnnpackPartitioner()],
            constant_methods={METHOD: ""},
            # Without dim orders, every tensor outside the delegate is contiguous.
            compile_config=exir.EdgeCompileConfig(_check_ir_validity=False, _skip_dim_order=True),
        )
        _drop_unused_constants(edge.exported_program())
        graph = edge.exported_program().graph_module
        interface.layers = [list(_layers_in(each)) for each in _delegated(graph)]
        edge._config_methods[METHOD] = interface.model_dump_json()
        # The caller's tensors are read where they lie, so a bound on the batch costs no memory for them.
        planning = library.module("exir.passes").MemoryPlanningPass(alloc_graph_input=False)
        done = edge.to_executorch(exir.ExecutorchBackendConfig(memory_planning_pass=planning))
    return Lowered(bytes(done.buffer), _operators(done.executorch_program.execution_plan[0]))


@contextmanager
def _tracing() -> Iterator[None]:
    """Choosing among PyTorch's convolution libraries asks about sizes, which would bound a batch at 15."""
    with quietly(), torch.no_grad(), torch.backends.mkldnn.flags(False), torch.backends.nnpack.flags(False):
        yield


def _drop_unused_constants(program: ExportedProgram) -> None:
    """They would be written to the file."""
    delete = library.module("backends.transforms.utils").delete_constant_placeholder
    for node in program.graph.find_nodes(op="placeholder"):
        if not node.users and node.name not in program.graph_signature.user_inputs:
            delete(program, node)


def _delegated(graph: GraphModule) -> Iterator[ExportedProgram]:
    for node in graph.graph.nodes:
        if name_of(node) == "executorch_call_delegate":
            yield getattr(graph, node.args[0].target).original_module


def _layers_in(program: ExportedProgram) -> Iterator[str]:
    return (_path(node) for node in program.graph.nodes if name_of(node) in _PRODUCTS)


def _path(node: Node) -> str:
    paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
    return f"{paths[-1] if paths else ''}.".removeprefix(PREFIX).strip(".")


def _operators(plan: Any) -> dict[str, int]:
    """Less the arithmetic on sizes, and the reshapes, which move no data."""
    calls = [each.instr_args for chain in plan.chains for each in chain.instructions]
    names = [plan.operators[each.op_index].name for each in calls if hasattr(each, "op_index")]
    kernels = [name.removeprefix("aten::") for name in names if not name.startswith("executorch_prim::")]
    delegated = [DELEGATE for each in calls if hasattr(each, "delegate_index")]
    return dict(Counter([*delegated, *(name for name in kernels if name != "sym_size")]).most_common())
