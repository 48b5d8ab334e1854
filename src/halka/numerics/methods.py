"""The ways to ask for a calibration."""

import math
from collections.abc import Sequence
from numbers import Real

from halka.errors import RecipeError

Calibration = str | Sequence[float]
"""The name of a method, or a fixed `(low, high)`."""

_DEFAULT_PERCENTILE = 99.99


def check_calibration(calibration: Calibration) -> None:
    """Raise `RecipeError` unless `calibration` names a method or is a valid range."""
    parse_calibration(calibration)


def parse_calibration(calibration: Calibration) -> tuple[str, tuple[float, ...]]:
    """The method and its numbers: the share kept for "percentile", and the two ends for "fixed"."""
    if not isinstance(calibration, str):
        return "fixed", _fixed_range(calibration)
    if calibration in ("minmax", "mse", "entropy"):
        return calibration, ()
    method, colon, number = calibration.partition(":")
    if method != "percentile":
        raise RecipeError(
            f"Unknown calibration {calibration!r}. Choose from minmax, percentile, percentile:99.9, mse, "
            "entropy, or a fixed range (low, high)."
        )
    try:
        percentile = float(number) if colon else _DEFAULT_PERCENTILE
    except ValueError:
        percentile = math.nan
    if not 50 < percentile <= 100:
        raise RecipeError(f"A percentile is above 50 and at most 100, as in percentile:99.9, not {number!r}.")
    return method, (percentile / 100,)


def _fixed_range(ends: object) -> tuple[float, float]:
    if isinstance(ends, Sequence) and len(ends) == 2 and all(isinstance(end, Real) for end in ends):
        low, high = map(float, ends)
        if -math.inf < low < high < math.inf:
            return low, high
    raise RecipeError(
        f"A fixed calibration range is two finite numbers (low, high) with low < high, not {ends!r}."
    )
