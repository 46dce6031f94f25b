"""A refusal suggests only the options, methods and prompts that the model takes."""

import re
from pathlib import Path

import pytest

from vargen import VargenError, VargenPipeline
from vargen.acceleration.registry import method_names
from vargen.models.loading import load_model, random_model


def suggested(message):
    return " ".join(message.split()).partition("Choose from: ")[2].rstrip(".").split(", ")


@pytest.mark.parametrize("command", [("generate", "fox"), ("compare", "fox"), ("audit",)])
def test_options_of_another_kind_of_model_are_not_suggested(vargen, command):
    said = vargen(*command, "--method", "ar:window=4", status=2).err
    assert "ar has no options for mini" in said and "steps" not in said


def test_a_published_model_is_advised_on_before_its_download(vargen):
    def refusal(model, method):
        return vargen("generate", "1", "-m", model, "--method", method, status=2).err

    assert suggested(refusal("mar-base", "ar:window=4")) == ["steps", "denoising_steps"]
    assert suggested(refusal("mar-base", "exakt")) == ["ar", "cspd"]
    assert "exact does not suit" in refusal("mar-base", "exact:windw=4")
    assert "steps" not in refusal("./missing", "ar:window=4")


def test_every_suggested_method_suits_the_model(mini):
    with pytest.raises(VargenError) as error:
        mini("fox", method="cod")
    assert suggested(str(error.value)) == method_names(mini.model)
    assert "code" not in str(error.value)


@pytest.mark.parametrize("alias", ["mini", "llamagen-b-256", "emu3-gen", "lumina-mgpt-7b-768"])
@pytest.mark.filterwarnings("ignore::vargen.VargenWarning")
def test_height_is_suggested_only_where_it_works(alias):
    with pytest.raises(VargenError, match="Omit size") as error:
        load_model(alias, size=512)
    model = load_model(alias) if alias == "mini" else random_model(alias)
    if "--height" in str(error.value):
        assert model.size_of(model.layout(512))["height"] == 512
    else:
        with pytest.raises(VargenError, match="draws only"):
            model.layout(512)


@pytest.mark.filterwarnings("error::vargen.VargenWarning")
def test_a_suggested_prompt_is_drawn(vargen):
    said = " ".join(vargen("generate", "-m", "mini-photo", status=2).err.split())
    (prompt,) = re.findall(r'such as "(.*)"', said)
    assert Path(vargen("generate", prompt, "-m", "mini-photo").lines[0]).is_file()
    with pytest.raises(VargenError, match=f"empty.*such as '{prompt}'"):
        VargenPipeline.from_pretrained("mini-photo", device="cpu")(" ")
