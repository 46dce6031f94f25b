"""Published prompt sets, and tables that invite a wrong guess."""

import csv
import io
import json

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from vargen.data.prompts import decode_text, read_captions, read_prompts
from vargen.utils.errors import VargenError, VargenWarning

pytestmark = pytest.mark.filterwarnings("error::vargen.utils.errors.VargenWarning")


@pytest.fixture
def read(tmp_path):
    def run(name, content, column=None):
        (tmp_path / name).write_text(content if isinstance(content, str) else json.dumps(content))
        return read_prompts(tmp_path / name, column)

    return run


def table(rows, delimiter):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows(rows)
    return text.getvalue()


cell = st.sampled_from(["text", "caption", "Text", "a sign", "fox", "sign,text,neon", "7"])


@settings(max_examples=200, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.lists(st.tuples(cell, cell), min_size=1, max_size=5),
    st.sampled_from(",;\t"),
    st.sampled_from([None, "", "id"]),
)
def test_no_cell_of_data_is_taken_for_the_header(read, rows, delimiter, index):
    def saved(column):
        body = [[str(at)] * (index is not None) + list(row) for at, row in enumerate(rows)]
        return table([[index] * (index is not None) + [column, "kind"], *body], delimiter)

    assert read("p.csv", saved("prompt")) == [row[0] for row in rows]
    with pytest.raises(VargenError, match=r"no column.*'description', 'kind'"):
        read("p.csv", saved("description"))


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("p.csv", ",prompt,category\n0,fox,animal\n1,a sign,text\n2,cat,animal", "fox|a sign|cat"),
        ("p.tsv", 'prompt\tkind\n"Hi\ta\nfox\tb\na nail of 5"\tc\n', '"Hi|fox|a nail of 5"'),
        ("p.tsv", 'prompt\tkind\n"two\nlines"\ta\n', "two\nlines"),
        ("p.csv", "```csv\nprompt,id\ncat,1\n```\n", "cat"),
        ("p.txt", "```\ncat\ndog\n```\n", "cat|dog"),
        ("p.txt", "cat\ndog\n~~~\n", "cat|dog"),
        ("p.csv", 'id,prompt\n1,"a\n```\nb\n```"\n', "a\n```\nb\n```"),
        ("p.md", "| id | prompt |\n|---|:--|\n| 1 | cat |\n", "cat"),
        ("p.csv", "Exported,today\n\nid,caption\n1,cat\n", "cat"),
        ("p.csv", "Captions\n\nid,caption\n1,cat\n", "cat"),
        ("p.csv", "prompt\nsign,text,neon\na,b,c\n", "sign,text,neon|a,b,c"),
        ("p.json", {"f3": {"prompt": "kettle", "n": 1}, "07": {"prompt": "kite"}}, "kettle|kite"),
        ("p.json", {"10": "kettle", "2": "kite"}, "kettle|kite"),
        ("p.json", {"a.png": "kettle", "b.JPG": "kite"}, "kettle|kite"),
        ("p.json", {"prompt": {"0": "cat", "1": "dog"}, "n": {"0": 1, "1": 2}}, "cat|dog"),
        ("p.json", {"text": ["cat", "dog"], "id": [1, 2]}, "cat|dog"),
        ("p.json", {"prompts": [{"text": "cat"}, {"text": "dog"}]}, "cat|dog"),
        ("p.json", {"name": "mine", "prompts": ["cat", "dog"]}, "cat|dog"),
        ("p.json", {"prompt": "cat", "tags": ["a", "b"]}, "cat"),
    ],
)
def test_layouts(read, name, content, expected):
    assert read(name, content) == expected.split("|")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("p.csv", "cat\ntext\ndog\n", "If line 2 is the header"),
        ("p.txt", "id\tdescription\n1\tcat\n", "'id', 'description'"),
        ("p.json", {"f3": {"story": "cat"}, "07": {"story": "dog"}}, "'story'.*--column"),
        ("p.json", {"story": "cat", "kind": "animal"}, "'story', 'kind'"),
        ("p.json", '{"1": {"prompt": "a"}, "1": {"prompt": "b"}}', "'1' twice"),
    ],
)
def test_nothing_is_guessed(read, name, content, message):
    with pytest.raises(VargenError, match=message):
        read(name, content)


@pytest.mark.parametrize(
    ("name", "content", "expected", "remark"),
    [
        ("p.txt", "Here they are:\n```\ncat\n```\nEnjoy!", ["cat"], "outside the code fences"),
        ("p.txt", "id,prompt\n1,cat", ["id,prompt", "1,cat"], "pass --column"),
        ("p.csv", "By,Ann\nid,prompt\n1,cat\n", ["cat"], "line 2.*for the header"),
        ("p.csv", 'id,prompt\n1,"a\n2,b"\n', ["a\n2,b"], "joins lines 2 to 3"),
        ("p.csv", "id,prompt,note\n1,a cat, black\n", ["a cat"], "line 2.*cut.*quotes"),
        ("p.csv", "id,prompt,note\n1,a cat, black,\n", ["a cat"], "line 2.*cut.*quotes"),
        ("p.tsv", 'prompt\n"a\nb"\n', ["a\nb"], "joins lines 2 to 3"),
        ("p.jsonl", '{"prompt": NaN}\n{"prompt": "cat"}', ["cat"], "without text"),
    ],
)
def test_what_is_in_doubt_is_said(read, name, content, expected, remark):
    with pytest.warns(VargenWarning, match=remark):
        assert read(name, content) == expected


def test_a_folder_gives_one_prompt_a_file_in_natural_order(tmp_path):
    with pytest.raises(VargenError, match=r"\.txt file there"):
        read_prompts(tmp_path)
    for name, text in {"10.txt": "snail\n", "2.TXT": "kites", "1.txt": "kettle"}.items():
        (tmp_path / name).write_text(text)
    (tmp_path / "._1.txt").write_bytes(b"\0\5")
    captions = read_captions(tmp_path)
    assert [(one.names["key"], one.prompt) for one in captions] == [
        ("1", "kettle"),
        ("2", "kites"),
        ("10", "snail"),
    ]
    (tmp_path / "1.txt").write_text("a tin\nkettle")
    with pytest.warns(VargenWarning, match=r"several lines: '1\.txt'"):
        assert read_prompts(tmp_path)[0] == "a tin kettle"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("text", ["é", "кот и пёс\n", "a 猫\n", ""])
def test_unicode_is_read_without_remark(text, encoding):
    assert decode_text(text.encode(encoding), "f") == text


@pytest.mark.parametrize(
    ("data", "text"),
    [("café\nnaïve “é”".encode("cp1252"), "café\nnaïve “é”"), ("кот".encode("cp1251"), "êîò")],
)
def test_windows_1252_gets_one_warning_that_shows_the_result(data, text):
    with pytest.warns(VargenWarning, match=f"Windows-1252.*{text.split()[0]}") as caught:
        assert decode_text(data, "f") == text
    assert len(caught) == 1


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("p.yaml", "prompts:\n  - a fox\n  - a car\n"),
        ("p.py", 'prompts = [\n  "a fox",\n]\n'),
        ("p.txt", "{\\rtf1\\ansi\n\\f0 a fox}"),
        ("p.txt", "<!DOCTYPE html>\n<html>a fox</html>"),
        ("p.txt", "version https://git-lfs.github.com/spec/v1\nsize 12\n"),
        ("p.txt", "['a fox', 'a car']\n"),
        ("p.txt", "{'prompt': 'a fox'}\n{'prompt': 'a car'}\n"),
        ("p.csv", "file,caption\na.png,\"['a fox', 'a red fox']\"\n"),
        ("p.jsonl", '[0, "a fox"]\n[1, "a car"]\n'),
    ],
)
def test_markup_is_not_taken_for_prompts_unsaid(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    with pytest.warns(VargenWarning, match="prompt"):
        read_prompts(tmp_path / name)


@pytest.mark.filterwarnings("error")
def test_prompts_may_hold_brackets(tmp_path):
    prompts = ["[cat|dog] on a mat", "{a|b} fox", "<lora:x> car", "['tis] the season"]
    (tmp_path / "p.txt").write_text("\n".join(prompts))
    assert read_prompts(tmp_path / "p.txt") == prompts


@pytest.mark.parametrize("order", [1, -1])
def test_the_order_of_keys_does_not_choose_among_lists(read, order):
    lists = [("captions", ["a", "b", "c"]), ("prompts", ["cat"]), ("mine", ["x", "y"])]
    document = dict(lists[::order])
    with pytest.warns(VargenWarning, match="'prompts'.*'captions'.*--column"):
        assert read("p.json", document) == ["cat"]
    for column, expected in lists:
        assert read("p.json", document, column) == expected


@pytest.mark.parametrize(
    "text",
    [
        "id, prompt\n1, cat\n2, dog",
        "id,prompt\na,cat, black\nb,dog",
        "image name | caption\na | cat\nb | dog",
        "id, text\n1, cat\n2, dog",
    ],
)
def test_a_typed_header_in_a_plain_list_is_pointed_out(read, text):
    with pytest.warns(VargenWarning, match="header.*--column"):
        read("p.txt", text)


@pytest.mark.parametrize(
    "line",
    [
        "{0} a fox",
        "{1}: a fox",
        "{1:03}. a fox",
        "Prompt {1}: a fox",
        "img_{0},a fox",
        "{0},3D render of a fox",
        "{0}|2 foxes",
        "{0},13{1},a fox",
        "{1} - a fox",
        "a fox|{0}.png",
    ],
)
def test_a_lines_number_or_file_joins_no_prompt_unsaid(tmp_path, line):
    (path := tmp_path / "p.txt").write_text("\n".join(line.format(n, n + 1) for n in (2, 0, 1)))
    with pytest.warns(VargenWarning, match="file or id") as caught:
        read_prompts(path)
    assert len(caught) == 1


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "line", ["{} apples", "19{}0: a street", "{}:4 photo", "{}-storey house", "{},000 cranes"]
)
def test_prompts_may_count(tmp_path, line):
    (path := tmp_path / "p.txt").write_text("\n".join(map(line.format, (1, 2, 3))))
    assert len(read_prompts(path)) == 3
