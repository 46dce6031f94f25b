"""Each image trains on its own caption."""

from pathlib import Path

import pytest
from training_support import paint

from vargen import VargenError
from vargen.training.captions import captioned_images


def captions(folder, files):
    for name, text in files.items():
        paint(folder / name) if text is None else (folder / name).write_text(text)
    return [caption for _, caption in captioned_images(folder)]


@pytest.mark.parametrize(
    "written", [{"1.txt": "a tabby"}, {"metadata.csv": "file_name,text\n1.png,a tabby\n"}]
)
def test_captions_are_found_in_a_linked_folder(tmp_path, written):
    captions(tmp_path / "elsewhere", {"1.png": None} | written)
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "link").symlink_to(tmp_path / "elsewhere")
    assert captions(tmp_path / "data", {}) == ["a tabby"]


def test_a_linked_image_takes_the_name_of_the_folder_that_it_is_sorted_into(tmp_path):
    paint(tmp_path / "pool" / "1.png")
    (tmp_path / "data" / "cat").mkdir(parents=True)
    (tmp_path / "data" / "cat" / "1.png").symlink_to(tmp_path / "pool" / "1.png")
    assert captions(tmp_path / "data", {}) == ["cat"]


@pytest.mark.parametrize(
    "written",
    [
        {"aB.txt": "fox", "ab.txt": "owl"},
        {"aB.png.txt": "fox", "aB.txt": "not its own", "ab.txt": "owl"},
        {"metadata.csv": "file_name,text\nab.png,owl\naB.png,fox\n"},
    ],
)
def test_the_closest_name_pairs_a_caption(tmp_path, written):
    paint(tmp_path / "aB.png")
    if (tmp_path / "ab.png").exists():
        pytest.skip("this file system ignores case")
    assert captions(tmp_path, {"ab.png": None} | written) == ["fox", "owl"]


@pytest.mark.filterwarnings("error::vargen.VargenWarning")
@pytest.mark.parametrize("name", ["train.csv", "1.json", "texts/1.txt", "metadata.xlsx"])
def test_a_file_that_may_hold_the_captions_is_refused(tmp_path, name):
    assert captions(tmp_path, {"cat/1.png": None, "README.txt": "", "terms.json": ""}) == ["cat"]
    (tmp_path / "texts").mkdir()
    with pytest.raises(VargenError, match=f"'{Path(name).name}', which is not read"):
        captions(tmp_path, {name: "a tabby"})


def test_two_tables_that_disagree_are_refused(tmp_path):
    files = {"1.png": None, "captions.csv": "file_name,text\n1.png,owl\n"}
    with pytest.raises(VargenError, match=r"captions\.csv and .*metadata\.csv"):
        captions(tmp_path, files | {"metadata.csv": "file_name,text\n1.png,fox\n"})


@pytest.mark.parametrize(
    "table",
    [
        {"metadata.csv": "file_name,caption,text\n1.png,a shop,OPEN\n"},
        {"metadata.jsonl": '{"file_name": "1.png", "prompt": "a shop", "text": "OPEN"}'},
    ],
)
def test_the_column_text_comes_first(tmp_path, table):
    assert captions(tmp_path, {"1.png": None} | table) == ["OPEN"]
