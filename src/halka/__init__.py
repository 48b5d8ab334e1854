"""Make a trained neural network smaller and faster, and prove it."""

from halka.errors import HalkaError, HalkaWarning

__version__ = "0.1.0"
__all__ = ["HalkaError", "HalkaWarning"]
