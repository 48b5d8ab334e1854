"""Finding and comparing the files in tests/fixtures. Never write one again: add another beside it."""

from pathlib import Path

FIXTURES = Path(__file__).parent / "fixtures"
RECIPES = sorted(FIXTURES.rglob("recipe*.yaml"))
REPORTS = sorted(FIXTURES.rglob("report*.json"))
PROFILES = sorted(FIXTURES.rglob("profile*.json"))


def name_of(path):
    return path.relative_to(FIXTURES).as_posix()


def leaves(value, path=()):
    """Each plain value in JSON data, by its keys and positions."""
    if not isinstance(value, dict | list):
        return {path: value}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return {place: leaf for key, item in items for place, leaf in leaves(item, (*path, key)).items()}


def lost(stored, written_again):
    """The stored values that are gone, or have changed."""
    return dict(leaves(stored).items() - leaves(written_again).items())
