"""Reports, recipes and profiles: each opens whole, and each of their fields has a value in some fixture."""

import dataclasses
import json
from typing import get_args

import pytest
import yaml
from pydantic import BaseModel
from stored_files import FIXTURES, PROFILES, RECIPES, REPORTS, lost, name_of

import halka
from halka.measure.profile import Profile

# A person wrote these, with short forms that halka spells out.
SHORT_FORMS = {FIXTURES / "recipe-v1.yaml", FIXTURES / "recipe-v1-pruning.yaml"}


def fields_of(kind):
    """With the type of each."""
    if isinstance(kind, type) and issubclass(kind, BaseModel):
        return {name: field.annotation for name, field in kind.model_fields.items()}
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        return {field.name: field.type for field in dataclasses.fields(kind)}
    return {}


def declared(kind):
    """The fields of a type, and of all types inside it."""
    for name, inner in fields_of(kind).items():
        yield f"{kind.__name__}.{name}"
        yield from declared(inner)
    for inner in get_args(kind):
        yield from declared(inner)


def held(value):
    """The fields that a file gave, and that are not null, empty, zero or false."""
    for name in getattr(value, "model_fields_set", fields_of(type(value))):
        if inner := getattr(value, name):
            yield f"{type(value).__name__}.{name}"
            yield from held(inner)
    if isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from held(inner)


@pytest.mark.parametrize(
    ("kind", "paths"), [(halka.Report, REPORTS), (halka.Recipe, RECIPES), (Profile, PROFILES)]
)
def test_every_field_has_a_value_in_some_fixture(kind, paths):
    assert set(declared(kind)) - {field for path in paths for field in held(kind.load(path))} == set()


@pytest.mark.parametrize("path", REPORTS, ids=name_of)
def test_a_report_opens_with_nothing_lost_and_is_shown(path):
    report = halka.Report.load(path)
    assert lost(json.loads(path.read_bytes()), json.loads(report.to_json())) == {}
    assert report.model in str(report)


@pytest.mark.parametrize("path", sorted(set(RECIPES) - SHORT_FORMS), ids=name_of)
def test_a_recipe_opens_with_nothing_lost(path):
    assert lost(yaml.safe_load(path.read_bytes()), halka.Recipe.load(path).to_dict()) == {}


@pytest.mark.parametrize("path", PROFILES, ids=name_of)
def test_a_profile_opens_with_nothing_lost(path):
    assert lost(json.loads(path.read_bytes()), Profile.load(path).model_dump(mode="json")) == {}
