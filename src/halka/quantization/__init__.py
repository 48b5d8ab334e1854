"""Post-training quantization: model in, model out."""

from halka.quantization.jobs import NothingToQuantize
from halka.quantization.run import check_target, grids_for_sparsegpt, quantize_model

__all__ = ["NothingToQuantize", "check_target", "grids_for_sparsegpt", "quantize_model"]
