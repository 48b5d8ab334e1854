import pytest
import torch
import torch.nn.functional as F
from support import batches, relative_error, run, stock_program, with_statistics
from torch import nn

import halka
from halka.backends.executorch.volumes import VolumesAsImages

LAYERS = [
    nn.Conv3d(4, 6, 3),
    nn.Conv3d(4, 6, (3, 1, 2), stride=(2, 1, 3), padding=(2, 0, 1), dilation=(2, 1, 1), groups=2, bias=False),
    nn.Conv3d(4, 4, (2, 3, 3), padding="same", groups=4),
    nn.Conv3d(4, 2, 3, padding=1, padding_mode="circular"),
    nn.ConvTranspose3d(4, 6, 2, stride=2),
    nn.ConvTranspose3d(4, 6, 3, stride=(2, 1, 3), padding=1, output_padding=(1, 0, 2), groups=2, dilation=2),
    nn.MaxPool3d(2),
    nn.MaxPool3d((3, 2, 2), stride=2, padding=1, ceil_mode=True),
    nn.AvgPool3d(3, 2, 1, count_include_pad=False),
    nn.AvgPool3d(2, divisor_override=3),
    nn.AdaptiveAvgPool3d((2, None, 3)),
]


@pytest.mark.parametrize("layer", LAYERS, ids=str)
def test_each_spelling_is_pytorchs_own_operator(layer):
    for x in (torch.randn(2, 4, 7, 8, 9), torch.randn(4, 6, 5, 8)):
        with VolumesAsImages():
            found = layer(x)
        torch.testing.assert_close(found, layer(x), atol=1e-5, rtol=1e-4)


class Video(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm = nn.Conv3d(2, 8, 3, padding=1), nn.BatchNorm3d(8)
        self.second, self.up = nn.Conv3d(8, 8, 3, padding=1), nn.ConvTranspose3d(8, 8, 2, stride=2)
        self.head = nn.Linear(8, 5)

    def forward(self, clip):
        y = self.up(self.second(F.max_pool3d(self.norm(self.first(clip)).relu(), 2)).relu())
        return self.head(F.adaptive_avg_pool3d(y, 1).flatten(1))


def test_a_video_network_runs_in_executorch(tmp_path):
    model, data = with_statistics(Video()), batches(4, 2, 4, 8, 8)
    small = halka.quantize(model, data, recipe="int8", target="executorch")
    halka.export(small, tmp_path / "m.pte", data[0])
    for x in (data[1][:1], data[2]):
        assert relative_error(stock_program(tmp_path / "m.pte")(x), run(model, x)) < 0.03
