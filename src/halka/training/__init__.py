"""Training a compressed model: trainable stores, data, losses, schedules and the loop."""

from halka.training.convert import freeze_model, frozen, trainable_copy
from halka.training.objective import Loss
from halka.training.run import TrainingData, train_model

__all__ = ["Loss", "TrainingData", "freeze_model", "frozen", "train_model", "trainable_copy"]
