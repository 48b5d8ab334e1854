"""Writing a kernel's IR with Python's operators. Addresses are 64-bit integers, and offsets count bytes."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

from llvmlite import ir
from numba.core import cgutils

I8, I16, I32, I64, F16, F32 = *map(ir.IntType, (8, 16, 32, 64)), ir.HalfType(), ir.FloatType()
VOID = ir.VoidType()


def vector(kind: ir.Type, lanes: int) -> ir.VectorType:
    return ir.VectorType(kind, lanes)


def _element(kind: Any) -> ir.Type:
    return kind.element if isinstance(kind, ir.VectorType) else kind


def _operator(on_integers: str, on_floats: str = "") -> Any:
    def apply(self: "Value", other: "Value | float") -> "Value":
        method = getattr(self.code.builder, on_floats if self.is_float else on_integers)
        return Value(self.code, method(self.ir, self.like(other).ir))

    return apply


class Value:
    """A number or a vector. Numbers beside a vector are spread over it. Integers are signed but for `>>`."""

    def __init__(self, code: "Code", value: Any) -> None:
        self.code, self.ir, self.type = code, value, value.type

    __add__ = __radd__ = _operator("add", "fadd")
    __mul__ = __rmul__ = _operator("mul", "fmul")
    __sub__, __truediv__ = _operator("sub", "fsub"), _operator("", "fdiv")
    __floordiv__, __mod__ = _operator("sdiv"), _operator("srem")
    __and__, __or__ = _operator("and_"), _operator("or_")
    __lshift__, __rshift__, signed_shift = _operator("shl"), _operator("lshr"), _operator("ashr")

    @property
    def is_float(self) -> bool:
        return not isinstance(_element(self.type), ir.IntType)

    @property
    def lanes(self) -> int:
        return getattr(self.type, "count", 1)

    def like(self, other: "Value | float") -> "Value":
        if not isinstance(other, Value):
            return self.code.constant(other, self.type)
        return other.spread(self.lanes) if other.lanes < self.lanes else other

    def compare(self, how: str, other: "Value | float") -> "Value":
        """False for NaN, except with "!="."""
        builder = self.code.builder
        floats = builder.fcmp_unordered if how == "!=" else builder.fcmp_ordered
        return Value(
            self.code, (floats if self.is_float else builder.icmp_signed)(how, self.ir, self.like(other).ir)
        )

    def choose(self, then: "Value", otherwise: "Value | float") -> "Value":
        return Value(self.code, self.code.builder.select(self.ir, then.ir, then.like(otherwise).ir))

    def at_most(self, other: "Value | float") -> "Value":
        return self.compare("<", other).choose(self, other)

    def at_least(self, other: "Value | float") -> "Value":
        return self.compare(">", other).choose(self, other)

    def to(self, kind: ir.Type, signed: bool = True) -> "Value":
        """Each lane's value in another type."""
        builder, own, floats = self.code.builder, _element(self.type), not isinstance(kind, ir.IntType)
        if own == kind:
            return self
        if self.is_float:
            cast = builder.fpext if floats else builder.fptosi
        elif floats:
            cast = builder.sitofp
        else:
            cast = builder.trunc if kind.width < own.width else builder.sext if signed else builder.zext
        return Value(self.code, cast(self.ir, vector(kind, self.lanes) if self.lanes > 1 else kind))

    def view(self, kind: ir.Type) -> "Value":
        return Value(self.code, self.code.builder.bitcast(self.ir, kind))

    def spread(self, lanes: int) -> "Value":
        first = self.code.builder.insert_element(ir.Constant(vector(self.type, lanes), None), self.ir, I32(0))
        return Value(self.code, first).shuffle([0] * lanes)

    def shuffle(self, places: Sequence[int], other: "Value | None" = None) -> "Value":
        """Places beyond this vector's lanes are in `other`."""
        order = ir.Constant(vector(I32, len(places)), list(places))
        return Value(self.code, self.code.builder.shuffle_vector(self.ir, (other or self).ir, order))

    def intrinsic(self, name: str, *others: "Value", kind: ir.Type | None = None) -> "Value":
        """One of LLVM's that is named after this value's type."""
        return self.code.call(f"llvm.{name}.{suffix(self.type)}", kind or self.type, self, *others)

    def fma(self, factor: "Value", addend: "Value") -> "Value":
        return self.intrinsic("fma", self.like(factor), self.like(addend))


def suffix(kind: Any) -> str:
    name = {F32: "f32", F16: "f16"}.get(_element(kind)) or str(_element(kind))
    return f"v{kind.count}{name}" if isinstance(kind, ir.VectorType) else name


class Variable:
    """LLVM keeps it in a register."""

    def __init__(self, first: Value) -> None:
        self._code, self._slot = first.code, cgutils.alloca_once(first.code.builder, first.type)
        self.value = first

    @property
    def value(self) -> Value:
        return Value(self._code, self._code.builder.load(self._slot))

    @value.setter
    def value(self, new: Value) -> None:
        self._code.builder.store(new.ir, self._slot)


class Code:
    """A function `kernel(begin, end, arguments)`, which does those tasks. Arguments are 64-bit integers."""

    def __init__(self, isa: Any, names: Sequence[str]) -> None:
        self.isa, self.lanes, self.module = isa, isa.lanes, ir.Module()
        self.floats, self.integers = vector(F32, self.lanes), vector(I32, self.lanes)
        function = ir.Function(self.module, ir.FunctionType(VOID, [I64] * 3), "kernel")
        function.attributes.add("nounwind")
        self.builder = ir.IRBuilder(function.append_basic_block())
        self.begin, self.end, self.block = (Value(self, each) for each in function.args)
        self.given = SimpleNamespace(
            **{name: self.load(I64, self.block + 8 * n) for n, name in enumerate(names)}
        )
        self._allocated: list[Value] = []

    def finish(self) -> str:
        for memory in self._allocated:
            self.call("free", VOID, memory)
        self.builder.ret_void()
        return str(self.module)

    def constant(self, value: float | Sequence[float], kind: ir.Type = I64) -> Value:
        spread = isinstance(kind, ir.VectorType) and not isinstance(value, Sequence)
        return Value(self, ir.Constant(kind, [value] * kind.count if spread else value))

    def table(self, name: str, values: Sequence[int]) -> Value:
        """The address of constant bytes."""
        if name not in self.module.globals:
            kind = ir.ArrayType(I8, len(values))
            held = ir.GlobalVariable(self.module, kind, name)
            held.initializer, held.global_constant, held.linkage = kind(bytearray(values)), True, "internal"
            held.align = 64
        return Value(self, self.builder.ptrtoint(self.module.globals[name], I64))

    def scratch(self, size: Value | int) -> Value:
        """The address of so many bytes, on a cache line's edge, for as long as the call lasts."""
        memory = self.call("malloc", I8.as_pointer(), self.constant(64) + size)
        self._allocated.append(memory)
        return (Value(self, self.builder.ptrtoint(memory.ir, I64)) + 63) & -64

    def call(self, name: str, kind: ir.Type, *arguments: Value) -> Value:
        signature = ir.FunctionType(kind, [each.type for each in arguments])
        function = cgutils.get_or_insert_function(self.module, signature, name)
        return Value(self, self.builder.call(function, [each.ir for each in arguments]))

    def pointer(self, kind: ir.Type, address: Value) -> Value:
        return Value(self, self.builder.inttoptr(address.ir, kind.as_pointer()))

    def load(self, kind: ir.Type, address: Value, mask: Value | None = None) -> Value:
        """Lanes outside `mask` are zero, and their memory is not touched."""
        pointer = self.pointer(kind, address)
        if mask is None:
            return Value(self, self.builder.load(pointer.ir, align=1))
        name = f"llvm.masked.load.{suffix(kind)}.p0"
        return self.call(name, kind, pointer, self.constant(1, I32), mask, self.constant(0, kind))

    def store(self, value: Value, address: Value, mask: Value | None = None) -> None:
        pointer = self.pointer(value.type, address)
        if mask is None:
            self.builder.store(value.ir, pointer.ir, align=1)
        else:
            self.call(
                f"llvm.masked.store.{suffix(value.type)}.p0",
                VOID,
                value,
                pointer,
                self.constant(1, I32),
                mask,
            )

    def first(self, count: Value, lanes: int | None = None) -> Value:
        """A mask of the first `count` lanes."""
        lanes = lanes or self.lanes
        return self.constant(list(range(lanes)), vector(I32, lanes)).compare("<", count.to(I32))

    @contextmanager
    def loop(self, start: Value | int, stop: Value | int, step: Value | int = 1) -> Iterator[Value]:
        bounds = (self.begin.like(each).ir for each in (start, stop, step))
        with cgutils.for_range_slice(self.builder, *bounds) as (index, _):
            yield Value(self, index)

    def when(self, condition: Value) -> Any:
        return self.builder.if_then(condition.ir)

    def masks(self, count: Value, lanes: int | None = None) -> Iterator[Value | None]:
        """Write a loop's body twice: with no mask for when `count` fills the lanes, and with one."""
        with self.builder.if_else(count.compare(">=", lanes or self.lanes).ir, likely=True) as (whole, part):
            with whole:
                yield None
            with part:
                yield self.first(count, lanes)


def transposed(rows: Sequence[Value]) -> list[Value]:
    """A square of vectors, by swapping ever smaller blocks across the diagonal."""
    rows, count = list(rows), len(rows)
    size = count // 2
    while size:
        for i in (i for i in range(count) if not i & size):
            upper, lower = rows[i], rows[i + size]
            rows[i] = upper.shuffle([count + j - size if j & size else j for j in range(count)], lower)
            rows[i + size] = upper.shuffle([count + j if j & size else j + size for j in range(count)], lower)
        size //= 2
    return rows
