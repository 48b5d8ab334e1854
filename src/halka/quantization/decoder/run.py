"""One quantize step on a decoder: from checks, through both passes, to the compressed module."""

import copy
import hashlib
from collections.abc import Iterable, Sequence
from functools import cached_property
from importlib.metadata import version
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from halka.calibration import Batch
from halka.calibration.shards import digest
from halka.decoders import HEAD, Decoder
from halka.decoders.memory import release_memory
from halka.errors import DataError, ModelError
from halka.graph import matching
from halka.layers import attach_manifest, hiding, manifest_of, stores_of
from halka.numerics.blocks import BLOCK_TYPES
from halka.progress import track
from halka.quantization.decoder.assemble import assemble
from halka.quantization.decoder.choose import Damages, Types, by_recipe, settings_of
from halka.quantization.decoder.journal import Journal
from halka.quantization.decoder.solve import Choice, solve
from halka.quantization.decoder.study import TABLES, study
from halka.spec import QuantizeStep

_STUDIED_TOKENS = 8192
_FEWEST_TOKENS = 32
_FINGERPRINTED = 4096  # values of each tensor, and its sum


def windows_of(batches: Iterable[Batch], decoder: Decoder) -> list[Tensor]:
    """Each row of tokens without its padding, cut where it is longer than the model's context."""
    windows, count = list[Tensor](), decoder.config.vocab_size
    for batch in batches:
        if (ids := batch.inputs.get("input_ids")) is None or ids.is_floating_point() or ids.ndim != 2:
            raise DataError("A language model's batches need input_ids: whole numbers, [rows, tokens].")
        if ids.numel() and not 0 <= ids.min() <= ids.max() < count:
            wrong = int(ids.min() if ids.min() < 0 else ids.max())
            raise DataError(f"The data has the token {wrong}, and the model knows 0 to {count - 1}.")
        for number, row in enumerate(ids.long()):
            row = row if batch.mask is None else row[batch.mask[number]]
            windows += [part.to(decoder.device) for part in row.split(decoder.context) if len(part) > 1]
    return windows


class Solver:
    """Making one checks the model and the step. Work is kept in `folder`, and the same work resumes there."""

    def __init__(
        self, decoder: Decoder, windows: Sequence[Tensor] | None, step: QuantizeStep, folder: Path, seed: int
    ) -> None:
        if any(map(stores_of, decoder.model.modules())):
            raise ModelError("This model is already quantized, or has zeros. Start from the float model.")
        self.decoder, self.step, self.folder, self.seed = decoder, step, folder, seed
        self.manifest = copy.deepcopy(manifest_of(decoder.model))
        self.settings = settings_of(decoder, step, self.manifest)
        self.windows, tokens = list(windows or ()), sum(map(len, windows or ()))
        if windows is None and self.settings:
            self.manifest.note(
                "With no data, the weights were only rounded. Some text makes them much better."
            )
        elif windows is not None and tokens < _FEWEST_TOKENS:
            raise DataError(
                f"The data has {tokens} tokens. Give running text: 30,000 tokens is a good amount."
            )
        elif self.settings and tokens < (widest := max(columns for _, columns in decoder.matrices.values())):
            self.manifest.note(
                f"{tokens:,} tokens are few for layers with {widest:,} inputs. Give more text."
            )
        self.fingerprint = _fingerprint(decoder)

    @cached_property
    def findings(self) -> Journal | None:
        if not self.windows or not self.settings:
            return None
        equalized = sorted(name for name, settings in self.settings.items() if settings.equalize)
        spacing = -(-sum(map(len, self.windows)) // _STUDIED_TOKENS)
        journal = self._journal("study", self.windows[::spacing], equalized, self.seed)
        with torch.inference_mode(False), torch.no_grad():
            study(self.decoder, journal, equalized, self.seed)
        return journal

    @cached_property
    def damages(self) -> Damages:
        """For each layer that is to be rounded; nothing without data."""
        if self.findings is None:
            return {}
        found = self.findings[TABLES]
        for index in range(self.decoder.depth):
            block = self.findings[str(index)]
            found |= {f"blk.{index}.{key}": x.clone() for key, x in block.items() if key.endswith(".damages")}
        return {
            name: dict(zip(BLOCK_TYPES, found[f"{name}.damages"].tolist(), strict=True))
            for name in self.settings
        }

    def recipe_types(self) -> Types:
        head = {self.decoder.family.outer[name] for name in (HEAD, self.decoder.head)}
        selectors = [
            each for x in self.step.overrides if "weights" in x.model_fields_set for each in x.layers
        ]
        named = matching(selectors, head, [self.decoder.model], "overrides")
        return by_recipe(self.decoder, self.settings, not named, self.damages, self.manifest)

    def solve(self, types: Types) -> nn.Module:
        """The module's tensors are mapped from files in the folder."""
        decoder, manifest = self.decoder, self.manifest
        choices = {
            name: Choice(BLOCK_TYPES[kind], self.settings[name].method == "gptq")
            for name, kind in types.items()
        }
        journal = self._journal("solve", self.windows, self.findings and self.findings.folder.name, choices)
        with torch.no_grad():
            solve(decoder, journal, self.findings, choices)
        release_memory()
        entries = TABLES, *map(str, range(decoder.depth))
        model = assemble(decoder, {key: x for entry in entries for key, x in journal[entry].items()}, types)
        manifest.made_plain = [
            *manifest_of(decoder.model).made_plain,
            *hiding(decoder.model, decoder.paths.values()),
        ]
        manifest.samples = max(manifest.samples, len(self.windows))
        attach_manifest(model, manifest)
        return model

    def blank(self, types: Types) -> nn.Module:
        """A module of these types whose weights are zero. It takes no memory, and runs as long as any."""
        tensors = {}
        for name, shape in self.decoder.shapes.items():
            kind = BLOCK_TYPES[types[layer]] if (layer := name.removesuffix(".weight")) in types else None
            packed = kind and np.zeros((shape[0], shape[1] // kind.block * kind.block_bytes), np.uint8)
            tensors[name] = torch.from_numpy(np.zeros(shape, np.float32) if packed is None else packed)
        return assemble(self.decoder, tensors, types)

    def _journal(self, stage: str, windows: Sequence[Tensor], *inputs: object) -> Journal:
        identity = version("halka"), self.fingerprint, digest(windows), list(map(len, windows)), inputs
        key = hashlib.sha256(repr(identity).encode()).hexdigest()[:16]
        return Journal(self.folder / f"{stage}-{key}", windows, self.decoder.config.hidden_size)


def _fingerprint(decoder: Decoder) -> str:
    parts = []
    for name in track(decoder.shapes, "Checking the weights"):
        values = decoder.read(name).flatten()
        if not (ends := torch.stack(values.aminmax())).isfinite().all():
            layer, _, part = name.rpartition(".")
            raise ModelError(f"{decoder.paths[layer]}.{part} holds NaN or inf. Repair the model first.")
        # Whole numbers sum alike on any number of threads.
        parts += [
            ends,
            values[:: -(-len(values) // _FINGERPRINTED)].clone(),
            values.view(torch.int32).sum(dtype=torch.int32),
        ]
    settings = {key: value for key, value in decoder.config.to_dict().items() if not key.startswith("_")}
    return digest(parts) + repr(settings)
