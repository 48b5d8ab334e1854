"""A model that runs its captured graph, so that quantizers can sit between its operators."""

import inspect
from collections.abc import Collection
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.utils import _pytree as pytree

from halka.errors import ModelError, brief
from halka.graph.axes import accepts, probe_shapes, varying_shapes
from halka.graph.calls import (
    Inputs,
    bind,
    call,
    map_tensors,
    same_outputs,
    signature_of,
    tensors_of,
    with_tensors,
    without_cache,
)
from halka.graph.capture import capture, quietly, size_limits
from halka.graph.guards import Guards
from halka.graph.hooks import HookRunner, marking
from halka.graph.lift import batch_norm_after, fold_affine, lift_layers, norm_path, unflatten
from halka.layers import hooked, working_copy
from halka.layers.surgery import carry_hooks

_PLAIN = (bool, int, float, str, type(None))


@dataclass(frozen=True)
class Interface:
    """The call that a graph was captured for. It is plain data, from which a checkpoint captures again."""

    tensors: dict[str, dict[str, Any]]  # name -> shape, dtype, free dimensions
    constants: dict[str, Any]
    nested: dict[str, Any] = field(default_factory=dict)  # lists and dicts, with empty tensors in them

    @classmethod
    def of(cls, inputs: Inputs, free: dict[str, list[int]]) -> "Interface":
        tensors = {
            name: {"shape": list(x.shape), "dtype": str(x.dtype).removeprefix("torch."), "free": free[name]}
            for name, x in tensors_of(inputs).items()
        }
        others = {name: value for name, value in inputs.items() if name not in tensors}
        nested = {name: value for name, value in others.items() if tensors_of([value])}
        constants = {name: value for name, value in others.items() if name not in nested}
        for name, value in constants.items():
            if not isinstance(value, _PLAIN):
                raise ModelError(f"its argument '{name}' is a {type(value).__name__}, not a tensor")
        return cls(tensors, constants, map_tensors(nested, lambda name, _: torch.empty(0)))

    def example(self, device: torch.device) -> Inputs:
        ones = {
            name: torch.ones(spec["shape"], dtype=getattr(torch, spec["dtype"]), device=device)
            for name, spec in self.tensors.items()
        }
        inner = tensors_of(self.nested)
        return (
            {k: x for k, x in ones.items() if k not in inner}
            | with_tensors(self.nested, ones)
            | self.constants
        )


class _Interpreter(fx.Interpreter):
    hooks: HookRunner | None = None

    def run_node(self, node: fx.Node) -> Any:
        if self.hooks:
            self.hooks.run_before(node, self.env)
        value = self.module.through_edge(node.meta["address"], super().run_node(node))  # type: ignore[operator]
        if self.hooks:
            self.hooks.note(node, value)
        return value


class StaticModel(nn.Module):
    """Holds the original's modules and attributes under their own names, and is called like it.

    It has none of the original's other methods, and takes only the arguments that it was captured with.
    """

    def __init__(self, model: nn.Module, interface: Interface, marked: bool = False) -> None:
        """`model` is a working copy, and is used up. If `marked`, a user's hooks are run, and not traced."""
        super().__init__()
        inputs = interface.example(next(model.parameters()).device)
        with ExitStack() as stack:
            marks = stack.enter_context(marking(model)) if marked else []
            program = capture(model, inputs, {name: spec["free"] for name, spec in interface.tensors.items()})
        names = list(tensors_of(inputs))
        tables = ("_modules", "_parameters", "_buffers", "_non_persistent_buffers_set")
        vars(self).update({k: v for k, v in vars(model).items() if k in tables or k not in vars(self)})
        for method in ("forward", "save_pretrained"):
            vars(self).pop(method, None)
        if marked and "" in hooked(model):
            carry_hooks(model, self)
        parameters = [p.replace(annotation=p.empty) for p in signature_of(model).parameters.values()]
        self.original_signature = inspect.Signature(parameters)
        self.original_name = type(model).__name__
        self.call_interface = interface
        self.size_limits = dict(zip(names, size_limits(program), strict=True))
        self.size_guards = _Unchanging(Guards(program))
        self.module_marks = _Unchanging(marks)
        self.output_structure = _Unchanging(program.call_spec.out_spec)
        with quietly():
            self.captured_graph = unflatten(program, self, names, marks)
        self.copied_layers: dict[str, str] = {}
        self.folded_affine: list[str] = []  # the convolutions that took in the constant arithmetic after them
        self.edge_quantizers = nn.ModuleDict()  # by the address of the node whose output they round
        self.io_dtype: str | None = None  # of the exported file's inputs and outputs, if they are 8-bit
        self.stream_gains: list[dict[str, Any]] = []  # each channel's `gain`, at some nodes' `addresses`
        self.eval()

    def lift(self, fold: bool = True) -> "StaticModel":
        """Make the graph call its layers as modules, with each BatchNorm folded into the one before it."""
        self.copied_layers = lift_layers(self.captured_graph, self, fold, bool(self.module_marks.value))
        return self

    def fold_affine(self, only: Collection[str] | None = None) -> "StaticModel":
        """After `lift`: fold constant factors and offsets into the convolutions, or `only` those."""
        self.folded_affine = fold_affine(self.captured_graph, self, self.module_marks.value, only)
        return self

    def norms_after_layers(self) -> dict[str, str]:
        """The BatchNorm that alone reads each lifted layer's output, by their paths."""
        return {
            str(node.target): path
            for node in self.captured_graph.find_nodes(op="call_module")
            if (norm := batch_norm_after(node, self.get_submodule(str(node.target)))) is not None
            and (path := norm_path(norm))
        }

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        interpreter = _Interpreter(self, graph=self.captured_graph)
        interpreter.extra_traceback = False
        if watched := hooked(self):
            for node in self.captured_graph.find_nodes(op="call_module"):  # those run their own hooks
                watched.pop(str(node.target), None)
            gains = {address: each["gain"] for each in self.stream_gains for address in each["addresses"]}
            interpreter.hooks = HookRunner(self.module_marks.value, watched, gains)
        outputs = interpreter.run(*self._checked(bind(self, args, kwargs)))
        outputs = [self.through_edge(f"output:{index}", value) for index, value in enumerate(outputs)]
        return pytree.tree_unflatten(outputs, self.output_structure.value)

    def compute_in_float32(self) -> None:
        """Rewrite the graph's casts to half precision, which `.float()` does not reach."""

        def widened(value: Any) -> Any:
            return torch.float32 if value is torch.float16 or value is torch.bfloat16 else value

        for node in self.captured_graph.nodes:
            node.args, node.kwargs = (
                tuple(map(widened, node.args)),
                {k: widened(v) for k, v in node.kwargs.items()},
            )

    def through_edge(self, address: str, value: Any) -> Any:
        return self.edge_quantizers[address](value) if address in self.edge_quantizers else value

    def _checked(self, inputs: Inputs) -> list[Tensor]:
        """The graph's inputs. A call that the graph does not stand for is refused, not answered wrongly."""
        nested = {name: value for name, value in inputs.items() if name in self.call_interface.nested}
        inputs = {name: value for name, value in inputs.items() if name not in nested} | tensors_of(nested)
        expected = {name: p.default for name, p in self.original_signature.parameters.items()}
        expected |= self.call_interface.constants
        tensors = {name for name, value in inputs.items() if isinstance(value, Tensor)}
        odd = (tensors ^ set(self.size_limits)) or {
            name
            for name in (set(inputs) | set(self.call_interface.constants)) - tensors - {"use_cache"}
            if inputs.get(name, self._default(name)) != expected.get(name)
        }
        if odd:
            raise ModelError(
                f"This static model was calibrated on calls with {', '.join(self.size_limits)}, and this "
                f"call differs in: {', '.join(sorted(odd))}. Calibrate it on calls like this one."
            )
        for name, limits in self.size_limits.items():
            shape = inputs[name].shape
            if not torch.compiler.is_exporting() and not _within(shape, limits):
                sizes = [low if low == high else f"{low or 1}..{high or ''}" for low, high in limits]
                raise ModelError(
                    f"This static model takes '{name}' of shape [{', '.join(map(str, sizes))}], "
                    f"not {list(shape)}."
                )
        return [inputs[name] for name in self.size_limits]

    def takes(self, inputs: Inputs) -> bool:
        """Whether a call's sizes are within those that it does not refuse."""
        tensors = tensors_of(inputs)
        return all(_within(tensors[name].shape, limits) for name, limits in self.size_limits.items())

    def _default(self, name: str) -> Any:
        return getattr(self.original_signature.parameters.get(name), "default", None)


class _Unchanging:
    """Shared by copies instead of copied."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Unchanging":
        return self

    def __reduce__(self) -> Any:
        raise ModelError("A static model's graph cannot be pickled. Use halka.save.")


def _within(shape: torch.Size, limits: list[tuple[int, int | None]]) -> bool:
    return len(shape) == len(limits) and all(
        low <= size <= (size if high is None else high)
        for size, (low, high) in zip(shape, limits, strict=True)
    )


def to_static(
    model: nn.Module, calls: list[Inputs], any_size: bool = True, batch_alone: bool = False
) -> StaticModel:
    """Capture a copy of `model`, and check that the graph answers like it on `calls`.

    With `any_size`, the graph is for every size that the model takes, and is checked at others too. Without,
    it is for the sizes among `calls`, which is quicker. With `batch_alone`, only the batch may change.
    Raises ModelError, with a clause that says why.
    """
    calls = [without_cache(model, inputs) for inputs in calls]
    for name, value in calls[0].items() if any_size else ():
        if not isinstance(value, Tensor) and tensors_of([value]):  # a graph is for one length of it
            raise ModelError(f"its argument '{name}' is a {type(value).__name__}, not a tensor")
    shapes = probe_shapes(model, calls[0]) if any_size else varying_shapes(calls)
    if batch_alone:
        shapes = shapes.only(axis for axis in shapes.axes[:1] if axis.members[0][1] == 0)
    failures = []
    for attempt in shapes.fallbacks()[:2] if any_size else [shapes]:
        try:
            static = StaticModel(working_copy(model), Interface.of(attempt.example, attempt.free), any_size)
            trials = [trial for trial in attempt.trials() if accepts(model, trial)] if any_size else []
            doubtful = static.size_guards.value.trials(model, attempt, static.takes) if any_size else ()
            with torch.no_grad():
                for inputs in chain(calls, trials, doubtful):
                    if not same_outputs(call(static, inputs), call(model, inputs)):
                        raise ModelError("it takes another path for some inputs, or draws random numbers")
            return static
        except Exception as error:
            failures.append(error)
            if not any(len(x.shape) > 3 for x in tensors_of(attempt.example).values()):
                break  # images usually have one size, but sequences of one length would be of little use
    raise ModelError(
        str(failures[0]) if isinstance(failures[0], ModelError) else brief(failures[0])
    ) from failures[0]
