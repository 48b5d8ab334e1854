"""A budget: what a search must keep to, and what it is to make the most of."""

import re
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, model_validator

from halka.spec.steps import Positive, Seconds, Strict, refuse_first

_LEAST_MEMORY = 1000  # bytes. Not even a microcontroller's interpreter runs in less
_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "ki": 2**10, "mi": 2**20, "gi": 2**30}


def _bytes(value: Any) -> Any:
    if not isinstance(value, str):
        return int(value) if isinstance(value, float) and 1 <= value < 2**63 else value
    if not (match := re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*([kmg]i?)?b?\s*", value.lower())):
        raise ValueError("expected bytes, or a size such as '800kB', '26.8MB' or '1GiB'")
    return round(float(match[1]) * _UNITS[match[2] or ""])


Bytes = Annotated[Annotated[int, Field(gt=0)] | None, BeforeValidator(_bytes)]


class Budget(Strict):
    """docs/recipes.md explains each field."""

    max_drop: Annotated[float, Field(ge=0, allow_inf_nan=False)] | None = None
    min_agreement: Annotated[float, Field(gt=0, le=100)] | None = None
    max_size: Bytes = None
    max_memory: Bytes = None
    speedup: Positive | None = None
    prefer: Literal["speed", "size"] = "speed"
    confidence: Annotated[float, Field(ge=0.5, lt=1)] | None = None
    time_limit: Seconds = None
    whole_input: bool = False

    @property
    def limits_quality(self) -> bool:
        return self.max_drop is not None or self.min_agreement is not None

    @property
    def limits_cost(self) -> bool:
        return bool(self.max_size or self.max_memory or self.speedup)

    @property
    def minds_size(self) -> bool:
        return bool(self.max_size or self.max_memory) or self.prefer == "size"

    @property
    def minds_memory(self) -> bool:
        """Whether a smaller file is to need no more than int8's. `max_memory` takes the place of that."""
        bytes_alone = self.prefer == "size" or not (self.limits_quality or self.speedup)
        return bool(self.max_size) and not (bytes_alone or self.max_memory)

    @model_validator(mode="after")
    def _consistent(self) -> "Budget":
        quality = "max_drop or min_agreement"
        problems = {
            "time_limit, prefer, confidence and whole_input steer a search, which needs a budget: give "
            "max_drop, min_agreement, max_size, max_memory or speedup": not (
                self.limits_quality or self.limits_cost
            ),
            f"confidence is about a limit on quality, so give {quality} too": self.confidence
            and not self.limits_quality,
            f"prefer chooses among the models within a limit on quality, so give {quality} too": self.prefer
            != "speed"
            and not self.limits_quality,
            "max_memory is in bytes, so give its unit, as in 20MB": 0
            < (self.max_memory or 0)
            < _LEAST_MEMORY,
            "min_agreement is in percent, so write 98 rather than 0.98": (self.min_agreement or 100) <= 1,
        }
        refuse_first(problems)
        return self
