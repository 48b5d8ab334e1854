"""model.h and model.c: the file as an array, and all else that firmware needs to run it and to check a board.

Of the user's names only ASCII letters and digits get through, and only into identifiers.
"""

import re
import textwrap
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import numpy as np

from halka.backends.litert.flatbuffer import BUILTINS
from halka.backends.litert.network import Network, Port
from halka.lifting.simplify import unused

HEADER, SOURCE = "model.h", "model.c"
_LONGEST_NAME = 40
_SPREADS = 128, 32, 8, 2  # of a made-up input's codes, around zero

Run = Callable[[Sequence[np.ndarray]], list[np.ndarray]]


def identifier(name: str, usual: str) -> str:
    words = "_".join(re.findall(r"[a-z0-9]+", name.lower()))[:_LONGEST_NAME].strip("_")
    return words if words[:1].isalpha() else f"{usual}_{words}".rstrip("_")


def prefix_for(title: str) -> str:
    """The last part of a model's name or path, without a suffix or a function."""
    last = re.split(r"[/\\]", title.rstrip("/\\"))[-1]
    return identifier(re.sub(r"(\.py|\.onnx)?(:.*)?$", "", last), "network")


def write_firmware(
    folder: Path, title: str, file: bytes, network: Network, arena: int | None, run: Run
) -> list[Path]:
    prefix, (inputs, outputs) = prefix_for(title), _made_up(network, run)
    ports = [*network.inputs, *network.outputs]
    names = [*_names(network.inputs, "input"), *_names(network.outputs, "output")]
    arrays = {f"int8_t {prefix}_test_{name}": x for name, x in zip(names, [*inputs, *outputs], strict=True)}
    model = f"unsigned char {prefix}_model[{len(file)}]"
    macro, methods = prefix.upper(), [BUILTINS[kind].method for kind in network.counts]
    calls = " && \\\n   ".join(f"(resolver).Add{method}() == kTfLiteOk" for method in methods)
    header = [
        "/* An int8 network for TensorFlow Lite Micro, written by halka. */",
        f"#ifndef {macro}_MODEL_H_\n#define {macro}_MODEL_H_\n\n#include <stdint.h>\n",
        f"#define {macro}_MODEL_BYTES {len(file)}\n",
        _comment(_ARENA if arena else _ESTIMATED_ARENA),
        f"#define {macro}_ARENA_BYTES {arena or network.estimated_arena() * 5 // 4}\n",
        _comment(f"For a tflite::MicroMutableOpResolver<{macro}_OPERATORS>. It is true if all were added."),
        f"#define {macro}_OPERATORS {len(methods)}",
        f"#define {macro}_ADD_OPERATORS(resolver) \\\n  ({calls})\n",
        _comment("A value is (code - ZERO_POINT) * SCALE. Round an input, and clamp it to -128 and 127."),
    ]
    for at, (name, port) in enumerate(zip(names, ports, strict=True)):
        index = at if at < len(inputs) else at - len(inputs)
        header += _port(f"{macro}_{name.upper()}", index, port)
    header += [
        '#ifdef __cplusplus\nextern "C" {\n#endif\n',
        f"extern const {model};\n",
        _comment(_TEST),
        *(f"extern const {name}[{x.size}];" for name, x in arrays.items()),
        "\n#ifdef __cplusplus\n}\n#endif\n\n#endif",
    ]
    source = [
        f'#include "{HEADER}"\n',
        "#ifdef __cplusplus\nalignas(16)\n#else\n_Alignas(16)\n#endif",
        _array(model, file),
        *(_array(f"{name}[{x.size}]", x.flatten().tolist()) for name, x in arrays.items()),
    ]
    for name, lines in ((HEADER, header), (SOURCE, source)):
        (folder / name).write_text("\n".join(lines).rstrip() + "\n", encoding="ascii")
    return [folder / HEADER, folder / SOURCE]


_ARENA = (
    "The least in which the interpreter opens the model, if the arena is aligned to 16 bytes. It was "
    "measured with the reference kernels and 64-bit pointers. CMSIS-NN's kernels may need more: "
    "ask arena_used_bytes() on the board."
)
_ESTIMATED_ARENA = (
    "An estimate with a margin, for the reference kernels: the interpreter was not at hand. CMSIS-NN's "
    "may need more. Align the arena to 16 bytes, and ask arena_used_bytes() on the board."
)
_TEST = (
    "Made-up input, and the output that the reference kernels give for it. Other kernels may round a few "
    "codes away. A linker that drops unused sections leaves these out of firmware that does not read them."
)


def _names(ports: list[Port], side: str) -> list[str]:
    if len(ports) == 1:
        return [side]
    taken = set[str]()
    own = (identifier(port.name.removeprefix(side), "no") for port in ports)
    return [f"{side}_{unused(name.removeprefix('no_'), taken)}" for name in own]


def _port(macro: str, index: int, port: Port) -> list[str]:
    assert port.array.grid is not None
    scale, zero_point = port.array.grid
    return [
        f"#define {macro}_INDEX {index}",
        f"#define {macro}_SHAPE {{{', '.join(map(str, port.array.shape))}}}"
        + " /* channels last */" * port.channels_last,
        f"#define {macro}_BYTES {port.array.size}",
        f"#define {macro}_SCALE {scale:.8e}f",
        f"#define {macro}_ZERO_POINT ({zero_point})\n",
    ]


def _made_up(network: Network, run: Run) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """The noise whose outputs have the most different codes. Saturated ones would hide a faulty board."""
    tried, generator = [], np.random.default_rng(0)
    for spread in _SPREADS:
        inputs = []
        for array in (port.array for port in network.inputs):
            assert array.grid is not None
            codes = array.grid.zero_point + generator.integers(-spread, spread + 1, array.shape)
            inputs.append(codes.clip(-128, 127).astype(np.int8))
        tried.append((inputs, run(inputs)))
    return max(tried, key=lambda pair: sum(len(np.setdiff1d(x, [-128, 127])) for x in pair[1]))


def _comment(text: str) -> str:
    return textwrap.fill(f"{text} */", 100, initial_indent="/* ", subsequent_indent=" * ")


def _array(declaration: str, values: Iterable[int]) -> str:
    numbers = [f"{value}," for value in values]
    rows = (f"  {''.join(numbers[at : at + 24])}\n" for at in range(0, len(numbers), 24))
    return f"const {declaration} = {{\n{''.join(rows)}}};\n"
