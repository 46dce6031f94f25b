"""Each kind of device has its own default window, and a picture records the one that drew it."""

import itertools
import json
import time
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from PIL import Image
from toy import toy_pipeline

from vargen import VargenError, VargenPipeline
from vargen.acceleration import MethodType, Option, parse_method, register_method, registry
from vargen.acceleration.decoder import PlainDecoder, RasterDecoder
from vargen.acceleration.methods import CPU_WINDOW
from vargen.engine.backends.triton.backend import TritonBackend
from vargen.png import read_settings, save_image

PAPERS = {"sjd": 16, "mc-sjd": 32, "gsd": 16, "lantern": 16, "lantern++": 58}


def network(device, batch_invariant=False):
    backend = SimpleNamespace(batch_invariant=batch_invariant)
    return SimpleNamespace(device=torch.device(device), backend=backend)


def window(method, *machine):
    return parse_method(method).resolved(network(*machine)).options["window"]


@pytest.mark.parametrize("name", PAPERS)
def test_gpus_keep_the_papers_window_and_a_cpu_has_its_own(name):
    assert window(name, "cuda") == window(name, "mps", True) == PAPERS[name]
    assert window(name, "cpu") == window(name, "cpu", True) == CPU_WINDOW[name] < PAPERS[name]
    assert window(f"{name}:window=Paper", "cpu") == PAPERS[name]


@pytest.mark.parametrize("name", ["exact", "zipar", "zip-jacobi"])
def test_a_window_that_was_never_published_is_refused(name):
    with pytest.raises(VargenError, match=f"{name} has no published window"):
        parse_method(f"{name}:window=paper")


def test_exact_is_left_to_the_clock_only_on_an_invariant_back_end():
    assert window("exact", "cuda", TritonBackend.batch_invariant) is None
    assert (window("exact", "cuda"), window("exact:window=3", "cuda", True)) == (16, 3)
    tuned, fixed = (toy_pipeline(precision)("a").settings[0] for precision in ("int8", "fp32"))
    assert "window" not in tuned.method
    assert parse_method(fixed.method).given["window"] == CPU_WINDOW["exact"]


@pytest.mark.parametrize("name", [*PAPERS, "zip-jacobi"])
def test_a_picture_records_its_window_whatever_the_batch(name):
    pipe = toy_pipeline("int8", rows=4, columns=4, vocab=8)
    alone, batched = (pipe(["a"] * 5, method=name, seed=0, batch_size=n) for n in (1, 5))
    assert alone.tokens.equal(batched.tokens)
    assert parse_method(batched.settings[0].method).given["window"] == CPU_WINDOW[name]


def test_a_plug_in_has_defaults_for_each_device_and_a_published_one(monkeypatch):
    monkeypatch.setattr(registry, "METHODS", dict(registry.METHODS))
    sizes = []

    def build(setup, size):
        sizes.append(size)
        return PlainDecoder(setup)

    option = Option(8, limits=(1, 64), cpu=2, paper=12)
    register_method(MethodType("mine", "Mine", "lossless", build, {"size": option}))
    drawn = [toy_pipeline()("a", method=x).settings[0].method for x in ("mine", "mine:size=paper")]
    assert (drawn, sizes) == (["mine:size=2", "mine:size=12"], [2, 12])
    assert str(parse_method("mine").resolved(network("cuda"))) == "mine:size=8"


def test_at_bf16_one_command_draws_one_picture_whatever_the_clock_does(vargen, monkeypatch):
    step, now = RasterDecoder.run, itertools.count(time.perf_counter(), 1e-9)
    widths, elapsed = [], [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: next(now) + elapsed[0])

    def generate(name, cost, *arguments):
        def timed(self, feed, *rest):
            widths.append(feed.tokens.shape[1])
            elapsed[0] += cost(widths[-1])
            return step(self, feed, *rest)

        monkeypatch.setattr(RasterDecoder, "run", timed)
        vargen("generate", *arguments, "--output", name)
        return Image.open(name).tobytes()

    command = ("fox", "--seed", 3, "--precision", "bf16", "--device", "cpu")
    wide_is_free = generate("free.png", lambda width: 0.01, *command)
    assert generate("dear.png", lambda width: 0.01 * width**2, *command) == wide_is_free
    assert generate("again.png", lambda width: 0.01, "--from", "dear.png") == wide_is_free
    assert set(widths) == {CPU_WINDOW["exact"]}
    assert f"window={widths[0]}," in read_settings(Path("free.png")).method


def test_an_older_picture_whose_window_followed_the_clock_is_redrawn_with_a_warning(vargen):
    drawn = next(
        VargenPipeline.from_pretrained("mini", device="cpu", precision="fp32").stream("fox", seed=0)
    )
    save_image(drawn.image, "new.png", drawn.settings)
    save_image(drawn.image, "old.png", replace(drawn.settings, method="exact:init=sample-left"))
    said = [vargen("generate", "--from", name).err for name in ("new.png", "old.png")]
    assert ["does not record its window" in text for text in said] == [False, True]


def test_the_manual_gives_the_default_windows():
    manual = (Path(__file__).parents[2] / "docs" / "methods.md").read_text()
    for name, cpu in CPU_WINDOW.items():
        option = parse_method(name).accepted["window"]
        cells = f"| {cpu} | {option.default} | {option.paper or 'refused'} |"
        assert any(x.startswith(f"| `{name}`") and x.endswith(cells) for x in manual.splitlines())


def test_the_methods_command_shows_all_three_windows(vargen):
    listed = {row["name"]: row for row in map(json.loads, vargen("methods", "--json").lines)}
    shown, cpu = listed["mc-sjd"]["options"]["window"], CPU_WINDOW["mc-sjd"]
    assert (shown["cpu"], shown["default"], shown["paper"]) == (cpu, 32, 32)
    assert f"default {cpu} on a CPU and 32 on a GPU; window=paper is 32" in vargen("methods").out
