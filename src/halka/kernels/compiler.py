"""From a kernel's IR to machine code, which is kept on disk, and running that on PyTorch's own threads."""

import ctypes
import hashlib
import os
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

from halka.errors import HalkaError
from halka.files import cache_folder, staged_file
from halka.kernels.isa import Isa

_Function = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p)
_DIGEST = hashlib.sha256().digest_size

lock = threading.RLock()  # over compiling and packing
_kernels: dict[tuple[Any, ...], "Kernel"] = {}
_forked = False


def _after_fork() -> None:
    global _forked
    _forked = True
    lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=_after_fork)


@cache
def _parallel_for() -> Callable[..., int] | None:
    """PyTorch's, from its stable C interface, which has it since 2.10."""
    name = {"win32": "torch_cpu.dll", "darwin": "libtorch_cpu.dylib"}.get(sys.platform, "libtorch_cpu.so")
    for place in (Path(torch.__file__).with_name("lib") / name, name):
        with suppress(OSError, AttributeError):
            function = ctypes.CDLL(str(place)).torch_parallel_for
            function.argtypes = *[ctypes.c_int64] * 3, ctypes.c_void_p, ctypes.c_void_p
            return function
    return None


def threads() -> int:
    """PyTorch's. After a fork that is first set to 1, or OpenMP would wait for threads that are not there."""
    global _forked
    if _forked:
        _forked = False
        torch.set_num_threads(1)
    return 1 if _parallel_for() is None else torch.get_num_threads()


class Kernel:
    def __init__(self, machine_code: bytes, names: tuple[str, ...], isa: Isa) -> None:
        import llvmlite.binding as llvm

        self._engine = llvm.create_mcjit_compiler(
            llvm.parse_assembly(""), _machine(isa, llvm.get_process_triple())
        )
        self._engine.add_object_file(llvm.ObjectFileRef.from_data(machine_code))
        self._engine.finalize_object()
        self._address = self._engine.get_function_address("kernel")
        self._function, self._names = _Function(self._address), names

    def bind(self, tasks: int, threads: int, /, *varying: str, **fixed: int) -> Callable[..., int]:
        """A function of the `varying` arguments, which does the tasks and returns the first argument's place.

        Arguments that are not named are zero. Calls share no memory, and hold no lock.
        """
        block = ctypes.c_int64 * len(self._names)
        template, places = (
            block(*(fixed.get(name, 0) for name in self._names)),
            [self._names.index(n) for n in varying],
        )
        parallel = _parallel_for() if min(tasks, threads) > 1 else None
        grain = -(-tasks // threads) if threads < torch.get_num_threads() else 1

        def run(*values: int) -> int:
            arguments = block.from_buffer_copy(template)
            for place, value in zip(places, values, strict=True):
                arguments[place] = value
            if parallel is None:
                self._function(0, tasks, arguments)
            elif parallel(0, tasks, grain, self._address, arguments):
                raise HalkaError("PyTorch could not run a kernel on its threads.")
            return arguments[0]

        return run


def kernel(writer: str, isa: Isa, *variant: Any) -> Kernel:
    """`writer` is a function in `emit`, as "module.function", and `variant` its other arguments."""
    if (key := (writer, isa, *variant)) not in _kernels:
        with lock:
            if key not in _kernels:  # another thread may have just compiled it
                _kernels[key] = compiled(*_written(writer, isa, *variant), isa)
    return _kernels[key]


def compiled(text: str, names: tuple[str, ...], isa: Isa) -> Kernel:
    return Kernel(_machine_code(text, isa), names, isa)


def _written(writer: str, isa: Isa, *variant: Any) -> tuple[str, tuple[str, ...]]:
    module, name = writer.split(".")
    code, names = getattr(import_module(f"halka.kernels.emit.{module}"), name)(isa, *variant)
    return code.finish(), names


def _machine(isa: Isa, triple: str) -> Any:
    import llvmlite.binding as llvm

    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    features = ",".join(f"+{name}" for name in isa.features)
    return llvm.Target.from_triple(triple).create_target_machine(features=features, opt=3, jit=True)


def _optimized(text: str, machine: Any) -> Any:
    import llvmlite.binding as llvm

    module = llvm.parse_assembly(text)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    options = llvm.create_pipeline_tuning_options(speed_level=1)  # the loops are as they should be already
    options.loop_vectorization = options.slp_vectorization = options.loop_unrolling = False
    builder = llvm.create_pass_builder(machine, options)
    builder.getModulePassManager().run(module, builder)
    return module


def _machine_code(text: str, isa: Isa) -> bytes:
    """A cached file begins with the digest of its code, so a damaged one is compiled again and never run."""
    import llvmlite.binding as llvm

    triple = llvm.get_process_triple()
    key = hashlib.sha256(repr((text, isa, triple, llvm.llvm_version_info)).encode()).hexdigest()
    path = cache_folder() / "kernels" / f"{key[:32]}.bin"
    with suppress(OSError):
        stored = path.read_bytes()
        if stored[:_DIGEST] == hashlib.sha256(stored[_DIGEST:]).digest():
            return stored[_DIGEST:]
    machine = _machine(isa, triple)
    code = machine.emit_object(_optimized(text, machine))
    with suppress(HalkaError, OSError), staged_file(path) as scratch:  # a cache that can't be written is none
        scratch.write_bytes(hashlib.sha256(code).digest() + code)
    return code
