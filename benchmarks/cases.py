"""The models and their data."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Case:
    """`samples` caps the evaluation of every method, and `peer_samples` that of the peers.

    `skip` names the peers that are left out to save time.
    """

    title: str
    model: str
    calibration: str
    evaluation: str
    calibration_samples: int
    transformer: bool
    samples: int | None = None
    peer_samples: int | None = None
    skip: tuple[str, ...] = ()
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
    "resnet50": Case(
        "ResNet-50",
        "timm/resnet50.a1_in1k",
        *_IMAGES,
        128,
        transformer=False,
        peer_samples=150,
        skip=("nncf",),
    ),
    "vit": Case(
        "ViT-B/16",
        "google/vit-base-patch16-224",
        *_IMAGES,
        128,
        transformer=True,
        samples=250,
        peer_samples=50,
        skip=("nncf",),
    ),
    "minilm": Case(
        "all-MiniLM-L6-v2",
        "sentence-transformers/all-MiniLM-L6-v2",
        *("sst2/train.tsv", "stsb/dev.csv", 512),
        transformer=True,
        peer_samples=1000,
    ),
}
