"""Reading the JSON files that name their format and version."""

import json
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from halka.errors import HalkaError, brief

M = TypeVar("M", bound=BaseModel)


def read_stored(kind: type[M], path: Path, format: str, version: int) -> M:
    """A JSON file that names its `format`, of `version` or an earlier one."""
    noun = format.removeprefix("halka-")
    try:
        data = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise HalkaError(f"Cannot read the {noun} {path} ({brief(error)}).") from error
    if not isinstance(data, dict) or data.get("format") != format:
        raise HalkaError(f"{path} is not a halka {noun}.")
    if isinstance(data.get("version"), int) and data["version"] > version:
        raise HalkaError(
            f"{path} has format version {data['version']}, and this halka reads up to {version}. "
            "Upgrade halka."
        )
    try:
        return kind.model_validate(data)
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"]))
        raise HalkaError(f"The {noun} {path} is damaged at '{where}': {first['msg']}.") from error
