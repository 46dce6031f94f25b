"""Lines of a table that are no prompts, or only part of one."""

import pytest

from vargen.data.prompts import read_prompts
from vargen.utils.errors import VargenWarning

pytestmark = pytest.mark.filterwarnings("error::vargen.utils.errors.VargenWarning")


@pytest.mark.parametrize(
    "text",
    [
        ",prompt,meta\n,english,kind\n0,a fox,wild\n1,a cat,pet\n",  # pandas' MultiIndex
        "id,prompt\nUInt8,String\n1,a fox\n2,a cat\n",  # ClickHouse's CSVWithNamesAndTypes
        "prompt\nNullable(String)\na fox\na cat\n",
        "prompt,kind\nstring,string\na fox,wild\na cat,pet\n",
        "prompt,seed\nTexte,Graine\na fox,1\na cat,2\n",
        "file_name,text\nDatei,Bildtext\na.png,a fox\nb.png,a cat\n",
        "id,prompt\n1,a fox\n2,a cat\nmetric,value\nfid,3.2\n",
        "kind,prompt\nwild,a fox\npet,a cat\n\nauthor,licence\nnobody,MIT\n",
    ],
)
def test_another_header_gives_no_prompt_unsaid(read, text):
    with pytest.warns(VargenWarning, match="looks like a header"):
        read(text)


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


def test_a_transposed_table_is_mentioned(read):
    with pytest.warns(VargenWarning, match="transpose"):
        read("prompt,a red fox,a grey cat\nkind,wild,pet\n")


@pytest.mark.parametrize(
    "text",
    [
        'prompt\na cat\n"a fox, runn',
        'prompt\na cat\n"a fox\nin sn',
        'id\tprompt\n1\t"a sign, ""OPEN"", in ne',
    ],
)
def test_a_table_that_ends_within_quotes_is_mentioned(read, text):
    with pytest.warns(VargenWarning, match="cut off"):
        read(text)


@pytest.mark.parametrize("delimiter", "\t,")
def test_a_line_break_in_the_first_column_is_mentioned(read, delimiter):
    text = "prompt|kind\na cat|pet\na dog\nwith a hat|pet\n".replace("|", delimiter)
    with pytest.warns(VargenWarning, match="start of the row below"):
        read(text)


@pytest.mark.parametrize(
    "cell",
    [
        "'a fox'",
        "'Joe''s shop'",
        '="a fox"',
        "a fox_x000D_",
        "tensor(207)",
        '"[{""role"": ""user""}]"',
        "<li>a fox</li>",
        "a fox\va cat",
        "a fox --n blurry --w 512",
    ],
)
def test_quotes_escapes_and_code_around_a_prompt_are_shown(read, cell):
    with pytest.warns(VargenWarning, match="as it stands"):
        read(f"id,prompt\n1,{cell}\n")


def test_a_table_set_by_spaces_is_mentioned_whatever_its_columns(tmp_path):
    (path := tmp_path / "p.txt").write_text('id prompt seed\n7 "a fox" 1\n3 "a cat" 2\n')
    with pytest.warns(VargenWarning, match="hold a file or id"):
        read_prompts(path)
    path.write_text("a caption box\na cat\n")
    assert len(read_prompts(path)) == 2
