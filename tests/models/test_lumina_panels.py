"""Lumina-mGPT 2.0's image-to-image prompts."""

import numpy as np
import pytest
import torch
from PIL import Image
from small_families import save_lumina

from vargen import VargenError, VargenPipeline
from vargen.models.families.backbones import WORDS
from vargen.models.loading import load_model, random_model

pytestmark = pytest.mark.filterwarnings("ignore:.*tuned on another area")
TEXT = (
    "Generate a dual-panel image of 32x64 where the <{} half> displays a <{}>, while the <{} half> "
    "retains the original image for direct visual comparison:\na {{fox}}<reserved08706>"
)
HEADER = "<racm3:break><reserved08802><reserved08801>"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return load_model(save_lumina(tmp_path_factory.mktemp("lumina"), 2), size=64)


def assert_reads(model, prefix, text):
    assert torch.equal(prefix.embeddings, model.checkpoint.rows(WORDS, model.text.encode(text)))


@pytest.mark.parametrize(
    ("task", "kind"), [("depth", "depth map"), ("Canny", "canny edge map"), ("a {cat}", "a {cat}")]
)
def test_the_image_is_the_upper_half_of_a_tall_picture(model, task, kind):
    middle = np.random.default_rng(0).integers(0, 256, (32, 32, 4), dtype=np.uint8)
    middle[..., 3] = 255
    middle[:8] = 0  # transparent
    image = Image.fromarray(np.pad(middle, ((0, 0), (16, 16), (0, 0))))
    request = model.image_prompt("a {fox}", None, image, task)
    assert (request.layout.shape, request.top) == ((8, 4), 32)
    wanted, against = request.conditioning.encode()
    assert_reads(model, wanted, "<|endoftext|>" + TEXT.format("upper", kind, "lower") + HEADER)
    assert_reads(model, against, HEADER)
    middle[:8] = 255
    pixels = torch.from_numpy(middle[..., :3]).permute(2, 0, 1)[None] / 127.5 - 1
    assert torch.equal(request.known_tokens[:4], model.tokenizer.encode(pixels)[0])
    assert (request.known_tokens[4:] == -1).all()


def test_without_an_image_it_draws_a_picture_above_its_map(model):
    request = model.image_prompt("a {fox}", None, None, "openpose")
    text = TEXT.format("lower", "pose estimation map", "upper")
    assert_reads(model, request.conditioning.encode()[0], "<|endoftext|>" + text + HEADER)
    assert (request.known_tokens, request.top) == (None, 0)
    assert random_model("lumina-mgpt-2.0").image_prompt("a", None, None, "hed").layout.shape == (
        128,
        64,
    )


def test_what_has_no_such_prompt_is_refused(model):
    image = Image.new("RGB", (8, 8))
    for arguments, message in (
        ((image, "detph"), "Give depth or canny"),
        ((image, "hed"), "Give depth or canny"),
        ((None, "a cat"), "Unknown map"),
        ((image, "depth", 20), "height is doubled"),
    ):
        with pytest.raises(VargenError, match=message):
            model.image_prompt("a", None, *arguments)
    with pytest.raises(VargenError, match="no image-to-image prompt"):
        random_model("lumina-mgpt-7b-512").image_prompt("a", None, image, "depth")


def test_a_call_keeps_the_given_half_and_returns_the_other(model):
    pipe = VargenPipeline(model, "cpu")
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (40, 40, 3), dtype=np.uint8))
    plain, fast = (
        pipe("a", image=image, image_task="canny", seed=0, method=name) for name in ("ar", "exact")
    )
    known = model.image_prompt("a", None, image, "canny").known_tokens
    assert torch.equal(plain.tokens[0, :4], known[:4])
    assert torch.equal(fast.tokens, plain.tokens)
    assert np.array_equal(plain.images[0], np.array(pipe.decode(plain.tokens)[0])[32:])
