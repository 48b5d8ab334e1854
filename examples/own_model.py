"""Compress your own model, with the DataLoaders that you already have.

    python examples/own_model.py

It trains a small CNN on scikit-learn's digits, and writes its int8 ONNX file and a report to out/digits.
"""

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

import halka

torch.manual_seed(0)
digits = load_digits()
images = torch.tensor(digits.images, dtype=torch.float32).unsqueeze(1) / 16
images = nn.functional.interpolate(images, size=16, mode="bilinear")  # at 8 × 8, a call is mostly overhead
train, test = random_split(TensorDataset(images, torch.tensor(digits.target)), [0.75, 0.25])
train_loader = DataLoader(train, batch_size=32, shuffle=True)
test_loader = DataLoader(test, batch_size=128)

model = nn.Sequential(
    nn.Conv2d(1, 32, 3, padding=1),
    nn.BatchNorm2d(32),
    nn.ReLU(),
    nn.Conv2d(32, 64, 3, padding=1),
    nn.BatchNorm2d(64),
    nn.ReLU(),
    nn.MaxPool2d(4),
    nn.Flatten(),
    nn.Linear(64 * 4 * 4, 10),
)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
for _ in range(2):
    for inputs, labels in train_loader:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs), labels).backward()
        optimizer.step()

# The first loader calibrates. The second only measures the exported file beside the original.
result = halka.compress(model.eval(), train_loader, eval_data=test_loader)
print(result.report)
result.save("out/digits")
