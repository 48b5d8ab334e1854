"""A device that is not the CPU, on a machine that has none.

Its tensors compute on the CPU. As on a GPU, an operation refuses to mix them with the CPU's, to draw them
from the CPU's generator, or to give them to NumPy.
"""

from contextlib import contextmanager

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

_setup_privateuseone_for_python_backend("pretend")
DEVICE, aten = torch.device("pretend", 0), torch.ops.aten
_MAY_CROSS = {aten._to_copy, aten.to, aten.copy_, aten._has_compatible_shallow_copy_type}
_TAKE_INDICES = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}


class Elsewhere(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        layout = {
            "strides": values.stride(),
            "storage_offset": values.storage_offset(),
            "dtype": values.dtype,
        }
        made = cls._make_wrapper_subclass(cls, values.shape, device=DEVICE, **layout)
        made.values_on_cpu = values
        return made

    def tolist(self):
        return self.values_on_cpu.tolist()

    def data_ptr(self):
        return self.values_on_cpu.data_ptr()

    def untyped_storage(self):
        return self.values_on_cpu.untyped_storage()

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        return _run(operator, args, kwargs or {})


class _Operators(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        return _run(operator, args, kwargs or {})


class _Lists(TorchFunctionMode):
    """A tensor that is made of Python's numbers passes by the dispatcher."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if function is torch.Tensor.new_tensor:
            return torch.tensor(args[1], dtype=args[0].dtype).to(args[0].device)
        if function in (torch.tensor, torch.as_tensor) and (device := kwargs.pop("device", None)) is not None:
            return function(*args, **kwargs).to(device)
        return function(*args, **kwargs)


@contextmanager
def pretending():
    with _Lists(), _Operators():
        yield


def _run(operator, args, kwargs):
    leaves = tree_leaves((args, kwargs))
    theirs = {id(x.values_on_cpu): x for x in leaves if isinstance(x, Elsewhere)}
    ours = [x for x in leaves if type(x) in (torch.Tensor, torch.nn.Parameter) and x.ndim and not x.is_meta]
    indexed = operator.overloadpacket in _TAKE_INDICES and isinstance(args[0], Elsewhere)
    if theirs and ours and operator.overloadpacket not in _MAY_CROSS and not indexed:
        raise AssertionError(f"{operator} got tensors on two devices")
    asked = next((x for x in leaves if isinstance(x, torch.device)), None)
    there = asked.type == DEVICE.type if asked else bool(theirs)
    if there and kwargs.get("generator") is not None:
        raise AssertionError(f"{operator} got the CPU's generator")

    def on_cpu(x):
        if isinstance(x, torch.device) and x.type == DEVICE.type:
            return torch.device("cpu")
        return x.values_on_cpu if isinstance(x, Elsewhere) else x

    def back(x):
        if not isinstance(x, torch.Tensor) or (operator.overloadpacket is aten.copy_ and id(x) not in theirs):
            return x
        return theirs[id(x)] if id(x) in theirs else Elsewhere(x) if there else x

    return tree_map(back, operator(*tree_map(on_cpu, args), **tree_map(on_cpu, kwargs)))
