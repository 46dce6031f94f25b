"""The words that a model learns, and `terms.json`."""

import json

import pytest
from training_support import FLAGS

from vargen import VargenError
from vargen.training import captions
from vargen.training.terms_file import read_terms

TRAIN = ("-o", "model", "--steps", 2, *FLAGS)


def test_words_past_the_limit_are_named(vargen, data, monkeypatch):
    monkeypatch.setattr(captions, "MAX_TERMS", 2)
    assert "leave out 'red'" in " ".join(vargen("train", data, *TRAIN).err.split())


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"words": ["a b",]}', "line 1"),
        ("[" * 100_000, "not valid JSON"),
        ('["day"]', "must be an object"),
        ('{"format_version": "1"}', "unquoted"),
        ('{"format_version": 2}', "Upgrade"),
        ('{"groups": {"light": ["day"]}}', "needs an entry named terms"),
        ('{"groups": {"light": {"terms": {}, "requried": true}}}', "not 'requried'"),
        ('{"groups": {"light": {"terms": {}, "required": true}}}', "has no terms"),
    ],
    ids=range(8),
)
def test_a_mistake_in_terms_json_is_for_its_author_to_correct(tmp_path, text, message):
    (tmp_path / "terms.json").write_text(text)
    with pytest.raises(VargenError, match=message) as caught:
        read_terms(tmp_path / "terms.json")
    assert "Restore" not in str(caught.value)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"group": {}}', "'group', which means nothing"),
        ('{"words": ["one"], "words": ["two"]}', "repeats 'words'"),
        ('{"words": ["Day", "day"]}', "no prompt can name: 'Day'"),
        ('{"groups": {"light": {"terms": {"day": {}}, "required": "false"}}}', "true or false"),
        (
            '{"groups": {"g": {"terms": {"a1": {"synonyms": ["B1"]}, "b1": {}}}}}',
            "several terms: 'B1'",
        ),
    ],
)
def test_what_terms_json_says_in_vain_is_refused(tmp_path, text, message):
    (tmp_path / "terms.json").write_text(text)
    with pytest.raises(VargenError, match=message):
        read_terms(tmp_path / "terms.json")


@pytest.mark.filterwarnings("ignore:.*Windows-1252")
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_terms_json_reads_as_editors_save_it(tmp_path, encoding):
    text = json.dumps({"words": ["café au lait"]}, ensure_ascii=False)
    (tmp_path / "terms.json").write_text(text, encoding=encoding)
    assert read_terms(tmp_path / "terms.json").names == ["café au lait"]
