import json
from dataclasses import replace

import pytest

from halka.errors import RecipeError
from halka.numerics import Format, check_calibration


@pytest.mark.parametrize(
    ("format", "name", "kind", "bits", "code_range", "scaled"),
    [
        (Format(), "int8", "int", 8, (-127, 127), True),
        (Format(limit=64), "int8", "int", 8, (-64, 64), True),
        (Format("int2"), "int2", "int", 2, (-1, 1), True),
        (Format("int16", symmetric=False), "int16", "int", 16, (0, 65535), True),
        (Format("FP8"), "fp8_e4m3", "float", 8, (0, 255), True),
        (Format("e5m10"), "fp16", "float", 16, (0, 65535), False),
        (Format("e4m4"), "e4m4", "float", 9, (0, 511), False),
        (Format("tf32"), "tf32", "float", 19, (0, 2**19 - 1), False),
        (Format("pow2"), "pow2_4", "codebook", 4, (0, 15), True),
        (Format("kmeans1"), "kmeans1", "codebook", 1, (0, 1), True),
    ],
)
def test_properties(format, name, kind, bits, code_range, scaled):
    assert (format.name, format.kind, format.bits) == (name, kind, bits)
    assert (format.code_range, format.scaled) == (code_range, scaled)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"name": "int9"}, "int2 to int8"),
        ({"name": "e9m3"}, "2 to 8 exponent bits"),
        ({"name": "nf4", "symmetric": False}, "can be asymmetric"),
        ({"symmetric": "no"}, "True, False"),
        ({"granularity": "row"}, "tensor, channel, group, token"),
        ({"granularity": "group"}, "group_size"),
        ({"granularity": "tensor", "group_size": 32}, "goes with granularity 'group'"),
        ({"group_size": 0}, "positive"),
        ({"name": "fp16", "group_size": 32}, "plain cast"),
        ({"rounding": "up"}, "nearest, truncate, stochastic"),
        ({"limit": 128}, "1 to 127"),
        ({"limit": 64, "symmetric": False}, "symmetric integers"),
        ({"scale_dtype": "fp8"}, "fp32, fp16, bf16"),
        ({"bits": 4}, "no option 'bits'"),
    ],
)
def test_an_invalid_format_names_the_choices(options, message):
    with pytest.raises(RecipeError, match=message):
        Format.from_dict(options)


def test_a_dict_omits_defaults_and_survives_json():
    format = Format("int4", symmetric=False, group_size=32)
    assert format.to_dict() == {"name": "int4", "symmetric": False, "group_size": 32}
    assert Format.from_dict(json.loads(json.dumps(format.to_dict()))) == format
    assert str(format) == "int4, asymmetric, groups of 32"


def test_replace():
    grouped = replace(Format("int4"), group_size=16)
    assert grouped.granularity == "group"
    assert replace(grouped, name="nf4") == Format("nf4", group_size=16)
    assert replace(grouped, granularity="channel", group_size=None) == Format("int4")


@pytest.mark.parametrize(
    "calibration",
    [
        "kl",
        "mse:2",
        "percentile:",
        "percentile:0.999",
        "percentile:101",
        (1, 1),
        (0, float("inf")),
        (1,),
        None,
    ],
)
def test_a_bad_calibration_is_refused(calibration):
    with pytest.raises(RecipeError):
        check_calibration(calibration)
