"""Training learns what the caller meant: through `forward`, from labels, and in the layers selected."""

import pytest
import torch
from support import SmallResNet, batches, mlp, model_error, tiny_gpt2
from torch import nn

import halka
from halka.layers import manifest_of
from halka.training.objective import label_loss


def test_a_static_model_and_its_teacher_both_go_through_forward():
    model, data = SmallResNet().eval(), batches(8, 3, 12, 12)
    small = halka.quantize(model, data, activations="static")
    options = {"teacher": model, "steps": 20, "progress": False}
    tuned = halka.finetune(small, data, forward=lambda m, b: m(b).softmax(-1), **options)
    assert manifest_of(tuned).training[0]["loss_before"] < 0.01 and model_error(tuned, model, data[0]) < 0.05


def test_a_language_models_labels_are_shifted_whatever_forward_returns():
    model, data = tiny_gpt2(), [{"input_ids": x, "labels": x} for x in torch.randint(96, (4, 8, 12))]
    losses = [
        manifest_of(halka.finetune(model, data, steps=1, forward=forward, progress=False)).training[0]
        for forward in (None, lambda m, b: m(b["input_ids"]).logits)
    ]
    assert losses[0]["loss_before"] == pytest.approx(losses[1]["loss_before"])


def test_whole_number_labels_for_one_score_are_binary():
    model, x = nn.Linear(8, 1), torch.randn(200, 8)
    labels = (x[:, 0] > 0).long()
    tuned = halka.finetune(model, [(x, labels.where(x[:, 1] < 1, -100))], steps=60, lr=0.1, progress=False)
    assert ((tuned(x)[:, 0] > 0) == labels).float().mean() > 0.9
    with pytest.raises(halka.HalkaError, match="give them as floats"):
        halka.finetune(model, [(x, labels + 3)], steps=1, progress=False)


def test_labels_of_0_and_1_mean_the_same_as_floats():
    model, x = nn.Linear(8, 4), torch.randn(200, 8)
    whole, floats = (
        halka.finetune(model, [(x, (x[:, :4] > 0).to(kind))], steps=20, progress=False)
        for kind in (torch.int64, torch.float32)
    )
    assert torch.equal(whole.weight, floats.weight) and not torch.equal(whole.weight, model.weight)


@pytest.mark.parametrize("classes", [200, 256, 300])
def test_labels_may_be_bytes_for_any_number_of_classes(classes):
    scores, labels = torch.randn(3, classes), torch.tensor([156, 100, 2])
    found = label_loss(scores, labels.byte(), causal=False)
    assert found == pytest.approx(nn.functional.cross_entropy(scores, labels))


@pytest.mark.parametrize(
    ("build", "shape", "step"),
    [
        (lambda: nn.TransformerEncoderLayer(16, 2, 16), (4, 5, 16), {"prune": {"structure": "2:4"}}),
        (lambda: mlp(16, 16, 16), (16, 16), {"factor": {"ranks": {"0.0": 4}}}),
        (lambda: mlp(16, 16, 16), (16, 16), {"quantize": {"weights": "int4"}}),
        (
            lambda: nn.Sequential(nn.Conv1d(4, 4, 1), nn.BatchNorm1d(4)),
            (4, 4, 16),
            {"quantize": {"activations": "static"}},
        ),
    ],
    ids=["attention", "factors", "corrected bias", "folded norm"],
)
def test_a_frozen_layer_stays_frozen_when_it_is_rebuilt(build, shape, step):
    model = nn.Sequential(build().requires_grad_(False), nn.Linear(16, 4))
    small = halka.quantize(model, batches(*shape, count=2), recipe={"steps": [step]})
    assert {name[0] for name, x in small.named_parameters() if x.requires_grad} == {"1"}


class LastToken(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(20, 8), nn.Linear(8, 3)

    def forward(self, input_ids, attention_mask):
        return self.head(self.table(input_ids)[:, -1])


def test_a_model_that_reads_the_last_token_is_never_padded_on_the_right():
    ids = [torch.randint(1, 20, (8, width)) for width in range(4, 12)]
    data = [{"input_ids": x, "attention_mask": torch.ones_like(x)} for x in ids]
    model, ends = LastToken(), []
    model.table.register_forward_pre_hook(
        lambda _, args: ends.extend(args[0][:, -1].tolist() * torch.is_grad_enabled())
    )
    halka.finetune(model, data, teacher=LastToken(), steps=10, progress=False)
    assert ends and 0 not in ends


class Stack(nn.Module):
    class Block(nn.Sequential):
        def forward(self, x):
            return x + super().forward(x)

    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(self.Block(*mlp(16, 64, 16)) for _ in range(6))
        for index, block in enumerate(self.blocks):
            block.first_place = index
        for parameter in self.blocks[0][2].parameters():
            parameter.data *= 1e-3

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return x


@pytest.mark.parametrize("structure", [["layers"], ["layers", "neurons"]])
def test_rounds_remove_the_layers_asked_for_and_selectors_follow_the_rest(structure):
    model, cut = Stack(), {"structure": structure, "amount": 0.2, "skip": ["blocks.2"]}
    small = halka.finetune(model, batches(64, 16), prune=cut, skip="blocks.2", steps=6, progress=False)
    assert [block.first_place for block in small.blocks] == [1, 2, 3, 4, 5]
    torch.testing.assert_close(small.blocks[1].state_dict(), model.blocks[2].state_dict(), rtol=0, atol=0)


def test_a_calls_selectors_reach_pruning_inside_training_and_are_refused_where_names_change():
    steps = [{"finetune": {"prune": {"structure": "weights", "amount": 0.5}, "steps": 2}}]
    small = halka.quantize(mlp(), batches(64, 64), recipe={"steps": steps}, skip="0")
    assert small[0].weight.all() and (small[2].weight == 0).float().mean() == 0.5
    steps = [{"prune": {"structure": "layers", "amount": 0.2}}, {"quantize": {}}]
    with pytest.raises(halka.HalkaError, match="renumbers"):
        halka.quantize(Stack(), recipe={"steps": steps}, skip="blocks.2")


def test_a_model_that_ends_in_a_softmax_is_judged_and_trained_by_its_logits():
    logits, labels = 3 * torch.randn(64, 5), torch.randint(5, (64,))
    smoothed = (logits.softmax(1) + 1e-3).log()
    found = label_loss(logits.softmax(1), labels, causal=False, of_probabilities=True)
    assert found == pytest.approx(nn.functional.cross_entropy(smoothed, labels))
    ours, theirs = (nn.Sequential(nn.Linear(4, 3), nn.Softmax(1)) for _ in range(2))
    x = torch.randn(64, 4)
    exact = nn.functional.kl_div(ours(x).log(), theirs(x), reduction="batchmean").item()
    assert halka.evaluate(ours, [x], against=theirs).agreement["kl"] == pytest.approx(exact, rel=0.05)


def test_retraining_learns_batch_norms_statistics_and_a_stopped_run_resumes_with_them(tmp_path):
    teacher, data = SmallResNet(), [torch.randn(32, 3, 16, 16) for _ in range(3)]
    settings = {"teacher": teacher, "retrain": True, "steps": 20, "checkpoint": tmp_path}
    first, again = (halka.finetune(student, data, **settings) for student in [SmallResNet()] * 2)
    assert first.stem[1].num_batches_tracked == 12 and not first.stem[1].training
    torch.testing.assert_close(again.state_dict(), first.state_dict(), rtol=0, atol=0)
