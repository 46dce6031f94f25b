"""What a front end takes from a client, and what it advises when it refuses."""

import re

import pytest

from vargen import VargenError, VargenPipeline
from vargen.acceleration import method_names, parse_method
from vargen.demo.editing import redraw
from vargen.demo.form import offered_methods
from vargen.demo.pictures import data_url
from vargen.demo.service import DemoService


@pytest.fixture(scope="module")
def service(mini):
    queries = VargenPipeline.from_pretrained("mini-lpd", device="cpu")
    service = DemoService({"mini": mini, "mini-lpd": queries})
    yield service
    service.worker.close()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prompt": " "}, "prompt is empty"),
        ({"prompt": ["fox", "fox"]}, "must be text"),
        ({"prompt": "fox " * 251}, "limit is 1,000"),
        ({"negative_prompt": "fox " * 251}, "limit is 1,000"),
        ({"prompt": "fox \ud800"}, "surrogate"),
        ({"model": "mini-photo"}, "Unknown model"),
        ({"method": "lantern:draft=mini-photo"}, "'mini-photo', which was not loaded at the start"),
        ({"method": "sjd:window=65"}, "window to 64"),
        ({"method": "zip-jacobi:window=17"}, "window to 16"),
        ({"method": "lantern:k=1025"}, "k to 1024"),
        ({"images": 5}, "from 1 to 4"),
        ({"seed": [1]}, "whole number"),
        ({"seed": -1}, "nearest valid value is 0"),
        ({"top_p": float("nan")}, "top_p"),
    ],
)
def test_requests_past_the_limits_are_refused(service, options, message):
    options = {"prompt": "fox"} | options
    with pytest.raises(VargenError, match=message):
        service.check(methods=[options.pop("method", None)], **options)


def test_requests_at_the_limits_pass(service):
    methods = ["lantern:draft=mini,window=64,k=1024"]
    request = service.check("fox " * 250, None, methods, " 7 ", 4)
    assert (request.seed, request.images, request.methods[0].draft) == (7, 4, "mini")


@pytest.mark.parametrize("model", ["mini", "mini-lpd"])
def test_every_advised_value_is_accepted(service, model):
    pipe, advised = service.models[model].pipe, {}
    for name in method_names(pipe.model):
        kind = parse_method(name).kind
        for key in kind.options_for(pipe.model):
            if kind.options[key].limits:
                with pytest.raises(VargenError) as refusal:
                    service.check("fox", model, [f"{name}: {key.upper()} = 9999999"])
                value = re.search(r"nearest valid value is (\S+)\.$", str(refusal.value))[1]
                service.check("fox", model, [f"{name}:{key}={value}"])
                advised[name, key] = value
    assert advised["locality", "steps"] == "256"  # the model's cells


def test_only_a_model_that_can_draft_is_advised(service):
    drafts = service.models["mini"].choices(parse_method("exact").kind)
    assert "mini" in drafts and "mini-lpd" not in drafts
    with pytest.raises(VargenError, match=r"'mini-lpd', which cannot draft for mini\."):
        service.check("fox", None, ["exact:draft=mini-lpd"])


def test_every_listed_method_is_accepted(service):
    assert "exact:draft=mini-drafter" in offered_methods(service.models["mini"])
    for name, served in service.models.items():
        listed = offered_methods(served)
        assert list(map(str, service.check("fox", name, listed).methods)) == listed


def test_a_redraw_takes_the_picture_and_masks_the_painted_cells(service, mini):
    (drawn,) = mini.stream("fox", seed=3, method="zipar:window=1")
    sent = {"turn": 0, "picture": data_url(drawn.image, drawn.settings), "cells": "0" * 254 + "10"}
    request = service.check("fox", seed=2, images=2)
    edited, _ = redraw(request, sent)
    assert edited.options["image"].tobytes() == drawn.image.tobytes()
    assert edited.options["mask_image"].getbbox() == (56, 60, 60, 64)
    assert "Seed 3 drew the original" in edited.notes[0]
    assert not redraw(service.check("fox", seed=4), sent)[0].notes

    for change, message in [
        ({"picture": None}, "damaged"),
        ({"turn": "x"}, "damaged"),
        ({"picture": data_url(drawn.image)}, "damaged"),
        ({"picture": data_url(drawn.image.resize((65, 65)), drawn.settings)}, "Choose that"),
        ({"picture": data_url(drawn.image.resize((2049, 2049)), drawn.settings)}, "damaged"),
        ({"cells": "1" * 64}, r"drawn by mini\. Choose that model"),
    ]:
        with pytest.raises(VargenError, match=message):
            redraw(request, sent | change)
    with pytest.raises(VargenError, match=r"drawn by mini\. Choose that model"):
        redraw(service.check("fox", "mini-lpd"), sent)
