"""Tables that were joined end to end, and markup that a list of prompts was saved with."""

import pytest

from vargen.data.prompts import read_captions, read_prompts
from vargen.utils.errors import VargenWarning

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


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("p.md", "# Animals\n\ncat\ndog\n"),
        ("p.txt", "cat\n# food\napple\n"),
        ("p.md", "1. cat\n2. dog\n"),
        ("p.md", "- cat\n- dog\n"),
        ("p.md", "| No. | Image description |\n|---|:--|\n| 1 | cat |\n"),
        ("p.txt", "prompt\n------\ncat\n"),  # sqlite3
        ("p.tsv", '"prompt"\n"1"\t"cat"\n"2"\t"dog"\n'),  # R's write.table
        ("p.csv", "prompt\ncat\nprompt,seed\ndog,7\n"),
    ],
)
def test_markup_and_lost_rows_get_a_warning(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    with pytest.warns(VargenWarning):
        read_prompts(tmp_path / name)


def test_prompts_that_only_resemble_markup_get_none(tmp_path):
    prompts = ["#1 fan", "-5 degrees", "1.5 litres", '"1984" by Orwell', "*sparkles*"]
    (tmp_path / "p.txt").write_text("\n".join(prompts))
    assert read_prompts(tmp_path / "p.txt") == prompts


@pytest.mark.parametrize(
    "text",
    [
        'a dog\n"a cat, sitting"\n',  # a column, as Excel and pandas save it without its header
        'a dog\n"a sign saying ""hi"""\n',
        'a dog\n"two\nlines"\n',
        '"caf\\u00e9"\n"a dog"\n',  # jq without -r
        "0\na cat\na dog\n",  # pandas' header for a column without a name
        ",0\n0,a cat\n1,a dog\n",
    ],
)
def test_a_column_saved_as_text_is_not_taken_for_a_plain_list_unsaid(tmp_path, text):
    (path := tmp_path / "prompts.txt").write_text(text)
    with pytest.warns(VargenWarning, match="as a table's"):
        read_prompts(path)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("text", ['"OPEN" beside "SHUT"\na sign saying "hi"', "0\n1\n2"])
def test_quoted_words_and_class_ids_are_a_plain_list(tmp_path, text):
    (path := tmp_path / "prompts.txt").write_text(text)
    assert read_prompts(path) == text.split("\n")
