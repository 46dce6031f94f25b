"""Masks with transparency, and images and masks as arrays."""

import json

import numpy as np
import pytest
import torch
from PIL import Image, PngImagePlugin

from vargen import VargenError
from vargen.models.masks import read_mask
from vargen.png import read_settings

CLEAR, WHITE, BLACK, RED = (0, 0, 0, 0), (255,) * 4, (0, 0, 0, 255), (204, 50, 50, 255)
BOX = (16, 32, 48, 64)
PHOTO = Image.radial_gradient("L").resize((64, 64)).convert("RGB")


def layer(ground, colour, mode="RGBA"):
    image = Image.new(mode, (64, 64), ground)
    image.paste(colour, BOX)
    return image


def known(pipe, **options):
    """A digest, for each picture, of the tokens that it keeps."""
    out = pipe("fox", method="ar", output_type="tokens", **options)
    return [settings.input_digest for settings in out.settings]


@pytest.mark.parametrize(
    ("ground", "colour", "mode"),
    [(CLEAR, colour, "strokes") for colour in (WHITE, BLACK, RED, (255, 255, 255, 110))]
    + [(ground, CLEAR, "holes") for ground in (WHITE, BLACK, RED)],
)
def test_transparency_is_read_as_mask_mode_says(mini, ground, colour, mode):
    with pytest.raises(VargenError, match=r"mask_mode.*'strokes'.*'holes'"):
        mini("fox", image=PHOTO, mask_image=layer(ground, colour))
    settings = mini("fox", image=PHOTO, mask_image=layer(ground, colour), mask_mode=mode).settings
    assert settings[0].mask_mode == mode
    assert [settings[0].input_digest] == known(mini, image=PHOTO, mask_image=layer(0, 255, "L"))


@pytest.mark.parametrize("mode", [None, "strokes", "holes"])
def test_an_opaque_mask_is_read_by_its_white_part(mode):
    for mask in (layer(BLACK, WHITE), layer(0, 1, "L"), layer(100, 150, "L"), layer(0, 1, "1")):
        assert read_mask(mask, mode).tobytes() == layer(0, 255, "L").tobytes()


def test_a_mask_mode_that_means_nothing_is_refused(mini):
    with pytest.raises(VargenError, match="Did you mean 'holes'"):
        mini("fox", image=PHOTO, mask_image=layer(BLACK, WHITE), mask_mode="hole")
    with pytest.raises(VargenError, match="Pass image"):
        mini("fox", mask_mode="holes")


def test_from_keeps_the_mask_mode(vargen, tmp_path):
    PHOTO.save("photo.png")
    layer(CLEAR, RED).save("layer.png")
    inputs = ("--image", "photo.png", "--mask", "layer.png")
    assert "--mask-mode" in vargen("generate", "fox", *inputs, status=2).err
    vargen("generate", "fox", *inputs, "--mask-mode", "strokes", "-o", "a.png")
    vargen("generate", "--from", "a.png", *inputs, "-o", "b.png")
    assert (tmp_path / "a.png").read_bytes() == (tmp_path / "b.png").read_bytes()


@pytest.mark.parametrize(("ground", "colour"), [(CLEAR, WHITE), (RED, CLEAR)])
def test_settings_2_read_transparency_as_they_did(vargen, mini, ground, colour):
    mask = layer(ground, colour)
    mask.paste((255, 255, 255, 60 if ground == CLEAR else 200), (0, 0, 8, 8))  # was not redrawn
    mask.save("layer.png")
    PHOTO.save("photo.png")
    out = mini("fox", image=PHOTO, mask_image=layer(0, 255, "L"))
    text = PngImagePlugin.PngInfo()
    old = {key: x for key, x in out.settings[0].record().items() if key != "keep_original"}
    text.add_text("vargen", json.dumps(old | {"format_version": 2}))
    out.images[0].save("old.png", pnginfo=text)
    inputs = ("--image", "photo.png", "--mask", "layer.png")
    vargen("generate", "--from", "old.png", *inputs, "-o", "new.png")
    assert read_settings("new.png").input_digest == out.settings[0].input_digest


@pytest.mark.parametrize("count", [1, 2, 3, 4])
def test_arrays_in_every_shape_that_diffusers_takes(mini, count):
    images = np.random.default_rng(0).integers(256, size=(count, 64, 64, 3), dtype=np.uint8)
    masks = np.zeros((count, 64, 64), np.float32)
    for index in range(count):
        masks[index, 60:, 16 * index : 16 * index + 8] = 1
    pictures = [*map(Image.fromarray, images)]
    wanted = known(mini, image=pictures, mask_image=[Image.fromarray(x > 0) for x in masks])
    assert len(set(wanted)) == count
    floats, planes = torch.from_numpy(images).permute(0, 3, 1, 2) / 255, torch.from_numpy(masks)
    forms = [masks, masks[..., None], masks > 0, planes, planes[:, None], planes.bool()]
    forms += [planes[:, None].expand(-1, 3, -1, -1)]
    for form in forms:
        for mask in (form, list(form), *form[: count == 1]):
            assert known(mini, image=pictures, mask_image=mask) == wanted, mask
    for form in (images / 255, floats):
        for image in (form, list(form), *form[: count == 1]):
            assert known(mini, image=image, mask_image=planes) == wanted
