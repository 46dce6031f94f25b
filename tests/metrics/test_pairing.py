"""Which caption belongs to which image."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from PIL import Image

from vargen.data.prompts import read_captions
from vargen.data.records import Caption
from vargen.metrics import caption_images, open_images
from vargen.metrics.dinov2 import load_dinov2
from vargen.png import read_settings, save_image
from vargen.utils.errors import VargenError, VargenWarning

pytestmark = pytest.mark.filterwarnings("error::vargen.utils.errors.VargenWarning")


@pytest.fixture
def pair(tmp_path):
    """Pairs images of these names with some captions. Each image's shade tells its name."""

    def run(files, captions, root="images", zipped=False):
        for shade, name in enumerate(files := files.split()):
            (path := tmp_path / "images" / name).parent.mkdir(parents=True, exist_ok=True)
            Image.new("L", (2, 2), shade).save(path, "PNG")
        source = tmp_path / ("c.csv" if isinstance(captions, str) else "c.json")
        source.write_text(captions if isinstance(captions, str) else json.dumps(captions))
        if zipped:
            root = shutil.make_archive(tmp_path / "a", "zip", tmp_path, "images")
        images, prompts, _ = caption_images(open_images(tmp_path / root), read_captions(source))
        assert images.count == len(prompts)
        names = [files[load().getpixel((0, 0))[0]] for load in images.loaders()]
        return dict(zip(names, prompts, strict=True))

    return run


COCO = {
    "images": [{"id": 9, "file_name": "z.jpg"}, {"id": 10, "file_name": "a.jpg"}],
    "annotations": [{"image_id": 9, "id": 1, "caption": "Z"}, {"image_id": 10, "caption": "A"}],
}


@pytest.mark.parametrize("zipped", [False, True])
@pytest.mark.parametrize(
    ("files", "captions"),
    [
        ("a.png z.png", "file_name,text\nz.png,Z\na.png,A"),
        ("a.png z.png", "Image;Caption\nC:\\runs\\Z.PNG;Z\n./a.png;A"),
        ("a.png z.png", "file_name,text\nz.jpg,Z\na.jpg,A"),
        ("a.jpg a.png", "file_name,text\na.png,Z\na.jpg,A"),
        ("a/1.png z/1.png", "path,text\nimages/z/1.png,Z\nimages/a/1.png,A"),
        ("x/a.png y/z.png", {"z": {"prompt": "Z"}, "a": {"prompt": "A"}}),  # MJHQ-30K
        ("7.png 31.png", "id\tcaption\tfile_name\n31\tZ\tCOCO_1.jpg\n7\tA\tCOCO_2.jpg"),  # MLPerf
        ("0001.png 0002.png", [{"id": 2, "prompt": "Z"}, {"id": 1, "prompt": "A"}]),
        ("a.png z.png", COCO),
        ("a.png z.png", "img_name,caption\nz.png,Z\na.png,A"),
        ("a.png z.png", [{"saved": "o/z.png", "text": "Z"}, {"saved": "o/a.png", "text": "A"}]),
        ("a.png z.png", [{"image": {"path": f"{x}.png"}, "text": x.upper()} for x in "za"]),
        ("a.png z.png", [{"images": [f"{x}.png"], "text": x.upper()} for x in "za"]),
        ("img_9.png img_10.png", "prompt\nA\nZ"),
        ("0.png 1.png", "seed,prompt\n17,A\n5,Z"),
        ("a.png z.png", "uid,caption\nz,Z\na,A"),
        ("a.png z.png", [{"sha": x, "size": 2, "text": x.upper()} for x in "za"]),
        ("a.png z.png", "real,fake,caption\nx.jpg,z.png,Z\ny.jpg,a.png,A"),
        ("a.png z.png", "file,fake,caption\nx.jpg,z.png,Z\ny.jpg,a.png,A"),
        ("a.png z.png", {"caption": {"z": "Z", "a": "A"}}),
        ("a.png z.png", {"seed": 1, "prompts": ["Z", "A"], "images": ["z.png", "a.png"]}),
        ("7.png 31.png", "cocoid,text\n31,Z\n7,A"),
        ("0.png 1.png", "id,image_id,text\n0,1,Z\n1,0,A"),
        ("0.png 1.png", [{"meta": {"id": n}, "text": "AZ"[n]} for n in (1, 0)]),
        ("7.png 31.png", "id,caption\n31.0,Z\n7.0,A"),
        ("COCO_val2014_007.jpg COCO_val2014_031.jpg", "image_id,caption\n31,Z\n7,A"),
    ],
)
def test_captions_find_their_images(pair, files, captions, zipped):
    assert pair(files, captions, zipped=zipped) == dict(zip(files.split(), "AZ", strict=True))


@pytest.mark.parametrize(
    ("files", "captions", "expected", "remark"),
    [
        ("0.png 1.png", [{"text": "A", "image_path": "r/0.png"}], {"0.png": "A"}, "images.*'1.png"),
        ("a.png", "file,text\nz.png,Z\na.png,A", {"a.png": "A"}, "captions.*'z.png'"),
        ("a.png", "file,text\na.png,A\na.png,AA", {"a.png": "AA"}, "longest"),
        ("a/1.png z/1.png", "file,text\nz/1.png,Z", {"z/1.png": "Z"}, "images.*'a/1.png'"),
        ("1.png z/1.png", "file,text\n1.png,A", {"1.png": "A"}, "images.*'z/1.png'"),
    ],
)
def test_what_is_left_out_is_said(pair, files, captions, expected, remark):
    with pytest.warns(VargenWarning, match=remark):
        assert pair(files, captions) == expected


def test_one_folder_of_a_larger_set_gets_its_own_captions(pair):
    with pytest.warns(VargenWarning, match="'a/1.png'"):
        found = pair("a/1.png z/1.png", "file,text\na/1.png,A\nz/1.png,Z", root="images/z")
    assert found == {"z/1.png": "Z"}


@pytest.mark.parametrize(
    ("files", "captions", "message"),
    [
        ("a/1.png z/1.png", "file,text\n1.png,A\n2.png,Z", "could be that of any of"),
        ("1.png", "file,text\na/1.png,A\nz/1.png,Z", "could be 'a/1.png' or"),
        ("0.png 1.png 2.png", "id,text\n1,A\n2,Z", "does not fit the names"),
        ("0.png 1.png 2.png", "text\nA\nZ", "3 images, but there are 2"),
        ("0.png 1.png", "id,text\n1,A\n2,Z", "does not fit the names"),
        ("a.png", "file,text\nz.png,Z", "'z.png', does not fit"),
        ("0.png 1.png", "prompt\n207\nn01440764", "class ids"),
        ("000_2.png 001_0.png 002_1.png", "id,caption\n0,A\n1,B\n2,C", "first and the last"),
        ("0_1.png 1_0.png", "image,prompt\n0,A\n1,Z\n", "first and the last"),
        ("0.png 1.png", "image,output,text\n0.png,1.png,A\n1.png,0.png,B", "in different ways"),
        ("a.jpg a.png z.png", "id,text\nz,Z\na,A", "masks and originals"),
    ],
)
def test_an_ambiguous_name_is_refused(pair, files, captions, message):
    with pytest.raises(VargenError, match=message):
        pair(files, captions)


@pytest.mark.parametrize("suffix", ["png", "jpg", "webp"])
def test_recorded_prompts_win_in_every_format(tmp_path, suffix):
    settings = read_settings(Path(__file__).parents[1] / "released" / "44bc734" / "fox.jpg")
    for name, prompt in (("0", "zebra"), ("1", "red\xa0apple")):
        image = Image.new("RGB", (4, 4))
        save_image(image, tmp_path / f"{name}.{suffix}", replace(settings, prompt=prompt))
    images = open_images(tmp_path)
    found = caption_images(images, [Caption("red apple"), Caption("zebra")])
    assert found.prompts == ["zebra", "red apple"]
    assert f"2 images with prompts by recorded prompt: '0.{suffix}' with 'zebra'" in str(found)
    with pytest.raises(VargenError, match=r"hold some prompts.*but not 'red apple'"):
        caption_images(images, [Caption("pear"), Caption("zebra")])


@pytest.mark.parametrize(
    ("files", "captions"),
    [
        ("a.png b.png", {"caption": {"b.png": "second", "a.png": "first"}}),
        ("0.png 1.png", "id,photo,caption\n0,1.png,second\n1,0.png,first\n"),
        ("17.png 42.png", "img_id,caption\n42,second\n17,first\n"),
    ],
)
def test_a_name_in_a_key_or_beside_an_id_beats_the_position(pair, files, captions):
    assert pair(files, captions) == dict(zip(files.split(), ("first", "second"), strict=True))


def test_a_table_whose_row_numbers_were_sorted_as_text_keeps_its_order(pair):
    captions = {"caption": {key: f"caption {key}" for key in sorted(map(str, range(12)))}}
    assert pair(" ".join(f"{n}.png" for n in range(12)), captions)["2.png"] == "caption 2"


def test_a_column_of_labels_names_no_image(pair):
    found = pair("0.png 1.png 2.png", "label,text\n1,A\n0,B\n1,C")
    assert list(found.values()) == ["A", "B", "C"]


@pytest.mark.parametrize("name", ["tuned.safetensors", "model.safetensors.tuned"])
def test_a_named_file_of_feature_weights_is_not_swapped_for_another(tmp_path, name):
    with pytest.raises(VargenError, match=f"{name} is no folder"):
        load_dinov2("dinov2-small", tmp_path / name, "cpu")


@pytest.mark.parametrize(
    ("files", "captions"),
    [
        ("s0.png s1.png", [{"a": {"b": {"uid": f"s{n}"}}, "text": "AZ"[n]} for n in (1, 0)]),
        ("0.png 1.png", "url,text\nhttps://x.test/1.png?w=9,Z\nhttps://x.test/0.png#top,A"),
        ("é0.png é1.png", "image,text\nhttp://x.test/%C3%A91.png,Z\nhttp://x.test/%C3%A90.png,A"),
        ("0.png 1.png", [{"urls": [f"s3://b/{n}.png?v=2"], "text": "AZ"[n]} for n in (1, 0)]),
    ],
)
def test_a_nested_id_or_an_address_names_an_image(pair, files, captions):
    assert pair(files, captions) == dict(zip(files.split(), "AZ", strict=True))


@pytest.fixture
def recorded(tmp_path):
    """Pairs three images that record their prompts with a table."""
    settings = read_settings(Path(__file__).parents[1] / "released" / "44bc734" / "fox.jpg")
    for seed, prompt in enumerate("AAZ"):
        own = replace(settings, prompt=prompt, seed=seed)
        save_image(Image.new("RGB", (4, 4)), tmp_path / f"{seed}.png", own)

    def run(table):
        (tmp_path / "c.csv").write_text(table)
        images, prompts, _ = caption_images(
            open_images(tmp_path), read_captions(tmp_path / "c.csv")
        )
        return dict(zip(images.files, prompts, strict=True))

    return run


def test_a_table_that_contradicts_recorded_prompts_is_refused(recorded):
    with pytest.raises(VargenError, match=r"gives other prompts to '0\.png', '2\.png'"):
        recorded("file_name,text\n0.png,Z\n1.png,A\n2.png,A")


def test_a_prompt_that_no_image_records_is_named(recorded):
    with pytest.warns(VargenWarning, match=r"Left out 1 of the captions.*'B'"):
        assert list(recorded("text\nA\nB\nZ\nA").values()) == ["A", "A", "Z"]


def test_a_table_chooses_among_images_that_record_prompts(recorded):
    with pytest.warns(VargenWarning, match=r"Left out 1 of the images.*'0\.png'"):
        assert recorded("file_name,text\n2.png,Z\n1.png,A") == {"1.png": "A", "2.png": "Z"}


@pytest.mark.parametrize("listed", [False, True])
def test_rows_with_an_image_id_keep_their_files(pair, listed):
    rows = [{"image_id": 0, "caption": "one"}, {"image_id": 1, "caption": "zero"}]
    images = [{"id": 0, "filename": "1.png"}, {"id": 1, "filename": "0.png"}]
    joined = [row | image for row, image in zip(rows, images, strict=True)]
    document = {"images": images, "annotations": rows} if listed else {"annotations": joined}
    assert pair("0.png 1.png", document) == {"0.png": "zero", "1.png": "one"}


def test_a_name_may_hold_a_seed_beside_its_id(pair):
    assert pair("0_42.png 1_43.png", "id,caption\n1,B\n0,A") == {"0_42.png": "A", "1_43.png": "B"}


def test_an_exact_file_name_has_no_rival(pair):
    captions = "file_name,negative,caption\n0.png,1.png,A\n1.png,0.png,B"
    assert pair("0.png 1.png", captions) == {"0.png": "A", "1.png": "B"}


@pytest.mark.parametrize(
    "cell",
    [
        lambda n: [{"bytes": None, "path": f"{n}.png"}],  # a list of images, from `datasets`
        lambda n: [f"source-{n}.jpg", f"{n}.png"],
        lambda n: [n],
    ],
)
def test_names_inside_a_rows_list_count(pair, cell, recwarn):
    rows = [{"images": cell(n), "prompt": text, "size": [1, 1]} for n, text in ((1, "Z"), (0, "A"))]
    assert pair("0.png 1.png", rows) == {"0.png": "A", "1.png": "Z"}


@pytest.mark.parametrize("key", ["id", "img_id"])
def test_captions_find_their_files_through_a_list_of_images(pair, key):
    images = [{"id": 0, "file_name": "1.png"}, {"id": 1, "file_name": "0.png"}]
    captions = [{key: 0, "caption": "one"}, {key: 1, "caption": "nought"}]
    found = pair("0.png 1.png", {"images": images, "captions": captions})
    assert found == {"0.png": "nought", "1.png": "one"}


@pytest.mark.parametrize("key", ["imageId", "photo_id", "image_index", "picture_id"])
def test_a_captions_own_id_is_not_its_images(pair, key):
    images = [{"id": 0, "file_name": "a.png"}, {"id": 1, "file_name": "z.png"}]
    captions = [{"id": 0, key: 1, "caption": "Z"}, {"id": 1, key: 0, "caption": "A"}]
    found = pair("a.png z.png", {"images": images, "annotations": captions})
    assert found == {"a.png": "A", "z.png": "Z"}


@pytest.mark.parametrize("images", [["1.png", "0.png"], [{"file": "1.png"}, {"file": "0.png"}]])
def test_a_list_of_files_names_the_objects_beside_it(pair, images):
    captions = [{"caption": "Z"}, {"caption": "A"}]
    found = pair("0.png 1.png", {"images": images, "captions": captions})
    assert found == {"0.png": "A", "1.png": "Z"}


@pytest.mark.parametrize("files", ["003.png 007.png", "img_3.png img_7.png"])
def test_a_file_column_may_have_lost_its_zeros(pair, files):
    assert list(pair(files, "image,prompt\n7,Z\n3,A\n").values()) == ["A", "Z"]


def test_pandas_index_does_not_beat_a_file_column_without_zeros(pair):
    found = pair("000.png 001.png", ",file_name,prompt\n0,1,Z\n1,0,A\n")
    assert found == {"000.png": "A", "001.png": "Z"}


@pytest.mark.parametrize("key", ["annotations", "captions", "prompts"])
@pytest.mark.parametrize("beside", [{"images": ["1.png", "0.png"]}, {"id": [1, 0]}])
def test_a_list_beside_any_list_of_objects_names_their_images(pair, key, beside):
    document = beside | {key: [{"caption": "one"}, {"caption": "nought"}]}
    assert pair("0.png 1.png", document) == {"0.png": "nought", "1.png": "one"}


def test_an_exact_name_takes_no_image_of_another_suffix(pair):
    with pytest.warns(VargenWarning, match=r"Left out 2 of the images.*'a\.jpg'"):
        found = pair("a.jpg a.png z.jpg z.png", "file_name,text\nz.png,Z\na.png,A")
    assert found == {"a.png": "A", "z.png": "Z"}


def test_an_exact_name_beats_a_longer_caption_of_another_suffix(pair):
    with pytest.warns(VargenWarning, match="Left out 1 of the captions"):
        assert pair("a.png", "file_name,text\na.jpg,ZZ\na.png,A") == {"a.png": "A"}
