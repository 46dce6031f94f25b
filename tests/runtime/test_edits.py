"""An edit changes its image only under the mask; `mask_box`; and `--scale`."""

from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageCms, ImageDraw

from vargen import Scheduler, VargenError, VargenWarning
from vargen.data.images import read_image
from vargen.models.edits import Edit
from vargen.models.masks import box_mask
from vargen.png import read_settings

pytestmark = pytest.mark.filterwarnings("error::vargen.VargenWarning")
SIZE, CELL = (64, 64), 4
BLACK, RED = Image.new("RGB", (256, 256)), Image.new("RGB", SIZE, (255, 0, 0))


def noise(width, height):
    return Image.fromarray(
        np.random.default_rng(0).integers(256, size=(height, width, 3), dtype="u1")
    )


def changed(one, other):
    return (np.asarray(one) != np.asarray(other)).any(-1)


@pytest.mark.parametrize("seed", range(40))
def test_only_the_mask_changes_and_the_model_sees_it_all(seed):
    rng = np.random.default_rng(seed)
    width, height = (int(2 ** rng.uniform(0, 10)) for _ in range(2))
    photo, mask = Image.new("RGB", (width, height)), Image.new("L", (width, height))
    ends = (rng.random((2, 2)) * (width, height)).astype(int)
    ImageDraw.Draw(mask).line(ends.flatten().tolist(), 255, int(rng.integers(1, 40)))
    edit = Edit(photo, mask, SIZE, CELL)
    assert np.array_equal(changed(edit.paste(RED), photo), np.asarray(mask) > 0)
    assert np.asarray(mask.crop(edit.seen)).sum() == np.asarray(mask).sum()
    assert not np.asarray(photo).any()


@pytest.mark.parametrize("size", [(400, 200), (200, 400)])
@pytest.mark.parametrize("corner", [0, 0.4, 0.8])
def test_what_is_drawn_lands_where_the_model_saw_it(size, corner):
    ramps = [Image.linear_gradient("L").rotate(turn).resize(size) for turn in (0, 90, 180)]
    photo, (left, top) = Image.merge("RGB", ramps), (int(corner * side) for side in size)
    edit = Edit(photo, box_mask((left, top, left + 40, top + 40), photo), SIZE, CELL)
    assert photo.crop(edit.seen).size == (200, 200)
    assert np.abs(np.asarray(edit.paste(edit.view()[0])).astype(int) - photo).max() <= 2


def test_the_seam_is_soft_but_not_at_the_border_or_on_a_thin_stroke():
    mask = box_mask((0, 128, 256, 256), BLACK)
    mask.paste(255, (50, 20, 200, 22))
    red = np.asarray(Edit(BLACK, mask, SIZE, CELL).paste(RED))[..., 0].astype(int)
    assert red[128, 9] < 64 and (np.diff(red[127:137, 9]) > 0).all()
    assert (red[140:] == 255).all() and red[20:22, 60:190].min() > 180


def test_an_erased_part_leaves_no_white_rim():
    holed = BLACK.convert("RGBA")
    holed.paste(0, box := (64, 64, 192, 192))
    pasted = Edit(holed, box_mask(box, holed), SIZE, CELL).paste(RED)
    assert pasted.crop(box).getcolors() == [(128 * 128, (255, 0, 0))]


def sticker():
    image = noise(96, 96)
    image.putalpha(Image.linear_gradient("L").rotate(90).resize(image.size).point(lambda x: x - 9))
    return image


def test_transparency_outside_the_mask_stays(mini):
    options = {"seed": 1, "image": (image := sticker()), "mask_box": (0, 48, 96, 96)}
    (edited,) = mini("fox", **options).images
    assert np.array_equal(np.asarray(edited)[:48], np.asarray(image)[:48])
    assert (np.asarray(edited)[48:, :, 3] == 255).all()
    (array,) = mini("fox", output_type="np", **options).images
    assert np.array_equal((array * 255).round(), read_image(edited))
    best = mini("fox", best_of=2, scorer=lambda all, _: [len(x.mode) for x in all], **options)
    assert best.scores == [len("RGB")] and best.images[0].mode == "RGBA"


@pytest.mark.parametrize("name", ["a.png", "a.webp", "a.jpg"])
def test_transparency_is_saved_and_redrawn(vargen, name):
    (image := sticker()).save("in.png")
    edit = ("--image", "in.png", "--mask-box", "0,48,96,96")
    vargen("generate", "fox", *edit, "-o", name)
    saved = np.asarray(Image.open(name))[:48]
    if name == "a.jpg":
        assert saved[:32, :2].min() > 240  # where it was clear
    else:
        assert np.array_equal(saved, np.asarray(image)[:48])
    assert "Warning" not in vargen("generate", "--from", name, *edit, "-o", "b.png").err


def test_a_call_pastes_into_each_original(mini):
    photos, box = [noise(300, 200), noise(120, 256)], (20, 150, 100, 200)
    options = {"seed": 1, "image": photos, "mask_box": box}
    out = mini("fox", **options)
    for image, photo in zip(out.images, photos, strict=True):
        inside = np.asarray(box_mask(box, photo)) > 0
        assert (
            not changed(image, photo)[~inside].any() and changed(image, photo)[inside].mean() > 0.9
        )
    assert out.settings[0].keep_original and out.settings[0].mask_box == list(box)
    masks = [box_mask(box, photo) for photo in photos]
    assert mini("fox", seed=1, image=photos, mask_image=masks).images == out.images
    for output_type, order in (("np", (0, 1, 2)), ("pt", (1, 2, 0))):
        arrays = mini("fox", output_type=output_type, **options).images
        for array, image in zip(arrays, out.images, strict=True):
            assert np.array_equal((torch.as_tensor(array).permute(order) * 255).round(), image)
    scheduler = Scheduler(mini)
    scheduler.add("fox", seed=1, image=photos[0], mask_box=box)
    assert scheduler.step(60)[0].image == out.images[0]


def test_a_mask_that_no_square_covers_is_redrawn_whole(mini):
    with pytest.warns(VargenWarning, match="300x100 pixels squeezed"):
        out = mini("fox", image=(photo := noise(300, 100)), mask_box=(0, 50, 300, 100))
    assert changed(out.images[0], photo)[60:].mean(0).min() > 0.9


def test_without_the_original_it_is_the_decoders_own_picture(mini):
    options = {"seed": 1, "image": noise(256, 256), "mask_box": (0, 128, 256, 256)}
    out = mini("fox", keep_original=False, **options)
    assert out.images == mini.decode(out.tokens) and out.settings[0].keep_original is None
    assert out.tokens.equal(mini("fox", **options).tokens)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"mask_box": (8, 8, 65, 20)}, "only 64x64"),
        ({"mask_box": "20,8,10,30"}, "left, top, right and bottom"),
        ({"mask_box": (0.1, 0.1, 0.5, 0.5)}, "whole pixels"),
        ({"mask_box": "1,2,3"}, "such as"),
        ({"mask_box": "1,2,3,4", "mask_image": RED}, "not both"),
        ({"mask_box": "1,2,3,4", "image": None}, "Pass image"),
        ({"mask_box": "1,2,3,4", "keep_original": "no"}, "True or False"),
    ],
)
def test_bad_edits(mini, options, words):
    with pytest.raises(VargenError, match=words):
        mini("fox", **{"image": RED} | options)


@pytest.mark.parametrize("flags", [(), ("--no-keep-original",), ("--scale", 2)])
def test_from_redraws_an_edit(vargen, flags):
    noise(96, 96).save("photo.png")
    vargen(
        "generate", "fox", "--image", "photo.png", "--mask-box", "0,48,96,96", *flags, "-o", "a.png"
    )
    assert read_image("a.png").width == {0: 96, 1: 64, 2: 192}[len(flags)]
    said = vargen("generate", "--from", "a.png", "--image", "photo.png", "-o", "b.png").err
    assert Path("a.png").read_bytes() == Path("b.png").read_bytes() and "Warning" not in said


@pytest.mark.parametrize("name", ["a.png", "a.jpg", "a.webp"])
def test_the_colour_profile_stays(vargen, name):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    noise(96, 96).save("photo.jpg", icc_profile=profile)
    vargen("generate", "fox", "--image", "photo.jpg", "--mask-box", "0,48,96,96", "-o", name)
    assert read_image(name).info["icc_profile"] == profile


def test_the_refusal_of_a_size_points_to_scale(vargen):
    for flag in ("--size", "--height"):
        assert "--scale 8" in " ".join(vargen("generate", "fox", flag, 512, status=2).err.split())
    vargen("generate", "fox", "--seed", 0, "-o", "small.png")
    vargen("generate", "fox", "--seed", 0, "--scale", 8, "-o", "large.png")
    wanted = read_image("small.png").resize((512, 512), Image.Resampling.LANCZOS)
    assert (
        not changed(read_image("large.png"), wanted).any() and read_settings("large.png").scale == 8
    )
    edit = ("--image", "large.png", "--mask-box", "0,0,9,9")
    assert "limit" in vargen("generate", "fox", *edit, "--scale", 64, status=2).err
    assert "from 1 to 64" in vargen("generate", "fox", "--scale", 0, status=2).err
