"""The options that photographs need, and the script that prepares CIFAR-10."""

import json
import runpy
import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from training_support import FLAGS

from vargen import VargenPipeline
from vargen.models.catalog import BUNDLED
from vargen.models.conditioning.words import Terms
from vargen.models.transformer.core import causal_attention
from vargen.tokenizers.patches import to_patches
from vargen.training.captions import captioned_images, list_terms
from vargen.training.corpus import Corpus, signed
from vargen.training.network import blockwise_attention
from vargen.training.recipe import HEAD_SIZE, PATCH, Recipe

SCRIPT = runpy.run_path(str(Path(__file__).parents[2] / "scripts" / "prepare_cifar.py"))


def test_without_softness_or_corruption_a_batch_is_its_images_nearest_codes():
    generator = torch.Generator().manual_seed(0)
    pixels = torch.randint(256, (6, 3, 16, 16), generator=generator, dtype=torch.uint8)
    codebook = torch.randn(16, 3 * PATCH**2, generator=generator) / 2
    corpus = Corpus(pixels, ["dot"] * 6, Terms(words=["dot"]), codebook, Recipe(size=16))
    batch = corpus.batch(3, corruption=0, softness=0)
    patches = to_patches(signed(pixels[batch.pictures]), PATCH).flatten(1, 2)
    nearest = (patches[:, :, None] - codebook).square().sum(-1).argmin(-1)
    assert batch.inputs.equal(nearest)
    assert batch.targets.equal(nearest[..., None])
    assert (batch.weights == 1).all()
    assert not corpus.batch(3, corruption=1, softness=0).inputs.equal(nearest)


def test_attention_by_blocks_is_causal_attention():
    parts = torch.randn(3, 1, 2, 150, HEAD_SIZE, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(blockwise_attention(*parts), causal_attention(*parts))


def test_bf16_learns_and_the_chosen_guidance_outlives_a_resume(vargen, data):
    flags = (*FLAGS, "--softness", 0, "--corruption", 0, "--map-channels", 2, "-o", "model")
    vargen("train", data, *flags, "--steps", 59, "--precision", "bf16", "--guidance-scale", 3)
    vargen("train", data, *flags, "--steps", 60)
    pipe = VargenPipeline.from_pretrained("model")
    assert pipe.model.defaults.guidance_scale == 3
    red, _, blue = pipe("blue square", seed=0).images[0].getpixel((8, 8))
    assert blue - red > 150


def test_a_new_folder_has_the_entries_of_its_released_format(vargen, data):
    vargen("train", data, *FLAGS, "--steps", 1, "-o", "model")
    folders = Path("model"), Path(__file__).parents[1] / "released" / "2aeb560" / "model"
    new, old = (json.loads((folder / "config.json").read_text()) for folder in folders)
    assert new["format_version"] == old["format_version"]
    assert (set(new), set(new["core"])) == (set(old), set(old["core"]))


@pytest.mark.parametrize("form", ["binary", "npm"])
def test_both_forms_of_cifar_give_the_same_captioned_images(tmp_path, form):
    pixels = np.random.default_rng(0).integers(256, size=(6, 32, 32, 3), dtype=np.uint8)
    labels, source = [3, 0, 9, 1, 1, 8], tmp_path / "source"
    source.mkdir()
    names = [name for split in SCRIPT["BATCHES"].values() for name in split]
    for name, image, label in zip(names, pixels, labels, strict=True):
        if form == "binary":
            planes = image.transpose(2, 0, 1).tobytes()
            (source / f"{name}.bin").write_bytes(bytes([label]) + planes)
        else:
            Image.fromarray(image.reshape(1, -1, 3)).save(source / f"{name}.png")
    if form == "npm":
        (source / "train_lables.json").write_text(json.dumps(labels[:5]))
        (source / "test_lables.json").write_text(json.dumps(labels[5:]))
    else:
        with tarfile.open(tmp_path / "cifar.tar.gz", "w:gz") as archive:
            archive.add(source, "cifar-10-batches-bin")
        source = tmp_path / "cifar.tar.gz"
    SCRIPT["prepare"](source, tmp_path / "out")

    pairs = captioned_images(tmp_path / "out" / "train")
    assert [text for _, text in pairs] == ["airplane", "automobile", "automobile", "cat", "truck"]
    assert all(np.array_equal(Image.open(path), pixels[int(path.stem)]) for path, _ in pairs)
    assert np.array_equal(Image.open(tmp_path / "out/test/ship/00000.png"), pixels[5])
    assert list_terms(tmp_path / "out" / "train", ["cat"]).names == list(SCRIPT["CLASSES"])
    with pytest.raises(SystemExit, match="not empty"):
        SCRIPT["prepare"](source, tmp_path / "out")
    with pytest.raises(SystemExit, match="it lacks"):
        SCRIPT["prepare"](tmp_path / "out", tmp_path / "other")


@pytest.mark.parametrize(("name", "most"), [("mini-photo", 8e6), ("mini-photo-2", 10e6)])
def test_mini_photo_is_small_and_draws_its_classes(name, most):
    assert sum(path.stat().st_size for path in (BUNDLED / name).iterdir()) < most
    pipe = VargenPipeline.from_pretrained(name, device="cpu")
    assert list(pipe.model.examples) == list(SCRIPT["CLASSES"])
    prompts = ["a photo of a boat"] * 4 + ["frog"] * 4
    out = pipe(prompts, seed=0, method="exact:window=4", output_type="np")
    assert out.images.shape == (8, 64, 64, 3)
    blueness = (out.images[..., 2] - out.images[..., 0]).mean((1, 2))
    assert blueness[:4].mean() > blueness[4:].mean() + 0.05
    assert out.tokens[:1].equal(pipe("ship", seed=0, method="ar").tokens)
