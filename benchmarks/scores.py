"""A method's outputs [samples, width] against the labels, the float model and halka, on the same samples."""

from collections.abc import Callable
from statistics import NormalDist

import numpy as np
import torch

from halka.tasks.intervals import drop_interval
from halka.tasks.metrics import spearman

_Z = NormalDist().inv_cdf(0.975)


def score(outputs: np.ndarray, fp32: np.ndarray, targets: np.ndarray) -> dict:
    """All in percent. Float `targets` score consecutive pairs of embeddings; integer ones are classes."""
    metric, quality, agree = _measures(targets)
    return {
        "samples": len(outputs),
        "metric": metric,
        "quality": quality(outputs, targets),
        "fp32_quality": quality(fp32, targets),
        "agreement": 100 * float(agree(outputs, fp32).mean()),
    }


def halka_lead(outputs: np.ndarray, fp32: np.ndarray, halka: np.ndarray, targets: np.ndarray) -> dict:
    """By how many points halka agrees with fp32 more than `outputs` do."""
    agree = _measures(targets)[2]
    theirs, ours = agree(outputs, fp32), agree(halka, fp32)
    return {
        "halka_lead": 100 * float(ours.mean() - theirs.mean()),
        "halka_lead_interval": _lead_interval(ours, theirs),
    }


class Answers:
    """Scores an application's answers beside those of the method fp32, which must come first."""

    def score(self, method: str, answers: list, metric: Callable[[list, list], float]) -> dict:
        if method == "fp32":
            self._in_float = answers
        return {"score": metric(answers, self._in_float), "samples": len(answers)}


def _measures(targets: np.ndarray) -> tuple[str, Callable, Callable]:
    embeddings = targets.dtype.kind == "f"
    return ("spearman", _spearman, _cosine) if embeddings else ("accuracy", _accuracy, _same_answer)


def _same_answer(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return a.argmax(1) == b.argmax(1)


def _cosine(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    a, b = a.astype(np.float64), b.astype(np.float64)
    return (a * b).sum(1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)


def _accuracy(logits: np.ndarray, classes: np.ndarray) -> float:
    return 100 * float((logits.argmax(1) == classes).mean())


def _spearman(embeddings: np.ndarray, scores: np.ndarray) -> float:
    similarities = _cosine(embeddings[0::2], embeddings[1::2])
    return 100 * spearman(torch.from_numpy(similarities), torch.from_numpy(scores))


def _lead_interval(ours: np.ndarray, theirs: np.ndarray) -> tuple[float, float]:
    """The paired 95% interval of the mean of `ours - theirs`, in points."""
    if ours.dtype == bool:
        return drop_interval(int((ours & ~theirs).sum()), int((theirs & ~ours).sum()), len(ours))
    lead = 100 * (ours - theirs)
    half = _Z * lead.std(ddof=1) / len(lead) ** 0.5
    return float(lead.mean() - half), float(lead.mean() + half)
