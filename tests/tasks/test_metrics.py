import math
from collections import namedtuple

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy.stats import spearmanr
from torch import nn

from halka.calibration import Batch
from halka.errors import DataError, ModelError
from halka.tasks.intervals import drop_interval
from halka.tasks.metrics import spearman
from halka.tasks.table import TASKS
from halka.tasks.user_metric import user_score


def tally_of(kind, output, reference=None, label=None, pair_scores=None, size=3, **inputs):
    """Feeds the rows in batches of `size`."""
    tally = TASKS[kind].tally_class(TASKS[kind].metrics, pair_scores)
    for start in range(0, len(output), size):
        rows = slice(start, start + size)
        given = {name: value[rows] for name, value in (inputs or {"x": output}).items()}
        batch = Batch(given, None if label is None else label[rows])
        tally.add(batch, {"y": output[rows]}, None if reference is None else {"y": reference[rows]})
    return tally


def test_accuracy_agreement_and_kl_equal_their_definitions():
    reference, labels = torch.randn(50, 4), torch.randint(4, (50,))
    output = reference + 0.7 * torch.randn(50, 4)
    quality = tally_of("image-classification", output, reference, labels).result()
    kl = F.kl_div(output.log_softmax(1), reference.softmax(1), reduction="batchmean")
    assert quality.samples == 50
    assert quality.scores == {"accuracy": pytest.approx(2 * (output.argmax(1) == labels).sum().item())}
    assert quality.reference_scores["accuracy"] == pytest.approx(2 * (reference.argmax(1) == labels).sum())
    same = 2 * (output.argmax(1) == reference.argmax(1)).sum().item()
    assert quality.agreement == pytest.approx({"top1": same, "kl": kl.item()}, rel=1e-5)


def test_a_loss_of_accuracy_is_a_positive_drop():
    labels = torch.zeros(200, dtype=torch.long)
    right = F.one_hot(labels, 2).float()
    output = torch.cat([1 - right[:40], right[40:]])
    low, high = tally_of("generic", output, right, labels).result().accuracy_drop_interval
    assert 10 < low < 20 < high < 30


@pytest.mark.parametrize(
    ("samples", "lost", "gained"), [(50, 0.04, 0.0), (650, 0.01, 0.008), (900, 0.1, 0.02)]
)
def test_the_interval_holds_as_often_as_it_claims(samples, lost, gained):
    draws = np.random.default_rng(0).multinomial(samples, [lost, gained, 1 - lost - gained], 2000)
    intervals = [drop_interval(down, up, samples) for down, up, _ in draws]
    assert np.mean([low <= 100 * (lost - gained) <= high for low, high in intervals]) >= 0.935


def test_the_intervals_end_with_no_changed_answer_is_wilsons():
    assert drop_interval(0, 0, 500)[1] == pytest.approx(100 * 1.96**2 / (500 + 1.96**2), rel=1e-4)


def test_neighbours_kept_are_those_that_scikit_learn_finds():
    from sklearn.neighbors import NearestNeighbors

    reference = torch.randn(120, 6)
    output = reference + 0.3 * torch.randn(120, 6)
    found = [
        NearestNeighbors(n_neighbors=10, metric="cosine").fit(x).kneighbors()[1] for x in (output, reference)
    ]
    kept = np.mean([len(set(ours) & set(theirs)) for ours, theirs in zip(*found, strict=True)])
    assert tally_of("embedding", output, reference).result().agreement["neighbours"] == pytest.approx(
        10 * kept
    )


def test_a_budgets_figures_are_the_reports():
    reference, ids = torch.randn(9, 7, 20), torch.randint(20, (9, 7))
    output, mask = reference + 0.5 * torch.randn(9, 7, 20), torch.arange(7) < torch.randint(2, 8, (9, 1))
    tally = tally_of("causal-lm", output, reference, input_ids=ids, attention_mask=mask)
    quality = tally.result()
    rise = 100 * (quality.scores["perplexity"] / quality.reference_scores["perplexity"] - 1)
    assert tally.paired.value("perplexity") == pytest.approx(rise, rel=1e-4)
    assert tally.paired.value("top_token") == pytest.approx(quality.agreement["top_token"])
    tally = tally_of("generic", output, reference, x=ids, attention_mask=mask)
    error = tally.result().agreement["relative_error"]
    assert tally.paired.value("match") == pytest.approx(100 * (1 - error), rel=1e-5)


def test_unlabelled_rows_are_left_out_of_accuracy():
    logits = torch.eye(3)
    assert tally_of("generic", logits, label=torch.tensor([0, -1, 0])).result().scores == {"accuracy": 50}


@pytest.mark.parametrize("label", [torch.rand(6), torch.ones(6, 4, dtype=torch.long), torch.arange(6)])
def test_labels_that_are_not_classes_give_a_note_and_no_accuracy(label):
    tally = tally_of("generic", torch.randn(6, 4), torch.randn(6, 4), label)
    assert tally.result().scores == {}
    assert "Accuracy was not measured" in tally.notes.pop()


@pytest.mark.parametrize("side", ["left", "right"])
def test_padding_changes_no_figure_of_a_language_model(side):
    ids, reference = torch.randint(9, (4, 6)), torch.randn(4, 6, 9)
    output = reference + torch.randn(4, 6, 9)
    plain = tally_of("causal-lm", output, reference, input_ids=ids).result()
    loss = F.cross_entropy(output[:, :-1].flatten(0, 1), ids[:, 1:].flatten())
    assert plain.scores == {"perplexity": pytest.approx(math.exp(loss), rel=1e-5)}

    def padded(real, filler):
        return torch.cat([filler, real] if side == "left" else [real, filler], dim=1)

    mask = padded(torch.ones(4, 6), torch.zeros(4, 2)).long()
    output, reference = (padded(logits, 50 * torch.randn(4, 2, 9)) for logits in (output, reference))
    ids = padded(ids, ids[:, :2])
    quality = tally_of("causal-lm", output, reference, input_ids=ids, attention_mask=mask).result()
    assert quality.scores == pytest.approx(plain.scores)
    assert quality.agreement == pytest.approx(plain.agreement)


def test_spearman_equals_scipys_with_ties():
    a, b = torch.randint(5, (40,)).float(), torch.randn(40).round()
    assert spearman(a, b) == pytest.approx(spearmanr(a, b).statistic)


def test_pairs_of_embeddings_may_straddle_batches():
    reference, scores = torch.randn(20, 8), torch.rand(10)
    output = reference + 0.3 * torch.randn(20, 8)
    quality = tally_of("embedding", output, reference, pair_scores=scores, size=3).result()
    expected = spearmanr(F.cosine_similarity(output[0::2], output[1::2]), scores).statistic
    assert quality.scores == {"spearman": pytest.approx(100 * expected)}
    assert quality.agreement["cosine"] == pytest.approx(F.cosine_similarity(output, reference).mean())


def test_relative_error_leaves_padding_out():
    reference, mask = torch.randn(2, 4, 3), torch.tensor([[1, 1, 1, 1], [1, 1, 0, 0]])
    output = (1.1 * reference).masked_fill(mask[..., None] == 0, 99)
    quality = tally_of("generic", output, reference, attention_mask=mask).result()
    assert quality.agreement == pytest.approx({"relative_error": 0.1, "cosine": 1}, rel=1e-4)


def test_a_single_score_has_no_top_answer_to_agree_on():
    quality = tally_of("text-classification", torch.full((4, 1), 3.0), torch.full((4, 1), 2.0)).result()
    assert quality.agreement == {"relative_error": pytest.approx(0.5)}


def test_nan_outputs_are_noted_and_the_figures_stay_finite():
    tally = tally_of("generic", torch.full((3, 2), math.nan), torch.randn(3, 2))
    assert all(map(math.isfinite, tally.result().agreement.values()))
    assert "NaN" in tally.notes.pop()


def test_outputs_of_different_shapes_are_refused():
    with pytest.raises(ModelError, match=r"\[3, 2\] and \[3, 5\]"):
        tally_of("generic", torch.randn(3, 2), torch.randn(3, 5))


Pair = namedtuple("Pair", ["first", "second"])
ZERO = torch.zeros(1)


@pytest.mark.parametrize("like", [ZERO, (ZERO, ZERO), Pair(ZERO, ZERO), {"first": ZERO, "second": ZERO}])
def test_predict_takes_a_batch_or_arguments_and_answers_like_the_model(like):
    a, b, answers = torch.ones(1, 2), torch.ones(1, 3), []

    def metric(predict, data):
        answers.extend([predict(data), predict(a, b), predict(a, input2=b), predict((a, b, ZERO))])
        return torch.tensor(0.25)

    def predictor(batch):
        return {"first": batch.inputs["input1"], "second": batch.inputs["input2"]}

    assert user_score(metric, {"input1": a, "input2": b}, predictor, nn.Bilinear(2, 3, 1), like) == 0.25
    assert [type(answer) for answer in answers] == [type(like)] * 4


def test_a_metric_that_returns_no_number_is_refused():
    with pytest.raises(DataError, match="must return one number"):
        user_score(lambda predict, data: {"f1": 1}, [], dict, nn.Identity(), ZERO)


@pytest.mark.parametrize("kind", ["multi-label", "generic"])
def test_many_labels_agree_by_each_ones_decision(kind):
    reference, label = torch.randn(30, 5), torch.randint(2, (30, 5)).float()
    output = reference - 0.5  # the same top answer
    agreement = tally_of(kind, output, reference, label).result().agreement
    assert agreement["decisions"] == pytest.approx(
        100 * float(((output > 0) == (reference > 0)).float().mean())
    )
    assert agreement["decisions"] < 95 and "top1" not in agreement
