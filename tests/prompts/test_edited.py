"""Files that a shell or a script added to."""

import pytest

from vargen.prompts import read_prompts
from vargen.utils.errors import VargenWarning

pytestmark = pytest.mark.filterwarnings("error::vargen.utils.errors.VargenWarning")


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
