"""JSON tools reorder keys. A model folder must then draw the same, or be refused."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from vargen import VargenError
from vargen.models.catalog import MINI_FOLDER
from vargen.models.families.mini import MiniConfig, save_folder
from vargen.models.loading import load_model

VERSION_1 = Path(__file__).parents[1] / "released" / "44bc734" / "model"


def backwards(value):
    if not isinstance(value, dict):
        return value
    return {key: backwards(value[key]) for key in reversed(value)}


def by_name(value):
    return json.loads(json.dumps(value, sort_keys=True))


def rewritten(source, folder, change):
    config = shutil.copytree(source, folder / "copy") / "config.json"
    config.write_text(json.dumps(change(json.loads(config.read_text()))))
    return config


def as_version_1(record):
    return {key: x for key, x in record.items() if key != "term_order"} | {"format_version": 1}


def vectors(folder, prompt):
    model = load_model(folder)
    return model.condition(prompt, None, model.layout()).encode()[0].vectors


@pytest.mark.parametrize("change", [by_name, backwards])
@pytest.mark.parametrize(("source", "prompt"), [(MINI_FOLDER, "flat fox"), (VERSION_1, "zebra")])
def test_reordered_keys_mean_the_same(tmp_path, source, prompt, change):
    copy = rewritten(source, tmp_path, change).parent
    assert torch.equal(vectors(copy, prompt), vectors(source, prompt))


def test_a_saved_folder_stores_the_order(tmp_path):
    model = load_model(VERSION_1)
    save_folder(tmp_path / "new", model.config, model.checkpoint, model.sketcher, model.tokenizer)
    config = rewritten(tmp_path / "new", tmp_path, lambda x: by_name(x) | {"examples": []})
    assert MiniConfig.read(config).terms.names == ["zebra", "apple", "moth", "fox", "rocket"]


def test_version_1_opens_as_it_was_written(tmp_path):
    config = rewritten(MINI_FOLDER, tmp_path, as_version_1)
    assert MiniConfig.read(config).terms.names == load_model("mini").config.terms.names


def sorted_subjects(record):
    subject = record["terms"]["groups"]["subject"]
    subject["terms"] = by_name(subject["terms"])
    return record


@pytest.mark.parametrize("change", [by_name, backwards, sorted_subjects])
def test_version_1_is_refused_where_its_order_is_lost(tmp_path, change):
    config = rewritten(MINI_FOLDER, tmp_path, lambda record: change(as_version_1(record)))
    with pytest.raises(VargenError, match=r"have been reordered.*term_order"):
        MiniConfig.read(config)


@pytest.mark.parametrize(
    ("change", "message"),
    [(lambda x: x[1:], "has 'red apple'"), (lambda x: [*x[1:], x[0]], "group by group")],
)
def test_an_order_that_does_not_fit_the_terms_is_refused(tmp_path, change, message):
    config = rewritten(MINI_FOLDER, tmp_path, lambda x: x | {"term_order": change(x["term_order"])})
    with pytest.raises(VargenError, match=message):
        MiniConfig.read(config)
