"""The models and their data."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Case:
    """`samples` caps the evaluation."""

    title: str
    model: str
    calibration: str
    evaluation: str
    calibration_samples: int
    transformer: bool
    samples: int | None = None
    fewest_words: int = 0  # in a text of `calibration_batches`


_IMAGES = ("imagenet/calibration", "imagenet/eval.csv")
CASES = {
    "resnet18": Case("ResNet-18", "timm/resnet18.a1_in1k", *_IMAGES, 256, transformer=False),
    "distilbert": Case(
        "DistilBERT SST-2",
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        *("sst2/train.tsv", "sst2/dev.tsv", 512),
        transformer=True,
    ),
    "resnet50": Case("ResNet-50", "timm/resnet50.a1_in1k", *_IMAGES, 128, transformer=False),
    "vit": Case("ViT-B/16", "google/vit-base-patch16-224", *_IMAGES, 128, transformer=True),
    "minilm": Case(
        "all-MiniLM-L6-v2",
        "sentence-transformers/all-MiniLM-L6-v2",
        *("sst2/train.tsv", "stsb/dev.csv", 512),
        transformer=True,
    ),
}
