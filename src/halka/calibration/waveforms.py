"""Outputs that are sound. The least error shifts its phase, which no one hears, so spectra are compared."""

from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch import Tensor

_SHORTEST = 4096  # values: a quarter of a second of speech
_SMOOTH = 0.75  # the least correlation of each value with the next
_WINDOW, _BAND = 512, (8, 2)  # values; and the bins and frames in a band


def _is_waveform(x: Tensor) -> bool:
    """One long channel for each sample, which swings smoothly about zero."""
    if not (x.is_floating_point() and x.ndim and x.shape[-1] >= _SHORTEST and set(x.shape[1:-1]) <= {1}):
        return False
    x = x.detach().float()
    power = x.square().mean()
    return bool(x.mean().square() < 0.01 * power and (x[..., 1:] * x[..., :-1]).mean() > _SMOOTH * power)


def as_heard(found: Tensor, exact: Tensor, inputs: Iterable[Tensor]) -> tuple[Tensor, Tensor]:
    """Spectrograms, if the model makes sound. One that filters a signal must keep its phase too."""
    if not _is_waveform(exact) or any(map(_is_waveform, inputs)):
        return found, exact
    return _spectrogram(found), _spectrogram(exact)


def _spectrogram(x: Tensor) -> Tensor:
    """[samples, 1, magnitudes], in bands that are too wide to tell the harmonics of a voice apart."""
    window = torch.hann_window(_WINDOW, device=x.device)
    spectra = torch.stft(x.float().reshape(-1, x.shape[-1]), _WINDOW, window=window, return_complex=True)
    power = F.avg_pool2d(torch.view_as_real(spectra).square().sum(-1), _BAND)
    return (power + 1e-12).sqrt().reshape(len(spectra), 1, -1)
