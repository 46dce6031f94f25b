"""The launches and bytes of a step on the Triton back end."""

import json

import pytest
from small_families import save_family
from toy import Toy

pytest.importorskip("triton")

from vargen import VargenPipeline
from vargen.acceleration import parse_method
from vargen.benchmark.speed.counts import Weightless, count_records, count_step


@pytest.mark.slow
def test_a_step_at_the_xl_shape_is_within_its_budget(vargen):
    options = ["--model", "llamagen-xl-t2i-512", "--random-weights", "--batch", 32]
    rows = [json.loads(line) for line in vargen("speed", *options, "--counts", "--json").lines]
    one, four = (rows.pop(4) for _ in range(2))
    assert (one["sweeps"], four["sweeps"], four["launches"] - one["launches"]) == (1, 4, 3 * 8)
    assert (four["bytes"] - one["bytes"]) / 3 < 0.06 * rows[1]["bytes"]
    keys = ("method", "batch", "window", "launches_around_pass")
    assert [[row[key] for key in keys] for row in rows] == [
        ["ar", 1, 1, 7],
        ["exact", 1, 32, 11],
        ["sjd", 1, 32, 12],
        ["mc-sjd", 1, 32, 12],
        ["ar", 32, 1, 7],
    ]
    for row in rows:
        assert 36 * row["launches_per_layer"] < row["launches"] <= 240
        assert 1.5e9 < row["least_bytes"] < row["bytes"] < 1.15 * row["least_bytes"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("design", "launches"),
    [
        ({}, 6),
        ({"post_norm": True}, 8),
        ({"sandwich_norm": True}, 8),
        ({"modulation": "own", "qk_norm": "layer"}, 8),
    ],
)
def test_no_layer_takes_more_than_eight_launches(design, launches):
    shallow, deep = (
        count_step(Weightless(Toy(layers=layers, **design), "int4"), parse_method("ar"), 1, 3)
        for layers in (2, 3)
    )
    assert deep.launches - shallow.launches == deep.launches_per_layer == launches


@pytest.mark.slow
@pytest.mark.parametrize("family", ["lumina", "rar", "open-magvit2"])
def test_other_families_are_counted(family, tmp_path):
    path, options = save_family(family, tmp_path)
    pipe = VargenPipeline.from_pretrained(path, device="cpu", **options)
    plain, wide, *_ = count_records(pipe, window=4, batch=1)
    assert plain["launches_per_layer"] <= 8
    assert plain["least_bytes"] < plain["bytes"] < wide["bytes"]
