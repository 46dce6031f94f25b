"""On the CPU kernel a seed gives one picture, whatever the processor and the caller's settings."""

import json
import os
import subprocess
import sys
from contextlib import contextmanager
from functools import partial

import numpy as np
import portability_kit
import pytest
import torch
from family_kit import save_t5
from PIL import Image

from vargen import VargenError, VargenPipeline
from vargen.engine.backends.cpu.weight_cache import cached_weights
from vargen.png import read_settings, save_image
from vargen.utils.arithmetic import computing

# Each makes torch's libraries take the code that they would on some other processor.
OLDEST = {"MKL_CBWR": "COMPATIBLE", "ATEN_CPU_CAPABILITY": "default", "ONEDNN_MAX_CPU_ISA": "SSE41"}
AVX2 = {"MKL_CBWR": "AVX2", "ATEN_CPU_CAPABILITY": "avx2", "VARGEN_KERNEL": "avx2"}


@contextmanager
def setting(change, value, usual):
    change(value)
    try:
        yield
    finally:
        change(usual)


SETTINGS = {
    "autocast": partial(torch.autocast, "cpu"),
    "matmul precision": partial(setting, torch.set_float32_matmul_precision, "medium", "highest"),
    "default dtype": partial(setting, torch.set_default_dtype, torch.bfloat16, torch.float32),
    "default device": partial(setting, torch.set_default_device, "meta", None),
}


def run(environment, *arguments):
    if "VARGEN_KERNEL" in environment and torch.backends.cpu.get_cpu_capability()[:3] != "AVX":
        pytest.skip("needs a processor with AVX2")
    command, environment = [sys.executable, *map(str, arguments)], os.environ | environment
    return subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE).stdout


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return portability_kit.save_models(tmp_path_factory.mktemp("models"))


@pytest.fixture(scope="module")
def digests(models):
    return portability_kit.digests(models)


@pytest.mark.parametrize(
    "environment", [OLDEST | {"OMP_NUM_THREADS": "1"}, AVX2], ids=["oldest", "avx2"]
)
def test_no_familys_tables_or_tokens_depend_on_the_processor(
    models, digests, environment, tmp_path
):
    (listed := tmp_path / "models.json").write_text(json.dumps(models, default=str))
    assert json.loads(run(environment, portability_kit.__file__, listed)) == digests


@pytest.mark.parametrize("name", SETTINGS)
def test_no_familys_tables_or_tokens_depend_on_the_callers_settings(models, digests, name):
    with SETTINGS[name]():
        assert portability_kit.digests(models) == digests


@pytest.mark.parametrize(
    "environment", [{"MKL_CBWR": "COMPATIBLE"}, {"VARGEN_KERNEL": "avx2"}], ids=["mkl", "kernel"]
)
def test_the_readmes_first_command_draws_the_same_on_another_processor(mini, environment, tmp_path):
    options = ("--seed", 0, "--num-images", 8, "--device", "cpu", "--output", tmp_path)
    run(environment, "-m", "vargen", "generate", "red apple", *options)
    expected = mini("red apple", seed=0, num_images_per_prompt=8).images
    drawn = {read_settings(path).seed: path for path in tmp_path.glob("*.png")}
    for seed, image in enumerate(expected):
        with Image.open(drawn[seed]) as other:
            # The decoder may round a pixel the other way; another token would change it far more.
            assert np.abs(np.asarray(other, int) - np.asarray(image)).max() <= 1


@pytest.mark.parametrize("name", SETTINGS)
def test_t5_the_encoders_and_the_decoders_ignore_the_callers_settings(models, name, tmp_path):
    save_t5(tmp_path / "t5")
    captioned, options, _ = models["llamagen-t2i"]
    photo = Image.effect_mandelbrot((128, 128), (-2, -1.5, 1, 1.5), 50)

    def results():
        found = []
        for source, more in (
            ("mini", {}),
            (captioned, options | {"text_encoder": tmp_path / "t5"}),
        ):
            pipe = VargenPipeline.from_pretrained(source, device="cpu", precision="fp32", **more)
            out = pipe("red apple", seed=0, method="ar", output_type="pt", output_logprobs=True)
            found += [out.images, out.logprobs, pipe.decode(pipe.encode(photo), "pt")]
        return found

    expected = results()
    with SETTINGS[name]():
        found = results()
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_the_callers_settings_hold_in_its_callbacks_and_afterwards(mini):
    def note(*_):
        seen.add((torch.is_autocast_enabled("cpu"), torch.get_float32_matmul_precision()))

    seen = set()
    with SETTINGS["autocast"](), SETTINGS["matmul precision"]():
        for _ in mini.stream(["fox", "rocket"], seed=0, on_progress=note):
            note()
        note()
    assert seen == {(True, "medium")}


def test_a_picture_records_its_arithmetic_and_from_restores_it(vargen):
    pipe = VargenPipeline.from_pretrained("mini", device="cpu")
    prompts, options = list(pipe.model.examples[:8]), {"seed": 0, "method": "ar"}
    new, old = pipe(prompts, **options), pipe.to(arithmetic=1)(prompts, **options)
    index = (new.tokens != old.tokens).flatten(1).any(1).nonzero()[0, 0]
    for arithmetic, out in ((1, old), (2, new)):
        save_image(out.images[index], f"{arithmetic}.png", out.settings[index])
        assert read_settings(f"{arithmetic}.png").arithmetic == arithmetic
        vargen("generate", "--from", f"{arithmetic}.png", "--output", "again.png", "--overwrite")
        with Image.open("again.png") as again:
            assert again.tobytes() == out.images[index].tobytes()
    with pytest.raises(VargenError, match="arithmetic"):
        pipe.to(arithmetic=3)


def test_the_weight_cache_keeps_the_arithmetics_apart(monkeypatch, tmp_path):
    monkeypatch.setattr("vargen.engine.backends.cpu.weight_cache.MIN_WEIGHTS", 0)
    monkeypatch.setenv("VARGEN_CACHE", str(tmp_path))
    made = []
    model = VargenPipeline.from_pretrained("mini", device="cpu").model
    for arithmetic in (1, 1, 2, 2):
        with computing(arithmetic, torch.device("cpu")):
            cached_weights(model, lambda x=arithmetic: made.append(x) or {"a": torch.ones(1)}, 8)
    assert made == [1, 2]
