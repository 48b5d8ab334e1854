"""Prune and quantize a model, then win its accuracy back in your own training loop.

    python examples/training_loop.py

It uses scikit-learn's digits, and writes out/trained.onnx. docs/pruning-and-training.md explains each call.
"""

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

import halka

torch.manual_seed(0)
digits = load_digits()
pixels = torch.tensor(digits.data, dtype=torch.float32) / 16
train, test = random_split(TensorDataset(pixels, torch.tensor(digits.target)), [0.75, 0.25])
loader = DataLoader(train, batch_size=32, shuffle=True)
test_pixels, test_labels = test[:]


def fit(model: nn.Module, epochs: int) -> None:
    """An ordinary loop, which knows nothing of halka."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs * len(loader))
    for _ in range(epochs):
        for inputs, labels in loader:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(inputs), labels).backward()
            optimizer.step()
            schedule.step()


@torch.no_grad()
def show(name: str, model: nn.Module) -> None:
    accuracy = (model(test_pixels).argmax(1) == test_labels).float().mean()
    print(f"{name}: {accuracy:.1%}")


model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 10))
fit(model, epochs=15)
show("float", model)

small = halka.prune(model, structure="weights", amount=0.9)
small = halka.quantize(small, loader, weights="int4", activations="static")
show("90% zeros, 4 bits", small)

student = halka.make_trainable(small)  # each call masks and rounds its weights anew
fit(student, epochs=10)
small = halka.freeze(student)
show("after training", small)

halka.export(small, "out/trained.onnx", test_pixels)
