"""A folder that several `vargen generate` commands wrote in."""

from dataclasses import replace
from pathlib import Path

import pytest
from evaluation_kit import isolated, thumbnail_extractor  # noqa: F401
from PIL import Image

from vargen.metrics import Scorer, caption_images, open_images
from vargen.png import read_settings, save_image
from vargen.utils.errors import VargenError

pytestmark = pytest.mark.filterwarnings("error::vargen.utils.errors.VargenWarning")
USES = [
    lambda folder: Scorer(thumbnail_extractor()).read(folder),
    lambda folder: caption_images(open_images(folder), None),
]


def save(folder, *changes):
    settings = read_settings(Path(__file__).parents[1] / "released" / "44bc734" / "fox.jpg")
    for index, change in enumerate(changes):
        image = Image.new("RGB", (8, 8), (index, 0, 0))
        save_image(image, folder / f"{index}.png", replace(settings, **change))
    return folder


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize(
    ("change", "remark"),
    [
        ({"guidance_scale": 9.5}, "guidance_scale.*9.5"),
        ({"method": "lantern"}, "method.*lantern"),
        ({"negative_prompt": "red"}, "negative_prompt.*red"),
        ({}, "repeat seed"),
    ],
)
def test_two_runs_in_one_folder_are_refused(tmp_path, use, change, remark):
    with pytest.raises(VargenError, match=remark):
        use(save(tmp_path / "out", {}, change))


@pytest.mark.parametrize("use", USES)
def test_one_run_in_several_parts_is_scored(tmp_path, use):
    parts = {"seed": 77, "device": "cuda:1"}, {"prompt": "pear"}, {"input_digest": "ab"}
    use(save(tmp_path / "out", {}, *parts))
