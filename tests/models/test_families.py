"""What LPD, RAR, VAR, Open-MAGVIT2 and Lumina-mGPT must all do, on small models."""

import json
import os
import re
import shutil
from pathlib import Path

import pytest
import torch
from family_kit import assert_every_method_runs, save_small_vq
from PIL import Image
from small_families import save_family
from step_kit import TapeRecorder

from vargen import VargenError, VargenPipeline
from vargen.acceleration import default_method, method_names
from vargen.engine.graphs import Execution
from vargen.models.catalog import TOKENIZERS

FAMILIES = {
    "lpd": "locality",
    "rar": "exact",
    "var": "ar",
    "open-magvit2": "exact",
    "lumina": "exact",
    "lumina-2": "exact",
}
PROMPTS = ["1", "7", "3"]  # class ids, or text


class Small:
    def __init__(self, family, folder):
        self.family, self.folder = family, folder
        self.path, self.options = save_family(family, folder)
        self.pipe = self.load()
        self.flags = ["--model", self.path, "--device", "cpu"]
        self.flags += [word for key, value in self.options.items() for word in (f"--{key}", value)]

    def load(self, path=None, precision="int8", **options):
        options = self.options | options
        return VargenPipeline.from_pretrained(
            path or self.path, device="cpu", precision=precision, **options
        )

    def copy(self, folder):
        shutil.copytree(self.folder, folder, dirs_exist_ok=True)
        return folder / self.path.relative_to(self.folder)


@pytest.fixture(scope="module", params=FAMILIES)
def small(request, tmp_path_factory):
    return Small(request.param, tmp_path_factory.mktemp(request.param))


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))


def test_every_method_that_suits_runs_and_the_others_are_refused(small):
    pipe, suited = small.pipe, method_names(small.pipe.model)
    assert default_method(pipe.model) == FAMILIES[small.family]
    if small.family != "lumina-2":  # slow with its many codes, and the same class as the first
        assert_every_method_runs(pipe, PROMPTS[:2])
    for name in set(method_names()) - set(suited):
        with pytest.raises(VargenError, match=re.escape(f"Choose from: {', '.join(suited)}")):
            pipe("1", method=name)


def test_a_picture_does_not_depend_on_its_batch(small):
    lossy = {"var": "code", "lpd": "locality:steps=5"}.get(small.family, "zipar:window=2")
    for method in (None, lossy):
        together, alone = (
            small.pipe(PROMPTS, method=method, seed=5, batch_size=size, output_type="pt")
            for size in (2, 1)
        )
        assert torch.equal(together.tokens, alone.tokens)
        assert torch.equal(together.images, alone.images)
    assert torch.equal(small.pipe.decode(alone.tokens, "pt"), alone.images)
    assert not torch.equal(alone.tokens[0], small.pipe("1", method=lossy, seed=6).tokens[0])


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_16_bits_mostly_draw_the_first_token_of_fp32(small, precision):
    half, full = (
        small.load(precision=one)(PROMPTS, method="ar", seed=0, output_type="tokens").tokens
        for one in (precision, "fp32")
    )
    assert (half.flatten(1)[:, 0] == full.flatten(1)[:, 0]).sum() >= 2


def test_a_programs_default_dtype_does_not_change_the_picture(small):
    expected = small.pipe("1", seed=0, output_type="pt").images
    torch.set_default_dtype(torch.bfloat16)
    try:
        assert torch.equal(small.load()("1", seed=0, output_type="pt").images, expected)
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.filterwarnings("error::vargen.utils.errors.VargenWarning")  # no silent fallback
def test_its_steps_can_be_recorded_as_on_a_gpu(small, monkeypatch):
    monkeypatch.setattr("vargen.engine.noise.load_kernel", lambda: None)  # a tape cannot see C
    eager, recorded = (small.load(precision="fp32") for _ in range(2))
    recorded.loaded_model.execution = Execution(recorder=TapeRecorder)
    method = {"var": "code", "lpd": "locality"}.get(small.family, "exact:window=3")
    options = {"method": method, "seed": 0, "batch_size": 2, "output_type": "tokens"}
    assert torch.equal(recorded(PROMPTS, **options).tokens, eager(PROMPTS, **options).tokens)


def test_generate_compare_bench_and_audit(small, vargen):
    [line] = vargen("generate", "1", "--json", *small.flags).lines
    side = small.pipe.model.grid[0] * small.pipe.model.scale
    assert Image.open(json.loads(line)["path"]).size == (side, side)
    methods = ["--method", "ar", "--method", "zipar"] * small.family.startswith("lumina")
    vargen("compare", "1", "--output", "sheet.png", *methods, *small.flags)
    assert Path("sheet.png").exists()
    method = "exact:window=4" if FAMILIES[small.family] == "exact" else "ar"
    quick = ["--num-images", 2, "--features", "none", "--latency-images", 0]
    vargen("bench", "--method", method, *quick, "--output", "run", *small.flags)
    assert json.loads(Path("run/report.json").read_text())["rows"][-1]["identical_to_ar"] == 1
    [line] = vargen("audit", "--method", method, "--num-images", 6, "--json", *small.flags).lines
    assert json.loads(line)["p_value"] > 1e-3


def test_a_damaged_file_is_named(small, tmp_path):
    path = small.copy(tmp_path)
    weights = path / "model.safetensors" if path.is_dir() else path
    os.truncate(weights, weights.stat().st_size // 2)
    with pytest.raises(VargenError, match=f"{weights.name} is truncated"):
        small.load(path)
    weights.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n")
    with pytest.raises(VargenError, match="git lfs pull"):
        small.load(path)


def test_a_missing_or_wrong_tokenizer_is_named(small, tmp_path):
    path = small.copy(tmp_path)
    own = tmp_path / TOKENIZERS.get(small.family, TOKENIZERS["llamagen-class"]).name
    if small.family == "open-magvit2":  # it lies inside the generator's file
        weights = torch.load(path)["state_dict"]
        torch.save({key: x for key, x in weights.items() if "first_stage" not in key}, path)
    else:
        with pytest.raises(VargenError, match="image tokenizer, not a generator"):
            small.load(own)
        own.unlink()
    with pytest.raises(VargenError, match=f"Put {own.name} beside"):
        small.load(path)("1")
    save_small_vq(own, codes=300)
    message = "300 codes of 16 px" if small.family == "lpd" else "is LlamaGen's VQ, but .* needs"
    with pytest.raises(VargenError, match=message):
        small.load(path)("1")
    with pytest.raises(VargenError, match=message):
        small.load(tokenizer=own)


def test_options_that_do_not_apply_are_refused(small):
    with pytest.raises(VargenError, match="text_encoder"):
        small.load(text_encoder="a/b")
    with pytest.raises(VargenError, match="heads"):
        small.load(heads=7)
    with pytest.raises(VargenError, match="size"):
        small.load(size=100)
    unread = "second_temperature" if small.family == "rar" else "guidance_power"
    with pytest.raises(VargenError, match=f"{unread} has no meaning"):
        small.pipe("1", **{unread: 2})
