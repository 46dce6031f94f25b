"""Files that resemble another layout than their own."""

import json

import pytest

from vargen.utils.errors import VargenWarning

pytestmark = pytest.mark.filterwarnings("error::vargen.utils.errors.VargenWarning")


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


def test_only_cocos_annotations_lose_rows_unsaid(read):
    rows = [{"image_id": 3, "prompt": "cat"}, {"image_id": 3, "prompt": "a dog"}]
    assert read({"annotations": rows}) == ["a dog"]
    with pytest.warns(VargenWarning, match="Left out 1 of"):
        assert read({"prompts": rows}) == ["a dog"]


@pytest.mark.parametrize(
    "text",
    [
        "id,prompt\n1,cat\nprompt,category\ndog,animals\n",
        "prompt,category\ncat,animals\nid,prompt\n2,dog\n",
        "file_name,text\na.png,cat\nfile_name,caption\nb.png,dog\n",
        "id,prompt\n1,cat\nimage_id,caption\n2,dog\n",
        "type,text\nprompt,cat\ncaption,dog\n",
        "prompt,input,output\ncat,text,image\ndog,text,image\n",
    ],
)
def test_joined_tables_need_not_share_two_columns(read, text):
    assert read(text) == ["cat", "dog"]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("p.tsv", "A sign that says hi.\tText\nA shop called Joe's.\tText\n"),  # from grep
        ("p.txt", "A sign that says hi.\tText\nTwo cats.\tCounting\n"),
        ("p.csv", "text,a sign saying hi\ncolour,a red apple\n"),
    ],
)
def test_a_first_row_of_the_category_text_is_no_header_unsaid(read, name, text):
    with pytest.warns(VargenWarning, match="looks like a row"):
        read(text, name)


@pytest.mark.parametrize(
    "text", ["Name of the file,text\na.png,a cat\n", "text,note\na cat,one of the best\n"]
)
def test_a_header_may_be_wordy_and_its_prompts_short(read, text):
    assert read(text) == ["a cat"]


@pytest.mark.parametrize(
    "document",
    [
        {"text": ["a sign"], "data": ["a red cube"]},
        {"caption": "a sign", "data": [{"prompt": "cat"}, {"prompt": "dog"}]},
        {"prompt": "a sign", "data": ["a red cube", "a blue ball"]},
    ],
)
def test_lists_of_prompts_beside_the_key_that_is_read_are_named(read, document):
    with pytest.warns(VargenWarning, match="and not 'data'"):
        assert read(document) == ["a sign"]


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
    "text",
    [
        '"prompt"\n"1","a fox"\n"2","a cat"\n',  # R's write.table(sep=",")
        '"prompt"\n"fox";"a fox"\n"cat";"a cat"\n',
        'prompt\n0,"a fox, running"\n1,2 cats\n',  # pandas' to_csv(index_label=False)
        "prompt\n7\ta fox\n3\ta cat\n",
        "caption\nfox.png,a fox\ncat.png,a cat\n",
    ],
)
def test_row_names_under_a_header_of_one_column_are_mentioned(read, text):
    with pytest.warns(VargenWarning, match="names one column"):
        read(text)


@pytest.mark.parametrize(
    "text",
    [
        json.dumps('[{"id":1,"prompt":"a fox"},{"id":2,"prompt":"a cat"}]'),  # of df.to_json()
        json.dumps('{"Caption":{"0":"a fox","1":"a cat"}}'),
        "\n".join(json.dumps(json.dumps({"text": text})) for text in ("a fox", "a cat")),
        json.dumps([json.dumps({"prompt": "a fox"}, indent=2)]),  # of Spark's toJSON()
    ],
)
def test_json_that_was_encoded_twice_is_mentioned(read, text):
    with pytest.warns(VargenWarning, match="encoded twice"):
        read(text, "p.json")


@pytest.mark.parametrize(
    "text",
    [
        "['a fox',\n 'a cat']\n",  # pprint, and a notebook's output
        "prompts = [\n    'a fox',\n    'a cat'\n]\n",
        "prompts = ['a fox', 'a cat']\n",
        "'a fox',\n'a cat',\n",
        "('a fox',)\n('a cat',)\n",  # a database's rows
        "prompt\nb'a fox'\nb'a cat'\n",  # h5py's and TensorFlow's strings
    ],
)
def test_pythons_values_are_mentioned_however_they_are_laid_out(read, text):
    with pytest.warns(VargenWarning, match="as it stands"):
        read(text, "p.txt")


@pytest.mark.parametrize(
    "cell",
    [
        "['a fox in snow'\n 'a red fox']",  # NumPy wraps an array: a list column from Parquet
        "[{'generated_text': 'a fox'}]",  # transformers' image-to-text pipeline
        "{'<CAPTION>': 'a fox'}",  # Florence-2
        "[['a fox', 'a red fox']]",
        "[np.str_('a fox'), np.str_('a red fox')]",
        "('a fox', 'a red fox')",
        "(0, 'a fox')",
        'b"a fox\'s den"',
        "3    a fox in the sn...\nName: caption, dtype: object",  # a selection, not its item
    ],
)
def test_pythons_values_are_mentioned_in_a_cell(read, cell):
    with pytest.warns(VargenWarning, match="as it stands"):
        read('id,caption\n1,"{}"\n'.format(cell.replace('"', '""')))


@pytest.mark.parametrize(
    "text",
    [
        'file_name caption\n2.png "a fox"\n1.png "an owl"\n',  # to_csv(sep=" ")
        "file_name caption\n    2.png   a fox\n    1.png  an owl\n",  # to_string(index=False)
        '"file" "caption"\n"2.png" "a fox"\n"1.png" "an owl"\n',  # R's write.table
    ],
)
def test_a_header_does_not_hide_the_files_that_lines_start_with(read, text):
    with pytest.warns(VargenWarning, match="hold a file or id"):
        read(text, "p.txt")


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


@pytest.mark.parametrize(
    ("name", "text"),
    [
        *(("p.csv", f"id,prompt\n1,fox\n2,{x}") for x in ("NA", "nan", "#NAME?", "\\N", "Total")),
        ("p.tsv", 'id\tprompt\n1\ta sign saying \\"hi\\"'),
        ("p.tsv", "id\tprompt\n1\ta fox\\nin snow"),
        ("p.csv", "prompt|note\na fox \\| snow"),
        ("p.txt", '"","x"\n"1","a fox"\n"2","an owl"'),
        ("p.txt", "   prompt\n0   a fox\n1  an owl"),
        ("p.txt", "a fox\u2028an owl"),
    ],
)
def test_what_an_export_left_in_a_prompt_is_shown(read, name, text):
    with pytest.warns(VargenWarning, match="for one prompt, as it stands"):
        read(text, name)


def test_prompts_that_only_start_like_such_marks_are_quiet(read):
    prompts = ["NASA rocket", "Total eclipse", "nan bread", "fox \\(animal\\)", "0 degrees"]
    assert read("\n".join(prompts), "p.txt") == prompts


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
def test_a_line_that_is_no_row_gives_no_prompt_unsaid(read, text):
    with pytest.warns(VargenWarning, match="Took"):
        read(text)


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


@pytest.mark.parametrize(
    "content",
    [
        [{"question_id": x, "prompt": "Describe it.", "text": x} for x in ("cat", "dog")],  # LLaVA
        "file,Prompt,Caption\n1.png,Describe it.,cat\n2.png,Describe it.,dog\n",
    ],
)
def test_a_captioners_instruction_is_not_every_prompt_unsaid(read, content):
    with pytest.warns(VargenWarning, match="same prompt.*--column (text|Caption)"):
        assert read(content) == ["Describe it."] * 2


def test_one_prompt_at_several_seeds_is_clean(read):
    assert read("prompt,seed,text\ncat,1,x\ncat,2,x\n") == ["cat", "cat"]


@pytest.mark.parametrize(
    "text",
    [
        "Here are two prompts:\n\na cat\na dog\n",
        "   prompt  seed\na red fox     7\n    a cat     8\n",  # pandas' to_string
        "┌────────┐\n│ prompt │\n│ a cat  │\n└────────┘\n",  # DuckDB and Polars
        "a cat\nNegative prompt: blurry\n",
        "a cat\nSteps: 20, Sampler: Euler a, CFG scale: 7\n",
    ],
)
def test_what_a_program_printed_around_prompts_is_mentioned(read, text):
    with pytest.warns(VargenWarning, match="a prompt|one prompt"):
        read(text, "p.txt")


@pytest.mark.parametrize("text", ["neon  text\na cat", "a photo of:\na sketch of:", "Steps: 3"])
def test_prompts_that_resemble_such_output_are_clean(read, text):
    assert read(text, "p.txt") == text.split("\n")


@pytest.mark.parametrize(
    "text",
    [
        "**Animals**\na cat\na dog\n",  # a chat assistant's list
        "**1.** a cat\n**2.** a dog\n",
        "**Prompt 1:** a cat\n**Prompt 2:** a dog\n",
        "Prompt: a cat\nPrompt: a dog\n",
        "==> a.txt <==\na cat\n\n==> b.txt <==\na dog\n",  # head and tail, of several files
        "['a cat' 'a dog'\n 'an owl' 'a fox']\n",  # NumPy wraps what it prints
        "['a cat', 'a dog',\n 'an owl']\n",
        "{0: 'a cat', 1: 'a dog'}\n",  # Series.to_dict()
        'id prompt\n0 "a cat"\n1 "a dog"\n',  # R's write.table, and to_csv(sep=" ")
        "000000000139 a cat\n000000000285 a dog\n000000000632 an owl\n",
    ],
)
def test_more_of_what_tools_print_is_mentioned(read, text):
    with pytest.warns(VargenWarning):
        assert read(text, "p.txt") == [line.strip() for line in text.split("\n") if line]


@pytest.mark.parametrize(
    "text",
    ["a **red** cat\na dog", "1920 street\n1950 street\n007 in a car", '2 "STOP" signs\na "cat"'],
)
def test_prompts_that_resemble_those_are_clean(read, text):
    assert read(text, "p.txt") == text.split("\n")


@pytest.mark.parametrize("column", ["Prompts", "captions", "prompt_text"])
def test_a_label_called_text_does_not_hide_the_prompts_unsaid(read, column):
    with pytest.warns(VargenWarning, match=f"--column {column}") as caught:
        assert read(f"{column},text\na red sign,STOP\na shop door,OPEN\n") == ["STOP", "OPEN"]
        assert read([{column: "a red sign", "text": "STOP"}] * 9) == ["STOP"] * 9
    assert len(caught) == 2
    assert read(f"{column},prompt\na red sign,sign\na shop door,door\n") == ["sign", "door"]


@pytest.mark.parametrize("end", ["", "\0", "\0\n"])
def test_prompts_that_nul_separates_are_not_joined_unsaid(read, end):
    text = "a red fox asleep in the snow\0a black cat on a garden wall" + end  # jq --raw-output0
    with pytest.warns(VargenWarning, match="line 1 .* NUL"):
        read(text, "p.txt")


def test_nul_as_padding_is_dropped_quietly(read):
    text = "a red fox asleep in the snow\0\n\0a black cat on a garden wall\n\0\0"
    assert read(text, "p.txt") == ["a red fox asleep in the snow", "a black cat on a garden wall"]
