import csv
import io
import json
import unicodedata

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from vargen.data.prompts import read_prompts
from vargen.data.text import decode_text
from vargen.utils.errors import VargenError, VargenWarning

pytestmark = pytest.mark.filterwarnings("ignore:.*Windows-1252")
seeded = settings(
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=150,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
words = st.lists(st.text("abcé’,;\"'|#[{0 ", min_size=1, max_size=6), max_size=4)
prompt_lists = st.lists(words.map(lambda w: " ".join(["a", *w]).strip()), min_size=1, max_size=6)
encodings = st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"])
line_ends = st.sampled_from(["\n", "\r\n", "\r"])


def save(folder, name, content):
    path = folder / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


@seeded
@given(
    prompts=prompt_lists,
    encoding=encodings,
    end=line_ends,
    delimiter=st.sampled_from(",;\t"),
    column=st.sampled_from(["prompt", "Prompt", "CAPTION", " Text "]),
    before=st.integers(0, 2),
    after=st.integers(0, 2),
    title=st.booleans(),
    blanks=st.booleans(),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_a_table_gives_its_prompts_however_it_was_saved(
    tmp_path, prompts, encoding, end, delimiter, column, before, after, title, blanks, quoting
):
    text = io.StringIO()
    writer = csv.writer(text, delimiter=delimiter, lineterminator=end, quoting=quoting)
    if title:
        writer.writerows([["My pictures, second try"], []])
    writer.writerow([*["id", "kind"][:before], column, *["note", "seed"][:after]])
    for prompt in prompts:
        writer.writerow(["1"] * before + [prompt] + ["x"] * after)
        if blanks:
            writer.writerow([""] * (before + 1 + after))
    assert read_prompts(save(tmp_path, "p.csv", text.getvalue().encode(encoding))) == prompts


@seeded
@given(prompt_lists, encodings, line_ends, st.sampled_from(["txt", "jsonl", "json"]))
def test_lists_and_json_give_their_prompts(tmp_path, prompts, encoding, end, kind):
    lines = {
        "txt": [f" {prompt} " for prompt in prompts],
        "jsonl": [json.dumps({"id": 1, "Caption": p}, ensure_ascii=False) for p in prompts],
        "json": json.dumps(prompts, indent=1).split("\n"),
    }[kind]
    path = save(tmp_path, f"p.{kind}", (end * 2).join(lines).encode(encoding))
    assert read_prompts(path) == prompts


@seeded
@given(
    st.binary(max_size=40) | st.text('prompt,;\t"\n{}[]:1', max_size=40).map(str.encode),
    st.sampled_from([b"", b"prompt,id\n", b'{"prompt":']),
    st.sampled_from(["p.txt", "p.csv", "p.json", "p"]),
)
@pytest.mark.filterwarnings("ignore::vargen.utils.errors.VargenWarning")
def test_any_bytes_give_prompts_or_a_message(tmp_path, data, start, name):
    try:
        prompts = read_prompts(save(tmp_path, name, start + data))
    except VargenError as error:
        assert name in str(error)
    else:
        assert prompts
        assert all(prompt.strip() for prompt in prompts)


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        (
            "p.tsv",
            'Prompt\tCategory\n"Hi" on a wall\tArt\n5" nail\tx\n',
            ['"Hi" on a wall', '5" nail'],
        ),
        ("p.csv", "prompt\na sign, text, neon\ncat\n", ["a sign, text, neon", "cat"]),
        ("p.csv", "Prompts\n\nid;prompt\n1;a, b\nid;prompt\n2;c\n", ["a, b", "c"]),
        ("p.csv", 'text,prompt\nno,"two\nlines"\n', ["two\nlines"]),
        (
            "p.txt",
            "a sign, text, neon\n[cat|dog]\ntext\n",
            ["a sign, text, neon", "[cat|dog]", "text"],
        ),
        ("p.txt", "id\tprompt\r\n1\t猫\r\n".encode("utf-16"), ["猫"]),
        ("p.txt", "café\n".encode() + "thé\n".encode("cp1252"), ["café", "thé"]),
        ("p.txt", unicodedata.normalize("NFD", "café"), ["café"]),
        ("p.txt", "\x1b[32mred\xa0apple\x1b[0m\x00\n", ["red apple"]),
        ("p.jsonl", '```json\n// mine\n{"prompt": "cat\\u0000"}\n```\n', ["cat"]),
        ("p.json", '{"prompts": ["cat", 207]}', ["cat", "207"]),
    ],
)
def test_awkward_files(tmp_path, name, content, expected):
    assert read_prompts(save(tmp_path, name, content)) == expected


def test_coco_gives_each_image_its_longest_caption_in_id_order(tmp_path):
    captions = [(10, "a very long caption"), (9, "dog"), (9, "a dog \n"), (10, "short")]
    annotations = [{"image_id": image, "caption": text} for image, text in captions]
    path = save(tmp_path, "c.json", json.dumps({"images": [], "annotations": annotations}))
    assert read_prompts(path) == ["a dog", "a very long caption"]


@pytest.mark.parametrize("data", [b"cat\ndog", b"id,prompt\n1,cat\n2,dog", b'["cat", "dog"]'])
def test_standard_input(monkeypatch, data):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(data)))
    assert read_prompts("-") == ["cat", "dog"]


def test_a_missing_column_lists_the_columns_and_the_option(tmp_path):
    path = save(tmp_path, "p.csv", "Title\nid;Description\n1;cat\n")
    with pytest.raises(VargenError, match=r"'id', 'Description'.*--column"):
        read_prompts(path)
    assert read_prompts(path, "description") == ["cat"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("p.csv", "id,prompt\n1,red, round\n", "line 2 does not fit"),
        ("p.csv", 'id,prompt\n1,"open\n2,b\n', "line 2 opens a quote"),
        ("p.csv", "prompt,Prompt\na,b\n", "two columns"),
        ("p.jsonl", '{"prompt": "a"}\n{"prompt": \n', "not valid JSON"),
        ("p.jsonl", '{"prompt": "a"}\n{"prompt": ["b"]}', "line 2"),
        ("p.txt", "猫、犬".encode("shift-jis"), "as UTF-8"),
        ("p.txt", "cat".encode("utf-16")[:-1], "not whole"),
        ("p.xlsx", b"PK\x03\x04\x14\x00\x00\x00", "as UTF-8"),
        ("p.csv", "\n \n", "no prompts"),
    ],
)
def test_bad_files_name_the_cause(tmp_path, name, content, message):
    with pytest.raises(VargenError, match=message):
        read_prompts(save(tmp_path, name, content))


def test_a_row_without_its_prompt_is_reported(tmp_path):
    with pytest.warns(VargenWarning, match="line 3"):
        assert read_prompts(save(tmp_path, "p.csv", "id,prompt\n1,cat\n2,\n")) == ["cat"]


def test_decode_text_unifies_line_ends():
    assert decode_text("a\r\nb\rc".encode("utf-32"), "f") == "a\nb\nc"


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.csv", "prompt\nsign,text,neon\ncat\n", ["sign,text,neon", "cat"]),
        ("a.csv", 'id,caption\n1,"sign;text;neon"\n2,cat\n', ["sign;text;neon", "cat"]),
        ("a.tsv", "id\tcaption\n1\tsign,text,neon\n2\ta,b,c\n", ["sign,text,neon", "a,b,c"]),
        ("list", "cat\nsign,text,neon\ndog\n", ["cat", "sign,text,neon", "dog"]),
        ("a.csv", "Prompts,v2,\nid,prompt,n\n1,cat,2\n", ["cat"]),
    ],
)
def test_a_prompt_that_holds_a_columns_name_is_no_header(tmp_path, name, content, expected):
    assert read_prompts(save(tmp_path, name, content)) == expected
