"""A .tflite file as a user without halka runs and reads it."""

import platform

import numpy as np
import pytest
import torch

if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
    pytest.skip("the Micro interpreter is built for x86-64 Linux alone", allow_module_level=True)

from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter
from tflite_micro import runtime


def in_micro(path, *inputs, arena=2**21):
    """Floats in the file's own layout, with a batch. Returns every output's floats."""
    interpreter, count = (
        runtime.Interpreter.from_file(str(path), arena_size=arena),
        len(graph_of(path).outputs),
    )
    rows = []
    for sample in zip(*inputs, strict=True):
        for index, x in enumerate(sample):
            interpreter.set_input(_codes(x[None].numpy(), interpreter.get_input_details(index)), index)
        interpreter.invoke()
        rows.append(
            [_floats(interpreter.get_output(i), interpreter.get_output_details(i)) for i in range(count)]
        )
    return [torch.tensor(np.concatenate(each)) for each in zip(*rows, strict=True)]


def in_litert(path, x):
    (interpreter := Interpreter(str(path))).allocate_tensors()
    [given], [result], rows = interpreter.get_input_details(), interpreter.get_output_details(), []
    for sample in x.split(1):
        interpreter.set_tensor(given["index"], _codes(sample.numpy(), given))
        interpreter.invoke()
        rows.append(_floats(interpreter.get_tensor(result["index"]), result))
    return torch.tensor(np.concatenate(rows))


def _grid(details):
    return (details["quantization_parameters"][key][0] for key in ("scales", "zero_points"))


def _codes(x, details):
    scale, zero_point = _grid(details)
    return np.ascontiguousarray((np.rint(x / scale) + zero_point).clip(-128, 127), np.int8)


def _floats(codes, details):
    scale, zero_point = _grid(details)
    return ((codes.astype(np.float32) - zero_point) * scale).astype(np.float32)


def model_of(path):
    return schema.ModelT.InitFromPackedBuf(path.read_bytes())


def graph_of(path):
    return model_of(path).subgraphs[0]


def operators_of(path):
    model, names = model_of(path), {code: name for name, code in vars(schema.BuiltinOperator).items()}
    return [names[model.operatorCodes[x.opcodeIndex].builtinCode] for x in model.subgraphs[0].operators]
