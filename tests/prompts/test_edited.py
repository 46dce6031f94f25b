"""Files that a shell or a script added to."""

import pytest

from vargen.prompts import decode_text, read_prompts
from vargen.utils.errors import VargenWarning

pytestmark = pytest.mark.filterwarnings("error::vargen.utils.errors.VargenWarning")


@pytest.mark.parametrize(
    "data",
    [
        b"red apple\n" * 5 + "a dog in the snow\r\n".encode("utf-16le"),  # PowerShell's >>
        b"a cats\r\n" + "a dog\r\n".encode("utf-16le"),
        "a cat\r\n".encode("utf-16") + b"a dog in snow \r\n",  # cmd's >>
    ],
)
def test_lines_in_two_encodings_are_not_garbled_unsaid(data):
    with pytest.warns(VargenWarning, match="mixes UTF-16"):
        decode_text(data, "f")


@pytest.mark.parametrize("text", ["山山上\r\n", "“ਲਾਲ ਸੇਬ”\r\n", "• ഊഞ്ഞാൽ\n", "苹果,ਸੇਬ\n"])
def test_scripts_that_hold_a_line_ends_bytes_are_clean(text):
    assert decode_text(text.encode("utf-16"), "f") == text.replace("\r", "")


@pytest.mark.parametrize(
    "text",
    [
        "id\tprompt\tkind\n1\ta cat\tpet\n2\ta dog\nwith a hat\tpet\n",
        "file,text\n1.png,a dog\nwith a hat,and a scarf\n",
        "id,prompt\n# easy ones, first\n1,a cat\n",
        "id,prompt\n1,a cat\n#2,a dog\n",
        "prompt\na cat\n(1 row)\n",
    ],
)
def test_a_line_that_is_no_row_gives_no_prompt_unsaid(tmp_path, text):
    (path := tmp_path / "p.csv").write_text(text)
    with pytest.warns(VargenWarning, match="Took"):
        read_prompts(path)


@pytest.mark.parametrize(
    "text",
    [
        "id,prompt,kind\n1,cat\n1b,dog\n",
        "id,prompt\n# 1,cat\n# 2,dog\n",
        "title,prompt\n1984,cat\nStar Wars,dog\n",
        "file_name,text\n1.png,cat\nmy dog.jfif,dog\n",
    ],
)
def test_unusual_ids_are_clean(tmp_path, text):
    (path := tmp_path / "p.csv").write_text(text)
    assert read_prompts(path) == ["cat", "dog"]
