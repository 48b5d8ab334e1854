"""The backend for compressed-tensors."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from halka.backends.backend import Backend, ExportInfo, ExportOptions
from halka.backends.compressed_tensors.runner import UNTIMED, TransformersRunner, Unwritten
from halka.backends.compressed_tensors.target import TARGET
from halka.backends.compressed_tensors.write import EXTRA, fused_with, settings_of, tensors_of
from halka.backends.runner import Runner
from halka.calibration import Batch, to_batch
from halka.calibration.windows import predictions, windows_of
from halka.decoders import Decoder, Streamed
from halka.errors import ExportError, ModelError, require
from halka.layers.experts import expert_places
from halka.memory import total_bytes
from halka.models.hub import write_json
from halka.models.stored_keys import stored_keys
from halka.quantization.decoder.footprint import Footprint
from halka.tasks import Task
from halka.text import size_text

# Without it vLLM would load every safetensors file in the folder, and so halka's checkpoint too.
INDEX = f"{TARGET.file_name}.index.json"
_USAGE = """vllm serve .

# or in Python, with the packages transformers and compressed-tensors
from transformers import AutoModelForCausalLM
model = AutoModelForCausalLM.from_pretrained(".")
"""
_CHECKED_TOKENS = 64
_HARMLESS_KL = 0.03  # beyond it, float16 is tried
_LARGEST_KL = (
    0.5  # 16 bits and rounded activations explain far less. The weights themselves are checked exactly
)


class CompressedTensorsBackend(Backend):
    target, usage, program, predicts_time, standalone = TARGET, _USAGE, True, False, False

    @property
    def label(self) -> str:
        return f"transformers {version('transformers')}"

    @property
    def versions(self) -> dict[str, str]:
        return {name: version(name) for name in ("transformers", EXTRA)}

    @property
    def handicap(self) -> str:
        return UNTIMED

    def start(self, threads: int) -> int:
        require("compressed_tensors", EXTRA)
        return threads

    def accept(self, task: Task) -> None:
        decoder, places = Decoder(task.model), expert_places(task.model)
        if any(type(module).__name__ == "Conv1D" for module in task.model.modules()):
            raise ModelError(
                f"compressed-tensors holds linear layers, and a {type(task.model).__name__} has Conv1D "
                "in their place. Use the target gguf or onnx."
            )
        if places.keys() - stored_keys(task.model).keys():
            raise ModelError(
                f"transformers saves the experts of a {type(task.model).__name__} as one tensor, which "
                "compressed-tensors cannot hold. Use the target gguf."
            )
        with torch.no_grad():
            called = {name for group in Streamed(decoder).dissected(0).groups for name in group}
        first = decoder.in_block(0)
        if direct := [
            x
            for x in decoder.layers
            if x.startswith(first) and "*" not in x and x.removeprefix(first) not in called
        ]:
            raise ModelError(
                f"A {type(task.model).__name__} reads the weight of {direct[0]} without calling the layer, "
                "which compressed-tensors cannot serve. Use the target gguf or onnx."
            )
        if (needed := torch.bfloat16.itemsize * decoder.parameters) > total_bytes():
            raise ModelError(
                f"The file is checked in transformers, which needs {size_text(needed)} of memory for this "
                f"model, and this machine has {size_text(total_bytes())}."
            )

    def footprints(self, decoder: Decoder) -> list[Footprint]:
        firsts: dict[str, str] = {}
        leaders = {name: firsts.setdefault(fused_with(name), name) for name in decoder.matrices}
        return [replace(Footprint.of_module(decoder), leaders={k: x for k, x in leaders.items() if k != x})]

    def write(self, model: nn.Module, path: Path, example: Any, options: ExportOptions) -> ExportInfo:
        """`error` is that of transformers' log-probabilities, beside the same weights' in float32."""
        decoder, original = Decoder(model, options.device), options.original
        assert original is not None
        [window, *_] = windows_of([to_batch(model, example, options.forward)], decoder, _CHECKED_TOKENS)
        with torch.no_grad():
            [exact] = predictions(Streamed(decoder), [window])

        def written(dtype: torch.dtype) -> tuple[float, float]:
            _write_files(decoder, stored_keys(original), path, dtype)
            runner = TransformersRunner(path, options.threads)
            runner.device = decoder.device
            _check_weights(runner, decoder, dtype)
            return _differences(runner.logits(window), exact)

        kl, error = _in_the_better_type(written)
        if not kl <= _LARGEST_KL:
            raise ExportError(
                "transformers does not compute what the model does, in bfloat16 or in float16: the KL "
                f"divergence of its predictions is {kl:.3g}. If the recipe rounds activations, one that does "
                "not, such as int8-weights, may work. Otherwise use the target gguf or onnx."
            )
        return ExportInfo([path], error, [], {})

    def export_reference(
        self, task: Task, model: nn.Module, folder: Path, example: Batch, options: ExportOptions
    ) -> Callable[[], Runner]:
        runner = Unwritten(self.path_in(folder), options.threads)
        runner.parameters = Decoder(model).parameters
        return lambda: runner

    def load(self, path: Path, threads: int | None, original: nn.Module | None = None) -> TransformersRunner:
        return TransformersRunner(path, threads)

    def settings_for(self, folder: Path, model: nn.Module) -> dict[str, Any]:
        with safe_open(self.path_in(folder), "pt") as file:
            types = {file.get_slice(key).get_dtype() for key in file.keys()}  # noqa: SIM118
        return settings_of(Decoder(model), torch.float16 if "F16" in types else torch.bfloat16)

    def paths_in(self, folder: Path) -> list[Path]:
        return super().paths_in(folder) if (folder / INDEX).is_file() else []

    def names_for(self, task: Task | None) -> list[str]:
        return [TARGET.file_name, INDEX]


def _in_the_better_type(written: Callable[[torch.dtype], tuple[float, float]]) -> tuple[float, float]:
    """bfloat16 does not overflow, so it stays unless it does harm that float16 at least halves."""
    kl, error = written(torch.bfloat16)
    if kl <= _HARMLESS_KL:
        return kl, error
    with suppress(ExportError):  # a scale may be beyond float16's range
        finer_kl, error = written(torch.float16)
        if finer_kl < kl / 2:
            return finer_kl, error
    return written(torch.bfloat16)


def _write_files(decoder: Decoder, keys: dict[str, str], path: Path, dtype: torch.dtype) -> None:
    tensors = dict(tensors_of(decoder, keys, dtype))
    path.parent.mkdir(parents=True, exist_ok=True)
    save_file(tensors, path, {"format": "pt"})
    path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors ignores the umask
    total = sum(tensor.nbytes for tensor in tensors.values())
    write_json(
        path.with_name(INDEX),
        {"metadata": {"total_size": total}, "weight_map": dict.fromkeys(tensors, path.name)},
    )
    write_json(path.with_name("config.json"), settings_of(decoder, dtype))


def _check_weights(runner: TransformersRunner, decoder: Decoder, dtype: torch.dtype) -> None:
    """Raises `ExportError` unless transformers gets the solver's very weights."""
    loaded = runner.opened
    places = expert_places(loaded)
    for name in decoder.shapes:
        path, _, part = name.rpartition(".")
        place = places.get(name)
        found = (
            place.take(loaded.get_parameter(place.stack))
            if place
            else getattr(loaded.get_submodule(path), part)
        )
        if not torch.equal(found.to(dtype), decoder.read(name).to(dtype)):
            raise ExportError(
                f"transformers does not get the model's values in {name} from {runner.path.name}."
            )


def _differences(logits: Tensor, exact: Tensor) -> tuple[float, float]:
    """The KL divergence, and the relative error of the log-probabilities."""
    ours, exact = logits.log_softmax(1), exact.log_softmax(1)
    kl = F.kl_div(ours, exact, reduction="batchmean", log_target=True)
    return float(kl), float((ours - exact).std() / exact.std())
