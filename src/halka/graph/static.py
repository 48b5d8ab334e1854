"""A model that runs its captured graph, so that quantizers can sit between its operators."""

import inspect
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.utils import _pytree as pytree

from halka.errors import ModelError, brief
from halka.graph.axes import accepts, probe_shapes, varying_shapes
from halka.graph.calls import Inputs, bind, call, same_outputs, signature_of, tensors_of, without_cache
from halka.graph.capture import capture, quietly, size_limits
from halka.graph.lift import batch_norm_after, lift_layers, unflatten
from halka.graph.rules import arguments
from halka.layers import working_copy

_PLAIN = (bool, int, float, str, type(None))


@dataclass(frozen=True)
class Interface:
    """The call that a graph was captured for. It is plain data, from which a checkpoint captures again."""

    tensors: dict[str, dict[str, Any]]  # name -> shape, dtype, free dimensions
    constants: dict[str, Any]

    @classmethod
    def of(cls, inputs: Inputs, free: dict[str, list[int]]) -> "Interface":
        tensors = {
            name: {"shape": list(x.shape), "dtype": str(x.dtype).removeprefix("torch."), "free": free[name]}
            for name, x in inputs.items()
            if isinstance(x, Tensor)
        }
        constants = {name: value for name, value in inputs.items() if name not in tensors}
        for name, value in constants.items():
            if not isinstance(value, _PLAIN):
                raise ModelError(f"its argument '{name}' is a {type(value).__name__}, not a tensor")
        return cls(tensors, constants)

    def example(self, device: torch.device) -> Inputs:
        return {
            name: torch.ones(spec["shape"], dtype=getattr(torch, spec["dtype"]), device=device)
            for name, spec in self.tensors.items()
        } | self.constants


class _Interpreter(fx.Interpreter):
    def run_node(self, node: fx.Node) -> Any:
        return self.module.through_edge(node.meta["address"], super().run_node(node))  # type: ignore[operator]


class StaticModel(nn.Module):
    """Holds the original's modules and attributes under their own names, and is called like it.

    It has none of the original's other methods, and takes only the arguments that it was captured with.
    """

    def __init__(self, model: nn.Module, interface: Interface) -> None:
        """`model` is a working copy, and is used up."""
        super().__init__()
        inputs = interface.example(next(model.parameters()).device)
        program = capture(model, inputs, {name: spec["free"] for name, spec in interface.tensors.items()})
        tables = ("_modules", "_parameters", "_buffers", "_non_persistent_buffers_set")
        vars(self).update({k: v for k, v in vars(model).items() if k in tables or k not in vars(self)})
        vars(self).pop("forward", None)
        parameters = [p.replace(annotation=p.empty) for p in signature_of(model).parameters.values()]
        self.original_signature = inspect.Signature(parameters)
        self.original_name = type(model).__name__
        self.call_interface = interface
        self.size_limits = dict(zip(interface.tensors, size_limits(program), strict=True))
        self.output_structure = _Unchanging(program.call_spec.out_spec)
        with quietly():
            self.captured_graph = unflatten(program, self, list(interface.tensors))
        self.copied_layers: dict[str, str] = {}
        self.edge_quantizers = nn.ModuleDict()  # by the address of the node whose output they round
        self.io_dtype: str | None = None  # of the exported file's inputs and outputs, if they are 8-bit
        self.eval()

    def lift(self, fold: bool = True) -> "StaticModel":
        """Make the graph call its layers as modules, with each BatchNorm folded into the one before it."""
        self.copied_layers = lift_layers(self.captured_graph, self, fold)
        return self

    def norms_after_layers(self) -> dict[str, str]:
        """The BatchNorm that alone reads each lifted layer's output, by their paths."""
        return {
            str(node.target): path
            for node in self.captured_graph.find_nodes(op="call_module")
            if (norm := batch_norm_after(node, self.get_submodule(str(node.target)))) is not None
            and (path := str(arguments(norm)["running_mean"].target).rpartition(".")[0])
        }

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        interpreter = _Interpreter(self, graph=self.captured_graph)
        interpreter.extra_traceback = False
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


def to_static(model: nn.Module, calls: list[Inputs], any_size: bool = True) -> StaticModel:
    """Capture a copy of `model`, and check that the graph answers like it on `calls`.

    With `any_size`, the graph is for every size that the model takes, and is checked at others too. Without,
    it is for the sizes among `calls`, which is quicker. Raises ModelError, with a clause that says why.
    """
    calls = [without_cache(model, inputs) for inputs in calls]
    shapes = probe_shapes(model, calls[0]) if any_size else varying_shapes(calls)
    failures = []
    for attempt in shapes.fallbacks()[:2] if any_size else [shapes]:
        try:
            static = StaticModel(working_copy(model), Interface.of(attempt.example, attempt.free))
            trials = [trial for trial in attempt.trials() if accepts(model, trial)] if any_size else []
            with torch.no_grad():
                for inputs in (*calls, *trials):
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
