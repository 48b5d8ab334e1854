"""halka evaluate, bench and inspect"""

from typing import Any

import halka
from halka.cli.screen import Answer


def evaluate(**arguments: Any) -> Answer:
    found = halka.evaluate(**arguments)
    return Answer(found.model_dump(), found)


def bench(models: list[str] | None, **arguments: Any) -> Answer:
    found = halka.bench(*models or (), **arguments)
    return Answer(found.model_dump(exclude=None if found.profile else {"profile"}), found)


def inspect(**arguments: Any) -> Answer:
    found = halka.inspect(**arguments)
    return Answer(found.model_dump(), found)
