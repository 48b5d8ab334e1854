import os

import pytest
import torch

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
