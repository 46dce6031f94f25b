"""A file server's own folders, which its shares hide but NFS, rsync and zip do not."""

import shutil
from pathlib import Path

import pytest
from PIL import Image

from vargen.metrics import open_images
from vargen.training.captions import captioned_images


@pytest.mark.parametrize(
    "stray",
    [
        "@eaDir/fox.png/SYNOPHOTO_THUMB_M.jpg",
        "#recycle/cat.png",
        "@Recycle/cat.png",
        "$RECYCLE.BIN/S-1-5-21/$R0AB12C.png",
    ],
)
def test_thumbnails_and_deleted_files_are_no_part_of_a_set(tmp_path, stray):
    folder = tmp_path / "set"
    for path in (folder / "fox.png", folder / stray):
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (8, 8)).save(path)
    archive = Path(shutil.make_archive(str(folder), "zip", folder))
    assert open_images(folder).files == open_images(archive).files == ["fox.png"]
    assert captioned_images(folder) == [(folder / "fox.png", "fox")]
