"""Small versions of well-known architectures, with random weights, and made-up batches for each."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import timm
import torch
import transformers
from torch import Tensor, nn
from torchvision import models

Batch = dict[str, Tensor] | Tensor
CLASSES, VOCABULARY, ROWS, BATCHES = 10, 96, 8, 4


def images(size: int = 32) -> Tensor:
    """Smooth patches under noise, so that images still differ after pooling."""
    patches = nn.functional.interpolate(torch.randn(ROWS, 3, 3, 3), size, mode="bilinear")
    return patches + 0.3 * torch.randn_like(patches)


def _tokens(length: int) -> Tensor:
    return torch.randint(3, VOCABULARY, (ROWS, length))


def texts() -> Batch:
    mask = (torch.arange(12) < torch.linspace(12, 6, ROWS)[:, None]).long()
    return {"input_ids": _tokens(12).where(mask.bool(), 1), "attention_mask": mask}


def text_pairs() -> Batch:
    return {**texts(), "decoder_input_ids": _tokens(7)}


def speech() -> Batch:
    return {"input_features": torch.randn(ROWS, 16, 40), "decoder_input_ids": _tokens(7)}


@dataclass(frozen=True)
class Architecture:
    library: str
    construct: Callable[[], nn.Module]
    batch: Callable[[], Batch] = images

    def build(self) -> tuple[nn.Module, list[Batch]]:
        """The model in eval mode, and its batches. Both are the same each time."""
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            torch.manual_seed(0)
            model, batches = self.construct().eval(), [self.batch() for _ in range(BATCHES)]
            _randomize(model)
            _estimate_norms(model, batches)
        return model, batches


def run(model: nn.Module, batch: Batch) -> Tensor:
    output = model(**batch) if isinstance(batch, dict) else model(batch)
    return output if isinstance(output, Tensor) else output[0]


def _randomize(model: nn.Module) -> None:
    """Make every layer matter. Usual initializations start whole branches, and some classifiers, at zero."""
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.normal_(0, 0.1)
        elif parameter.squeeze().ndim == 1 and parameter.min() == parameter.max():
            parameter.uniform_(0.7, 1.3)
    for module in model.modules():
        if isinstance(module, nn.Linear | nn.Conv1d | nn.Conv2d):
            nn.init.kaiming_normal_(
                module.weight, nonlinearity="linear" if isinstance(module, nn.Linear) else "relu"
            )


def _estimate_norms(model: nn.Module, batches: list[Any]) -> None:
    norms = [module for module in model.modules() if isinstance(module, nn.BatchNorm2d)]
    for norm in norms:
        norm.train().momentum = 1.0
    if norms:
        run(model, torch.cat(batches))
    model.eval()


class UNet(nn.Module):
    def __init__(self, widths: tuple[int, ...] = (16, 32, 64)) -> None:
        super().__init__()
        narrow, wide = widths[-2::-1], widths[:0:-1]
        self.down = nn.ModuleList(map(self._stage, (3, *widths), widths))
        self.up = nn.ModuleList(nn.ConvTranspose2d(a, b, 2, 2) for a, b in zip(wide, narrow, strict=True))
        self.merge = nn.ModuleList(self._stage(2 * width, width) for width in narrow)
        self.head = nn.Conv2d(widths[0], 4, 1)

    @staticmethod
    def _stage(inputs: int, width: int) -> nn.Module:
        convs = (nn.Conv2d(each, width, 3, padding=1, bias=False) for each in (inputs, width))
        return nn.Sequential(*(part for conv in convs for part in (conv, nn.BatchNorm2d(width), nn.ReLU())))

    def forward(self, x: Tensor) -> Tensor:
        skips: list[Tensor] = []
        for stage in self.down:
            skips.append(stage(nn.functional.max_pool2d(skips[-1], 2) if skips else x))
        x = skips.pop()
        for up, merge in zip(self.up, self.merge, strict=True):
            x = merge(torch.cat([skips.pop(), up(x)], 1))
        return self.head(x)


def _vgg() -> nn.Module:
    model = models.VGG(models.vgg.make_layers([32, "M", 64, "M", 64, 64, "M"], True), init_weights=False)
    model.avgpool = nn.AdaptiveAvgPool2d(2)
    model.classifier = nn.Sequential(nn.Linear(256, 64), nn.ReLU(), nn.Dropout(), nn.Linear(64, CLASSES))
    return model


def _googlenet() -> nn.Module:
    model = models.GoogLeNet(aux_logits=False, init_weights=False)
    for name, _ in list(model.named_children()):
        if name.startswith(("inception4", "inception5", "maxpool4")):
            setattr(model, name, nn.Identity())
    model.fc = nn.Linear(480, CLASSES)
    return model


def _squeezenet() -> nn.Module:
    model = models.SqueezeNet("1_1", CLASSES)
    model.features, model.classifier[1] = model.features[:8], nn.Conv2d(256, CLASSES, 1)
    return model


def _mobilenet_v3() -> nn.Module:
    block = partial(models.mobilenetv3.InvertedResidualConfig, dilation=1, width_mult=1)
    blocks = [
        block(16, 3, 64, 24, False, "RE", 2),
        block(24, 5, 96, 40, True, "HS", 2),
        block(40, 5, 120, 40, True, "HS", 1),
    ]
    return models.MobileNetV3(blocks, 128, CLASSES)


def _regnet() -> nn.Module:
    stages = models.regnet.BlockParams([1, 2], [64, 128], [16, 16], [1.0, 1.0], [2, 2], se_ratio=0.25)
    return models.RegNet(stages, CLASSES)


def _torchvision(construct: Callable[..., nn.Module], *args: Any, **options: Any) -> Architecture:
    return Architecture("torchvision", partial(construct, *args, **options))


def _timm(name: str, size: int = 32, **options: Any) -> Architecture:
    construct = partial(timm.create_model, name, num_classes=CLASSES, **options)
    return Architecture("timm", construct, partial(images, size))


def _transformers(name: str, batch: Callable[[], Batch] = texts, **options: Any) -> Architecture:
    def construct() -> nn.Module:
        kind = getattr(transformers, name)
        return kind(kind.config_class(**options))

    return Architecture("transformers", construct, batch)


_WORDS = {"vocab_size": VOCABULARY, "bos_token_id": 0, "pad_token_id": 1, "eos_token_id": 2}
_STACK = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
_TEXT = _WORDS | _STACK | {"intermediate_size": 128}
_GROUPED = _TEXT | {"num_key_value_heads": 2}
_TWO_STACKS = {"d_model": 64, "decoder_start_token_id": 0} | {
    f"{side}_{name}": value
    for side in ("encoder", "decoder")
    for name, value in (("layers", 2), ("attention_heads", 4), ("ffn_dim", 128))
}

ARCHITECTURES = {
    "VGG": _torchvision(_vgg),
    "SqueezeNet": _torchvision(_squeezenet),
    "GoogLeNet": _torchvision(_googlenet),
    "DenseNet": _torchvision(models.DenseNet, 16, (2, 3), 32, num_classes=CLASSES),
    "MobileNetV2": _torchvision(
        models.MobileNetV2, CLASSES, 1.0, [[1, 16, 1, 1], [6, 24, 2, 2], [6, 32, 1, 2]]
    ),
    "MobileNetV3": _torchvision(_mobilenet_v3),
    "ShuffleNetV2": Architecture(
        "torchvision",
        partial(models.ShuffleNetV2, [2, 2, 1], [24, 64, 128, 192, 256], CLASSES),
        partial(images, 64),
    ),
    "RegNetY": _torchvision(_regnet),
    "ViT (torchvision)": _torchvision(models.VisionTransformer, 32, 8, 2, 4, 64, 128, num_classes=CLASSES),
    "U-Net": Architecture("own", UNet),
    "ResNet": _timm("resnet18", 64, layers=(1, 2, 1, 1), channels=(32, 32, 64, 64)),
    "ResNeXt": _timm(
        "resnext50_32x4d", 64, layers=(1, 1, 1, 1), channels=(16, 16, 32, 32), cardinality=4, base_width=64
    ),
    "EfficientNet": _timm("test_efficientnet", 64),
    "ConvNeXt": _timm("convnext_tiny", 64, depths=(1, 1, 2, 1), dims=(32, 32, 64, 64)),
    "ConvNeXt V2": _timm("convnextv2_atto", 64, depths=(1, 1, 1, 1), dims=(32, 32, 64, 64)),
    "MLP-Mixer": Architecture(
        "timm", partial(timm.models.MlpMixer, CLASSES, 32, patch_size=8, num_blocks=2, embed_dim=64)
    ),
    "ViT (timm)": _timm(
        "vit_tiny_patch16_224", img_size=32, patch_size=8, embed_dim=64, depth=2, num_heads=4
    ),
    "Swin": _timm(
        "swin_tiny_patch4_window7_224",
        img_size=32,
        window_size=4,
        embed_dim=32,
        depths=(2, 1),
        num_heads=(2, 4),
    ),
    "BERT": _transformers("BertForSequenceClassification", **_TEXT),
    "DistilBERT": _transformers("DistilBertForSequenceClassification", hidden_dim=128, **_WORDS, **_STACK),
    "RoBERTa": _transformers("RobertaForMaskedLM", **_TEXT),
    "GPT-2": _transformers("GPT2LMHeadModel", initializer_range=0.1, **_WORDS, **_STACK),
    "GPT-NeoX": _transformers("GPTNeoXForCausalLM", **_TEXT),
    "OPT": _transformers("OPTForCausalLM", ffn_dim=128, **_WORDS, **_STACK),
    "Llama": _transformers("LlamaForCausalLM", **_GROUPED),
    "Qwen3": _transformers("Qwen3ForCausalLM", head_dim=16, **_GROUPED),
    "Phi-3": _transformers("Phi3ForCausalLM", **_GROUPED),
    "T5": _transformers(
        "T5ForConditionalGeneration",
        text_pairs,
        **_WORDS,
        **{"d_model": 64, "d_kv": 16, "d_ff": 128, "num_layers": 2, "num_heads": 4},
        decoder_start_token_id=0,
    ),
    "BART": _transformers("BartForConditionalGeneration", text_pairs, **_WORDS, **_TWO_STACKS),
    "Whisper": _transformers(
        "WhisperForConditionalGeneration",
        speech,
        **_WORDS,
        **_TWO_STACKS,
        num_mel_bins=16,
        max_source_positions=20,
        begin_suppress_tokens=None,
    ),
}
