"""Train a keyword spotter, fit it into a microcontroller's flash and RAM, and run the file.

    pip install ".[litert,audio]" pymicro-features
    python examples/keyword_spotter.py CLIPS

CLIPS has a folder of one-second recordings for each word, as the Speech Commands data set has. The features
are those of TensorFlow Lite Micro's audio front end, which pymicro-features wraps. Firmware can compute the
same: 16 kHz, windows of 30 ms every 10 ms, 40 bands from 125 to 7,500 Hz, noise reduction and gain control,
and its integers divided by 25.6. Every other window is read.
"""

import argparse
from pathlib import Path

import numpy as np
import soundfile
import torch
from pymicro_features import MicroFrontend
from scipy.signal import resample_poly
from tflite_micro import runtime
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

import halka

RATE, STEP = 16000, 160

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("clips", type=Path)
parser.add_argument("--epochs", type=int, default=15)
parser.add_argument("--max-size", default="16kB")
parser.add_argument("--max-memory", default="12kB")
parser.add_argument("--time-limit", default="5m")
given = parser.parse_args()


def features(file):
    """[1, 49 windows, 40 bands]"""
    wave, rate = soundfile.read(file, always_2d=True)
    wave = resample_poly(wave.mean(1), RATE, rate)[:RATE]
    samples = (32767 * np.pad(wave, (0, RATE - len(wave))).clip(-1, 1)).astype("<i2")
    front_end = MicroFrontend()
    windows = [front_end.process_samples(part.tobytes()).features for part in samples.reshape(-1, STEP)]
    return torch.tensor([window for window in windows if window][::2])[None]


files = sorted(given.clips.glob("[!_]*/*.wav"))
if not files:
    parser.error(f"{given.clips} has no folders with .wav files")
words = sorted({file.parent.name for file in files})
labels = torch.tensor([words.index(file.parent.name) for file in files])
torch.manual_seed(0)
train, dev, test = random_split(
    TensorDataset(torch.stack(list(map(features, files))), labels), [0.8, 0.1, 0.1]
)


def unit(*shape, **more):
    return nn.Sequential(conv := nn.Conv2d(*shape, **more), nn.BatchNorm2d(conv.out_channels), nn.ReLU())


class Spotter(nn.Sequential):
    """The names in model.h begin with this class's."""


model = Spotter(unit(1, 64, (9, 8), stride=(2, 4)))
for _ in range(3):
    model.extend([unit(64, 64, 3, padding=1, groups=64), unit(64, 64, 1)])
model.extend([nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, len(words))])

loader = DataLoader(train, batch_size=32, shuffle=True)
optimizer = torch.optim.AdamW(model.parameters())
schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=given.epochs * len(loader))
for _ in range(given.epochs):
    for inputs, wanted in loader:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs), wanted).backward()
        optimizer.step()
        schedule.step()

limits = {"max_size": given.max_size, "max_memory": given.max_memory, "time_limit": given.time_limit}
result = halka.compress(
    model.eval(),
    loader,
    eval_data=DataLoader(dev, batch_size=64),
    target="litert",
    out="out/spotter",
    **limits,
)
print(result.report)

# What the firmware does, in the same interpreter and within the same arena.
arena = result.report.compressed.working_memory_bytes
interpreter = runtime.Interpreter.from_file("out/spotter/model.tflite", arena_size=arena)
grid, right = interpreter.get_input_details(0)["quantization_parameters"], 0
for spectrogram, label in test:
    codes = np.rint(spectrogram.numpy() / grid["scales"]) + grid["zero_points"]
    interpreter.set_input(codes.clip(-128, 127).astype(np.int8).reshape(1, 49, 40, 1), 0)
    interpreter.invoke()
    right += int(interpreter.get_output(0).argmax() == label)
print(f"On {len(test)} clips that neither training nor halka saw: {right / len(test):.1%} right.")
