"""A method's outputs [samples, width] against the labels, the float model and halka, on the same samples."""

from statistics import NormalDist

import numpy as np
import torch

from halka.tasks.intervals import drop_interval
from halka.tasks.paired import spearman

_Z = NormalDist().inv_cdf(0.975)


def score(outputs: np.ndarray, fp32: np.ndarray, halka: np.ndarray, targets: np.ndarray) -> dict:
    """All in percent. Float `targets` score consecutive pairs of embeddings; integer ones are classes."""
    fp32, halka = fp32[: len(outputs)], halka[: len(outputs)]
    embeddings = targets.dtype.kind == "f"
    quality, agree = (_spearman, _cosine) if embeddings else (_accuracy, _same_answer)
    theirs, ours = agree(outputs, fp32), agree(halka, fp32)
    return {
        "samples": len(outputs),
        "metric": "spearman" if embeddings else "accuracy",
        "quality": quality(outputs, targets),
        "fp32_quality": quality(fp32, targets),
        "agreement": 100 * float(theirs.mean()),
        "halka_lead": 100 * float(ours.mean() - theirs.mean()),
        "halka_lead_interval": _lead_interval(ours, theirs),
    }


def _same_answer(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return a.argmax(1) == b.argmax(1)


def _cosine(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    a, b = a.astype(np.float64), b.astype(np.float64)
    return (a * b).sum(1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)


def _accuracy(logits: np.ndarray, classes: np.ndarray) -> float:
    return 100 * float((logits.argmax(1) == classes[: len(logits)]).mean())


def _spearman(embeddings: np.ndarray, scores: np.ndarray) -> float:
    similarities = _cosine(embeddings[0::2], embeddings[1::2])
    return 100 * spearman(torch.from_numpy(similarities), torch.from_numpy(scores[: len(similarities)]))


def _lead_interval(ours: np.ndarray, theirs: np.ndarray) -> tuple[float, float]:
    """The paired 95% interval of the mean of `ours - theirs`, in points."""
    if ours.dtype == bool:
        return drop_interval(int((ours & ~theirs).sum()), int((theirs & ~ours).sum()), len(ours))
    lead = 100 * (ours - theirs)
    half = _Z * lead.std(ddof=1) / len(lead) ** 0.5
    return float(lead.mean() - half), float(lead.mean() + half)
