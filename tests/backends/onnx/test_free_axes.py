"""An axis that a file declares free is right at every size."""

import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from support import exported, relative_error, run
from torch import nn

import halka
from halka.graph import named_outputs


class Net(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.first, self.last, self.function = nn.Conv2d(3, 4, 1), nn.Conv2d(4, 2, 1), function

    def forward(self, x):
        return self.last(self.function(self.first(x)))


def assert_right_wherever_free(model, folder):
    """Returns whether the height is free, and the export's notes."""
    info = halka.export(model, folder / "model.onnx", torch.randn(2, 3, 64, 64))
    session = onnxruntime.InferenceSession(folder / "model.onnx")
    _, _, height, width = session.get_inputs()[0].shape
    for size in range(16, 130) if isinstance(height, str) else [64]:
        x = torch.randn(1, 3, size, 145 - size if isinstance(width, str) and width != height else size)
        x = x if isinstance(width, str) else torch.randn(1, 3, size, 64)
        with torch.no_grad():
            expected = named_outputs(model(x))
        for (name, exact), found in zip(expected.items(), session.run(None, {"x": x.numpy()}), strict=True):
            assert found.shape == exact.shape, (name, size)
            assert relative_error(torch.from_numpy(found), exact) < 1e-4, (name, size)
    return isinstance(height, str), info.notes


RESIZES = {
    "to a size": lambda x: F.interpolate(x, size=(32, 32)),
    "exact": lambda x: F.interpolate(x, size=(24, 40), mode="nearest-exact"),
    "by a factor": lambda x: F.interpolate(F.interpolate(x, scale_factor=2), scale_factor=0.75),
    "back": lambda x: x + F.interpolate(F.max_pool2d(x, 3, 2, ceil_mode=True), size=x.shape[2:]),
    "bilinear": lambda x: F.interpolate(x, size=(32, 32), mode="bilinear"),
}
PATHS = {
    "a multiple": lambda x: x if x.shape[2] % 8 == 0 else -x,
    "one size": lambda x: -x if x.shape[2] == 48 else x,
    "a threshold": lambda x: -x if x.shape[2] > 120 else x,
    "adaptive pooling": lambda x: F.adaptive_avg_pool2d(x, 4),
    "a share": lambda x: x[:, :, : int(x.shape[2] * 0.7)],
    "a factor that float32 rounds": lambda x: F.interpolate(x, scale_factor=0.7),
}


class Resizes(nn.Conv2d):
    def forward(self, x):
        y = super().forward(x)
        return {name: resize(y) for name, resize in RESIZES.items()}


def test_a_resize_keeps_its_axes_free(tmp_path):
    assert assert_right_wherever_free(Resizes(3, 4, 1), tmp_path) == (True, [])


@pytest.mark.parametrize("name", PATHS)
def test_an_axis_that_would_be_wrong_is_fixed_with_a_note(name, tmp_path):
    free, notes = assert_right_wherever_free(Net(PATHS[name]), tmp_path)
    assert free or "takes only 64 in dimension 2" in notes[0]


def test_a_static_model_follows_or_refuses_a_path_that_it_was_not_traced_on():
    model = Net(PATHS["one size"]).eval()
    small, x = (
        halka.quantize(model, [torch.randn(8, 3, 64, 64)], activations="static"),
        torch.randn(1, 3, 48, 48),
    )
    try:
        assert relative_error(run(small, x), run(model, x)) < 0.1
    except halka.HalkaError as error:
        assert "48" in str(error)


@pytest.mark.parametrize("other_path_at", [0, 640])
def test_a_large_image_is_traced_small_and_the_file_is_right_at_its_own_size(other_path_at, tmp_path):
    model, x = Net(lambda x: -x if x.shape[2] == other_path_at else x), torch.randn(1, 3, 640, 16)
    predict, info = exported(model, tmp_path, x)
    assert relative_error(predict(x), run(model, x)) < 1e-4
    assert any("takes only 640" in note for note in info.notes) == bool(other_path_at)
