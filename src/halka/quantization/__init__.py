"""Post-training quantization: model in, model out."""

from halka.quantization.run import check_target, quantize_model

__all__ = ["check_target", "quantize_model"]
