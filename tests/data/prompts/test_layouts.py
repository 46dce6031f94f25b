"""The layouts of published prompt sets, and files that have two readings."""

import csv
import io
import json

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from vargen.data.prompts import read_captions, read_prompts
from vargen.data.text import decode_text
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
        ("p.csv", "By,Ann\nid,prompt\n1,cat\n", "cat"),
        ("p.csv", 'id,prompt\n1,"a\n2,b"\n', "a\n2,b"),
        ("p.txt", "prompt\ncat\n", "cat"),
        ("p.csv", 'id,prompt\n1,"a\n```\nb\n```"\n', "a\n```\nb\n```"),
        ("p.csv", "| id | prompt |\n|---|:--|\n| 1 | cat |\n", "cat"),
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
        ("p.txt", "id\tdescription\n1\tcat\n", "starts as a table.*--column"),
        ("p.txt", "id,prompt\n1,cat", "starts as a table.*--column"),
        ("p.txt", '{"prompt": "cat"}', "starts as JSON"),
        ("p.txt", "a red fox\0a black cat", "control character"),
        *((f"p.{x}", "- cat", "Save them as .txt") for x in ("yaml", "py", "html")),
        ("p.jsonl", '[0, "a fox"]\n[1, "a car"]\n', "where one text is needed"),
        ("p.json", {"f3": {"story": "cat"}, "07": {"story": "dog"}}, "'story'.*--column"),
        ("p.json", {"story": "cat", "kind": "animal"}, "'story', 'kind'"),
        ("p.json", '{"1": {"prompt": "a"}, "1": {"prompt": "b"}}', "'1' twice"),
    ],
)
def test_nothing_is_guessed(read, name, content, message):
    with pytest.raises(VargenError, match=message):
        read(name, content)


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
    assert read_prompts(tmp_path)[0] == "a tin kettle"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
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


@pytest.mark.filterwarnings("error")
def test_prompts_may_hold_brackets(tmp_path):
    prompts = ["[cat|dog] on a mat", "{a|b} fox", "<lora:x> car", "['tis] the season"]
    (tmp_path / "p.txt").write_text("\n".join(prompts))
    assert read_prompts(tmp_path / "p.txt") == prompts


@pytest.mark.parametrize("order", [1, -1])
def test_the_order_of_keys_does_not_choose_among_lists(read, order):
    lists = [("captions", ["a", "b", "c"]), ("prompts", ["cat"]), ("mine", ["x", "y"])]
    document = dict(lists[::order])
    with pytest.raises(VargenError, match=r"has the lists.*--column"):
        read("p.json", document)
    for column, expected in lists:
        assert read("p.json", document, column) == expected


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "line", ["{} apples", "19{}0: a street", "{}:4 photo", "{}-storey house", "{},000 cranes"]
)
def test_prompts_may_count(tmp_path, line):
    (path := tmp_path / "p.txt").write_text("\n".join(map(line.format, (1, 2, 3))))
    assert len(read_prompts(path)) == 3
