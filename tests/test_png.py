import dataclasses
from pathlib import Path

import pytest
from PIL import Image

from vargen import VargenError
from vargen.png import read_settings, save_image

VERSION_1 = read_settings(Path(__file__).parent / "released" / "44bc734" / "fox.jpg")


@pytest.mark.parametrize("suffix", [".png", ".jpg", ".webp"])
@pytest.mark.parametrize("length", [1, 9_000, 10_000, 200_000])
def test_settings_of_any_length_come_back(tmp_path, suffix, length):
    new = {"revision": "a" * 40, "lora": "x", "lora_scale": 1, "ema": False, "classes": ["a", "b"]}
    settings = dataclasses.replace(VERSION_1, prompt="狐" * length, **new)
    save_image(Image.new("RGB", (8, 8), "white"), path := tmp_path / f"a{suffix}", settings)
    assert read_settings(path) == settings
    with Image.open(path) as image:
        assert image.getpixel((3, 3)) == (255, 255, 255)


@pytest.mark.parametrize("change", [{"classes": [1]}, {"seed": True}, {"lora_scale": "1"}])
def test_a_setting_of_another_type_is_refused(tmp_path, change):
    save_image(
        Image.new("RGB", (8, 8)), tmp_path / "a.png", dataclasses.replace(VERSION_1, **change)
    )
    with pytest.raises(VargenError, match=f"setting {next(iter(change))}"):
        read_settings(tmp_path / "a.png")
