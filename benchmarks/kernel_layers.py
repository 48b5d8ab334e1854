"""Single layers, as whole calls of the modules that `halka.prune` and `halka.quantize` return."""

import tempfile
import warnings
from functools import partial
from pathlib import Path

import kernel_peaks
import torch
from onnxruntime import quantization
from runtimes import median_ms, onnx_runtime
from torch import nn

import halka

SHAPES = (768, 3072), (3072, 768)
TOKENS, SPARSITIES = (1, 16, 128, 1024), (0, 0.3, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95)
warnings.simplefilter("ignore")


def compressed(layer, structure, amount, **formats):
    small = halka.prune(layer, structure=structure, amount=amount) if amount else layer
    return halka.quantize(small, calibration="minmax", **formats) if formats else small


def in_onnx_runtime(layer, x):
    """Its quantizer's dynamic int8, at the settings that are fastest and do not saturate."""
    with tempfile.TemporaryDirectory() as scratch:
        plain, small = Path(scratch, "float.onnx"), Path(scratch, "int8.onnx")
        torch.onnx.export(layer, (x,), plain, input_names=["x"], dynamo=False, opset_version=17)
        quantization.quantize_dynamic(plain, small, per_channel=True, reduce_range=True)
        return partial(onnx_runtime(small), {"x": x.numpy()})


def in_torch_sparse(layer, x):
    weight, bias = layer[0].weight.to_sparse_csr(), layer[0].bias[:, None]
    return lambda: torch.addmm(bias, weight, x[0].T.contiguous()).T.contiguous()


timed = torch.no_grad()(median_ms)


def goals():
    torch.manual_seed(0)
    found, peaks = {}, {"fp32": kernel_peaks.arithmetic(False), "int8": kernel_peaks.arithmetic(True)}
    for inputs, outputs in SHAPES:
        layer, x = nn.Sequential(nn.Linear(inputs, outputs)).eval(), torch.randn(1, 128, inputs)
        ours = {
            "1x4 int8 80%": compressed(layer, "1x4", 0.8, activations="dynamic"),
            "fp32 90%": compressed(layer, "weights", 0.9),
            "dense int8": compressed(layer, None, 0, activations="dynamic"),
        }
        calls = {name: partial(model, x) for name, model in (ours | {"pytorch": layer}).items()}
        calls |= {
            "onnxruntime": in_onnx_runtime(layer, x),
            "torch.sparse": in_torch_sparse(ours["fp32 90%"], x),
        }
        ms = timed(calls | {f"peak {name}": call for name, (call, _) in peaks.items()})
        rates = {name: work / ms.pop(f"peak {name}") for name, (_, work) in peaks.items()}
        products = {"1x4 int8 80%": (0.2, "int8"), "fp32 90%": (0.1, "fp32"), "dense int8": (1, "int8")}
        shares = {
            n: kept * 128 * inputs * outputs / ms[n] / rates[kind] for n, (kept, kind) in products.items()
        }
        found[f"{inputs}→{outputs}"] = {
            "ms": ms,
            "share": shares,
            "peak": {n: r / 1e6 for n, r in rates.items()},
        }
    layer, x = nn.Sequential(nn.Linear(4096, 4096)).eval(), torch.randn(1, 1, 4096)
    ours = {f"{bits}-bit": compressed(layer, None, 0, weights=f"int{bits}") for bits in (4, 8)}
    readers = {name: kernel_peaks.reading(model[0].store.nbytes) for name, model in ours.items()}
    calls = {name: partial(model, x) for name, model in (ours | {"pytorch": layer}).items()}
    ms = timed(calls | {f"read {name}": call for name, (call, _) in readers.items()})
    reads = {name: ms.pop(f"read {name}") for name in ours}
    found["4096→4096"] = {
        "ms": ms,
        "share": {name: reads[name] / ms[name] for name in ours},
        "peak": {name: readers[name][1] / reads[name] / 1e6 for name in ours},
    }
    return found


def curves():
    """Speed as a multiple of PyTorch's dense float, for Linear(768, 3072)."""
    torch.manual_seed(0)
    layer, found = nn.Sequential(nn.Linear(768, 3072)).eval(), {}
    models = {f"fp32 {amount}": compressed(layer, "weights", amount) for amount in SPARSITIES[1:]}
    models |= {
        f"int8 {amount}": compressed(layer, "1x4", amount, activations="dynamic") for amount in SPARSITIES
    }
    models["2:4 0.5"] = halka.prune(layer, structure="2:4")
    for tokens in TOKENS:
        x = torch.randn(1, tokens, 768)
        ms = timed(
            {name: partial(model, x) for name, model in (models | {"pytorch": layer}).items()}, rounds=3
        )
        found[str(tokens)] = {name: ms["pytorch"] / ms[name] for name in models}
    return found
