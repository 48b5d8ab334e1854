"""The models that are measured in their own libraries, with their data and their goals."""

from typing import NamedTuple


class Case(NamedTuple):
    """`kind` names the `Job` that runs it. A case with a budget chooses on half of `evaluation`."""

    title: str
    model: str
    kind: str
    calibration: str
    evaluation: str
    most_mb: float
    most_loss: float
    speed: float  # ÷ that of Optimum's int8
    budget: bool = False
    speed_over_float: float = 0


_CLIPS = "librispeech/calibration", "librispeech/eval.csv"
_PASSAGES, _TRANSLATIONS, _QUESTIONS = (
    (f"xquad/{name}-calibration.jsonl", f"xquad/{name}-eval.jsonl") for name in ("retrieval", "en-de", "qa")
)
_TAGS, _PHOTOS = ("conll/calibration.jsonl", "conll/eval.jsonl"), ("imagenet/calibration", "imagenet/eval")
_READER = "distilbert/distilbert-base-cased-distilled-squad"
_EMBEDDER, _RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
CASES = {
    "whisper": Case("whisper-tiny", "openai/whisper-tiny", "whisper", *_CLIPS, 45, 1, 1.3),
    "wav2vec2": Case("wav2vec2-base", "facebook/wav2vec2-base-960h", "ctc", *_CLIPS, 100, 0.5, 1.2),
    "t5": Case("flan-t5-small", "google/flan-t5-small", "translation", *_TRANSLATIONS, 100, 1, 1.2),
    "ner": Case("bert-base-NER", "dslim/bert-base-NER", "tags", *_TAGS, 100, 1, 1.5, budget=True),
    "squad": Case("DistilBERT SQuAD", _READER, "questions", *_QUESTIONS, 55, 1, 1.3, budget=True),
    "detr": Case("DETR", "facebook/detr-resnet-50", "boxes", *_PHOTOS, 46, 10, 1, speed_over_float=1.6),
    "minilm": Case("all-MiniLM-L6-v2", _EMBEDDER, "retrieval", *_PASSAGES, 24, 0.5, 1.1),
    "reranker": Case("ms-marco-MiniLM-L6-v2", _RERANKER, "reranking", *_PASSAGES, 24, 0.5, 1.1),
}
METRICS = {"whisper": "WER", "ctc": "WER", "translation": "chrF", "tags": "F1", "questions": "F1"}
METRICS |= {"boxes": "mAP", "retrieval": "nDCG@10", "reranking": "nDCG@10"}
