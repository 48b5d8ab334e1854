"""One description of each instruction set. The kernels are written once, against these."""

import os
import platform
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from halka.errors import HalkaError, brief, how_to_install


@dataclass(frozen=True)
class Isa:
    """Attributes:
    features: LLVM's names for what the processor must have.
    lanes: of 32 bits in a vector.
    dot, permute: how `emit.instructions` does them.
    signed_inputs: whether the dot product takes its activations as signed bytes, and not unsigned.
    """

    name: str
    features: tuple[str, ...]
    lanes: int
    registers: int
    dot: str
    permute: str
    signed_inputs: bool = False

    @property
    def tile(self) -> int:
        """The outputs that the dense kernel computes at once."""
        return self.lanes * self.registers // 8

    def exact_dot(self, wide: bool) -> str:
        """`wide` says that some weights are beyond ±64."""
        return "split pairs" if wide and self.dot == "pairs" else self.dot


_CPU_INFO = Path("/proc/cpuinfo")
_AVX2 = "avx2", "fma", "f16c", "bmi2", "popcnt"
_AVX512 = *_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl"

# The best first.
ISAS = {
    isa.name: isa
    for isa in (
        Isa("avx512-vnni", (*_AVX512, "avx512vnni"), 16, 32, "vnni", "vpermps"),
        Isa("avx512", _AVX512, 16, 32, "pairs", "vpermps"),
        Isa("avx-vnni", (*_AVX2, "avxvnni"), 8, 16, "vnni", "vpermps"),
        Isa("avx2", _AVX2, 8, 16, "pairs", "vpermps"),
        Isa("neon", ("neon", "dotprod"), 4, 32, "sdot", "tbl", signed_inputs=True),
    )
}


def runnable() -> list[Isa]:
    """Those that this processor has. It needs Numba, whose settings can hide features."""
    from numba.core.codegen import get_host_cpu_features

    features = set(get_host_cpu_features().split(","))
    if (platform.system(), platform.machine()) == ("Darwin", "arm64"):  # LLVM lists none there
        features |= {"+neon", "+dotprod"}
    elif "+neon" in features:  # on Linux, LLVM does not look for the dot product
        with suppress(OSError):
            features |= {"+dotprod"} if "asimddp" in _CPU_INFO.read_text(encoding="utf-8").split() else set()
    return [isa for isa in ISAS.values() if all(f"+{name}" in features for name in isa.features)]


def choose() -> Isa | str:
    """The one that $HALKA_ISA names, or the best; or why there is none. "reference" asks for none."""
    if (name := os.environ.get("HALKA_ISA", "")) == "reference":
        return "HALKA_ISA asks for it"
    try:
        found = {isa.name: isa for isa in runnable()}
    except ModuleNotFoundError:
        return f"Numba is not installed. It comes with halka's 'kernels' extra. {how_to_install('kernels')}"
    except (ImportError, OSError) as error:  # as when LLVM lacks a DLL, or the system allows no JIT
        return f"Numba does not load ({brief(error)})"
    if name and name not in found:
        raise HalkaError(
            f"HALKA_ISA is '{name}', and this processor runs {', '.join([*found, 'reference'])}."
        )
    return (
        found[name or next(iter(found))] if found else "the processor has neither AVX2 nor NEON's dot product"
    )
