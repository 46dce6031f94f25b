"""Which lines are headers, and that every other one is taken at its word."""

import json

import pytest

from vargen.data.prompts import read_captions, read_prompts
from vargen.utils.errors import VargenError

pytestmark = pytest.mark.filterwarnings("error::vargen.utils.errors.VargenWarning")


@pytest.mark.parametrize(
    "text",
    [
        "prompt,id\ncat,1\nid,prompt\n2,dog\n",
        "prompt,id\ncat,1\n\nID,Prompt\n2,dog\n",
        "id,prompt\n1,cat\nid,prompt,seed\n2,dog,7\n",
        "id,seed,prompt\n1,7,cat\nid,prompt\n2,dog\n",
        "id\tnegative\ttext\n1\tblur\tcat\nid\ttext\tnegative\n2\tdog\tblur\n",
    ],
)
def test_each_joined_table_is_read_by_its_own_header(tmp_path, text):
    (tmp_path / "p.csv").write_text(text)
    found = [(one.names["id"], one.prompt) for one in read_captions(tmp_path / "p.csv")]
    assert found == [("1", "cat"), ("2", "dog")]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("prompt\ncat\nprompt\ndog\n", ["cat", "dog"]),
        ("text\ncat\ntext\n", ["cat", "text"]),
        ("text,kind\ncat,text\ntext,text\n", ["cat", "text"]),
    ],
)
def test_a_repeated_header_is_no_prompt_but_a_cell_is_no_header(tmp_path, text, expected):
    (tmp_path / "p.csv").write_text(text)
    assert read_prompts(tmp_path / "p.csv") == expected


def test_prompts_that_only_resemble_markup_get_none(tmp_path):
    prompts = ["#1 fan", "-5 degrees", "1.5 litres", '"1984" by Orwell', "*sparkles*"]
    (tmp_path / "p.txt").write_text("\n".join(prompts))
    assert read_prompts(tmp_path / "p.txt") == prompts


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("text", ['"OPEN" beside "SHUT"\na sign saying "hi"', "0\n1\n2"])
def test_quoted_words_and_class_ids_are_a_plain_list(tmp_path, text):
    (path := tmp_path / "prompts.txt").write_text(text)
    assert read_prompts(path) == text.split("\n")


@pytest.mark.parametrize(
    ("text", "count"),
    [
        ("prompt,kind\ncat,pet\na red fox,wild\na grey owl,wild\n", 3),
        ("prompt,seed\ncat,\na red fox,1\na grey owl,2\n", 3),
        ("prompt,kind,seed\ncat,pet,\na red fox,wild,1\na grey owl,wild,2\nhen,farm,\n", 4),
        ("id,prompt\n1,cat\n2,dog\n3b,owl\n", 3),
        ("kind,prompt\npet,cat\npet,dog\n\nwild,fox\n", 3),
        ("prompt\nstring\nrope\nchain\n", 3),
        ("prompt,kind\na cat\na dog\na fox,wild\n", 3),
        ('prompt\n"a fox, running"', 1),
        ('prompt\tkind\n"STOP" sign\ttext', 1),
        ("prompt,Was it drawn well,Would you use it\na red fox,yes,no\n", 1),
    ],
)
def test_short_and_sparse_rows_are_clean(read, text, count):
    assert len(read(text)) == count


@pytest.mark.parametrize(
    "document",
    [
        {"colour": {"prompt": "cat", "seed": 1}, "text": {"prompt": "sign", "seed": 2}},
        {"Colour": {"caption": "cat"}, "Text": {"caption": "sign"}},
        {"prompt": {"colour": "cat", "text": "sign"}, "seed": {"colour": 1, "text": 2}},
    ],
)
def test_an_entry_called_text_is_no_column(read, document):
    assert read(document) == ["cat", "sign"]


def test_rows_without_an_image_id_are_not_merged(read):
    rows = [{"image_id": None, "prompt": "cat"}, {"image_id": None, "prompt": "a dog"}]
    assert read({"prompts": rows}) == ["cat", "a dog"]


@pytest.mark.parametrize(
    "text",
    [
        "prompt,category\ncat,animals\nid,prompt\n2,dog\n",
        "file_name,text\na.png,cat\nfile_name,caption\nb.png,dog\n",
        "type,text\nprompt,cat\ncaption,dog\n",
        "prompt,input,output\ncat,text,image\ndog,text,image\n",
    ],
)
def test_joined_tables_need_not_share_two_columns(read, text):
    assert read(text) == ["cat", "dog"]


@pytest.mark.parametrize(
    "text", ["Name of the file,text\na.png,a cat\n", "text,note\na cat,one of the best\n"]
)
def test_a_header_may_be_wordy_and_its_prompts_short(read, text):
    assert read(text) == ["a cat"]


@pytest.mark.parametrize(
    "document",
    [
        {"prompt": ["a sign"], "negative": ["blurry and too dark"]},
        {"text": ["a sign"], "label": ["street furniture"], "seed": [1]},
        {"prompt": "a sign", "include": [{"class": "sign", "count": 1}]},
    ],
)
def test_other_columns_are_no_rival_lists(read, document):
    assert read(document) == ["a sign"]


@pytest.mark.parametrize(
    "prompts",
    [
        ["1,000 cranes", "10,000 stars"],
        ["1, 2, 3 on a wall", "7; a poster"],
        ['"STOP", a sign', '"GO", a sign'],
        ["'STOP' beside 'GO'", "E = [mc2]", "[cat|dog]"],
        ["('STOP' sign:1.2), ('GO')", "[['STOP' sign]]", "{'STOP'|'GO'} sign", "(2, 3) on a graph"],
    ],
)
def test_prompts_may_start_like_a_row_name_or_a_value(read, prompts):
    assert read("\n".join(["prompt", *prompts])) == prompts


def test_a_structured_prompt_is_no_row(read):
    prompt = json.dumps({"scene": "a shop", "sign": {"text": "OPEN"}})
    assert read([prompt]) == read([{"prompt": prompt}]) == [prompt]


def test_prompts_that_only_start_like_such_marks_are_quiet(read):
    prompts = ["NASA rocket", "Total eclipse", "nan bread", "fox \\(animal\\)", "0 degrees"]
    assert read("\n".join(prompts), "p.txt") == prompts


@pytest.mark.parametrize(
    "text",
    [
        "id,prompt,kind\n1,cat\n1b,dog\n",
        "id,prompt\n# 1,cat\n# 2,dog\n",
        "title,prompt\n1984,cat\nStar Wars,dog\n",
        "file_name,text\n1.png,cat\nmy dog.jfif,dog\n",
    ],
)
def test_unusual_ids_are_clean(read, text):
    assert read(text) == ["cat", "dog"]


def test_one_prompt_at_several_seeds_is_clean(read):
    assert read("prompt,seed,text\ncat,1,x\ncat,2,x\n") == ["cat", "cat"]


@pytest.mark.parametrize("text", ["neon  text\na cat", "a photo of:\na sketch of:", "Steps: 3"])
def test_prompts_that_resemble_such_output_are_clean(read, text):
    assert read(text, "p.txt") == text.split("\n")


@pytest.mark.parametrize(
    "text",
    ["a **red** cat\na dog", "1920 street\n1950 street\n007 in a car", '2 "STOP" signs\na "cat"'],
)
def test_prompts_that_resemble_those_are_clean(read, text):
    assert read(text, "p.txt") == text.split("\n")


def test_nul_as_padding_is_dropped_quietly(read):
    text = "a red fox asleep in the snow\0\na black cat on a garden wall\n\0\0"
    assert read(text, "p.txt") == ["a red fox asleep in the snow", "a black cat on a garden wall"]


def test_only_cocos_annotations_keep_one_caption_an_image(read):
    rows = [{"image_id": 3, "prompt": "cat"}, {"image_id": 3, "prompt": "a dog"}]
    assert read({"annotations": rows}) == ["a dog"]
    assert read({"prompts": rows}) == ["cat", "a dog"]


@pytest.mark.parametrize(
    "text",
    [
        'prompt\na cat\n"a fox, runn',
        'prompt\na cat\n"a fox\nin sn',
        'id\tprompt\n1\t"a sign, ""OPEN"", in ne',
    ],
)
def test_a_table_that_ends_within_quotes_is_refused(read, text):
    with pytest.raises(VargenError, match="never closed"):
        read(text)


def test_a_list_is_read_line_by_line_whatever_the_lines_hold(read):
    lines = ["Here are prompts:", "1. a cat", '"a dog, sitting"', "a fox --w 512", "# owls"]
    assert read("\n".join(lines), "p.txt") == lines


@pytest.mark.parametrize(
    "text",
    [
        "id,prompt\n1,prompt\n2,dog\n",
        "id,prompt\n,prompt\n2,dog\n",
        "prompt,kind\nprompt,text\ndog,pet\n",
        "prompt,seed\nprompt,\ndog,7\n",
        ",prompt\n0,prompt\n,prompt\n0,dog\n",
    ],
)
def test_a_prompt_may_be_the_name_of_its_column(read, text):
    assert read(text) == ["prompt", "dog"]


def test_the_rows_after_such_a_prompt_keep_their_columns(tmp_path):
    (tmp_path / "p.csv").write_text("file_name,caption\na.png,caption\nb.png,dog\n")
    found = [(one.names["file_name"], one.prompt) for one in read_captions(tmp_path / "p.csv")]
    assert found == [("a.png", "caption"), ("b.png", "dog")]


@pytest.mark.parametrize(
    "text",
    ["id,prompt\n1,cat\nprompt,category\ndog,animals\n", "prompt,kind\ncat,a\nowl,prompt\ndog,b\n"],
)
def test_a_row_that_may_be_a_header_or_a_prompt_is_refused(read, text):
    with pytest.raises(VargenError, match="line 3 may be a row or another header"):
        read(text)
