import json
import sys

import pytest
import torch
import torch.nn.functional as F
from conformance import synthetic
from family_kit import CASES, read_case, save_case, save_t5
from hypothesis import given
from hypothesis import strategies as st

from vargen import VargenError, VargenWarning
from vargen.models.conditioning.caption_cleaning import clean_caption
from vargen.models.conditioning.imagenet import class_names, find_class
from vargen.models.loading import load_model, random_model

CAPTIONS = json.loads((CASES / "llamagen_captions.json").read_text(encoding="utf-8"))["pairs"]


def test_captions_are_cleaned_as_in_training():
    assert [[raw, clean_caption(raw)] for raw, _ in CAPTIONS] == CAPTIONS


def test_plain_captions_need_neither_ftfy_nor_beautiful_soup(monkeypatch):
    monkeypatch.setitem(sys.modules, "ftfy", None)
    monkeypatch.setitem(sys.modules, "bs4", None)
    assert clean_caption("A red fox, asleep") == "a red fox, asleep"


@given(st.text(st.characters(min_codepoint=32, max_codepoint=126, exclude_characters="&")))
def test_ftfy_would_leave_plain_text_as_it_is(text):
    import ftfy

    assert ftfy.fix_text(text) == text


def test_markup_that_the_html_parser_rejects_is_still_cleaned():
    assert clean_caption("A fox <![ in snow").startswith("a fox")


def test_classes_by_name_and_synonym():
    wanted = {"tench": 0, " Golden_Retriever": 207, "red panda": 387, "jack o' lantern": 607}
    wanted |= {"toilet paper": 999, "maillot, tank suit": 639, "tank suit": 639}
    assert {name: find_class(name) for name in wanted} == wanted


def test_only_three_names_are_ambiguous():
    ambiguous = []
    for index, (name, *_) in enumerate(class_names()):
        try:
            assert find_class(name) == index
        except VargenError as error:
            assert f"{index} ({name}" in str(error)
            ambiguous.append(name.lower())
    assert sorted(ambiguous) == sorted(["crane", "maillot", "cardigan"] * 2)


@pytest.mark.parametrize(
    ("name", "hint"),
    [("golden retreiver", "'golden retriever' (207)"), ("a photo of a macaw", "'macaw' (88)")],
)
def test_unknown_classes_get_suggestions(name, hint):
    with pytest.raises(VargenError) as error:
        find_class(name)
    assert hint in str(error.value)


def test_a_class_is_the_same_by_name_id_or_digits():
    model = random_model("llamagen-b-256")
    layout = model.layout()
    otter, null = model.condition("otter", None, layout).encode()
    for prompt in (360, "360", " 360 "):
        assert model.describe(prompt) == "otter"
        assert torch.equal(
            model.condition(prompt, "", layout).encode()[0].embeddings, otter.embeddings
        )
    _, against = model.condition(1, "otter", layout).encode()
    assert torch.equal(against.embeddings, otter.embeddings)
    assert not torch.equal(null.embeddings, otter.embeddings)
    for prompt in (1000, -1, "-1", True, 2.5, torch.zeros(1, 4)):
        with pytest.raises(VargenError, match="class id from 0 to 999"):
            model.condition(prompt, None, layout)


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        (" ", "empty"),
        ("寺院", "Nothing is left"),
        ("caf\udce9", "not valid Unicode"),
        (7, "not the class id 7"),
        (torch.zeros(0, 2048), "1 to 120"),
        (torch.zeros(121, 2048), "1 to 120"),
        (torch.zeros(5, 512), "2048"),
        (torch.full((5, 2048), torch.nan), "finite"),
    ],
)
def test_bad_captions_are_refused(prompt, message):
    model = random_model("llamagen-xl-t2i-256")
    with pytest.raises(VargenError, match=message):
        model.condition(prompt, None, model.layout())


@torch.no_grad()
def test_the_named_t5_file_is_loaded_and_not_its_neighbour(tmp_path):
    t5, path = save_t5(tmp_path / "t5"), save_case("llamagen_t2i_tiny", tmp_path / "t2i.pt")
    t5.encoder.final_layer_norm.weight *= 2
    torch.save(t5.state_dict(), tuned := tmp_path / "t5" / "tuned.pt")
    encoder = load_model(path, size=80, heads=2, text_encoder=tuned).text_encoder
    expected = t5(input_ids=torch.tensor([[5, 9, 1]])).last_hidden_state[0]
    torch.testing.assert_close(encoder.features([5, 9, 1]), expected)


@pytest.mark.hub
def test_the_real_t5_gives_the_official_features(tmp_path):
    from transformers import AutoTokenizer, T5EncoderModel

    repo = "google/flan-t5-small"
    tokenizer, t5 = AutoTokenizer.from_pretrained(repo), T5EncoderModel.from_pretrained(repo)
    shapes = read_case("llamagen_t2i_tiny")[0]["shapes"]
    shapes["cls_embedding.uncond_embedding"] = [120, 512]
    shapes["cls_embedding.cap_proj.fc1.weight"] = [128, 512]
    weights = synthetic.state_dict(shapes)
    torch.save(weights, tmp_path / "t2i.pt")
    model = load_model(tmp_path / "t2i.pt", size=80, heads=2, text_encoder=repo)

    @torch.no_grad()
    def official(text):
        batch = tokenizer(
            text, max_length=120, padding="max_length", truncation=True, return_tensors="pt"
        )
        features = t5(**batch).last_hidden_state[batch.attention_mask.bool()]
        hidden = features @ weights["cls_embedding.cap_proj.fc1.weight"].T
        return F.gelu(hidden, approximate="tanh") @ weights["cls_embedding.cap_proj.fc2.weight"].T

    conditioning = model.condition("A <b>Red</b> Fox", "Blurry, dull café photo", model.layout())
    wanted, against = conditioning.encode()
    torch.testing.assert_close(wanted.embeddings, official("a red fox"), rtol=0, atol=1e-5)
    negative = official("blurry, dull café photo")
    torch.testing.assert_close(against.embeddings, negative, rtol=0, atol=1e-5)
    assert conditioning.length == len(negative)

    with pytest.warns(VargenWarning, match="first 120 tokens"):
        long, _ = model.condition("a red fox " * 60, None, model.layout()).encode()
    torch.testing.assert_close(long.embeddings, official("a red fox " * 60), rtol=0, atol=1e-5)
