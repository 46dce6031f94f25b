"""What a front end takes from a client, and what it advises when it refuses."""

import re

import pytest
import torch

from vargen import VargenError, VargenPipeline
from vargen.acceleration import method_names, parse_method
from vargen.demo.requests import offered_methods, redraw
from vargen.demo.service import DemoService


@pytest.fixture(scope="module")
def service(mini):
    queries = VargenPipeline.from_pretrained("mini-lpd", device="cpu")
    service = DemoService({"mini": mini, "mini-lpd": queries})
    yield service
    service.close()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prompt": " "}, "prompt is empty"),
        ({"prompt": ["fox", "fox"]}, "must be text"),
        ({"prompt": "fox " * 251}, "limit is 1,000"),
        ({"negative_prompt": "fox " * 251}, "limit is 1,000"),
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


def test_a_redraw_keeps_what_is_not_painted(service):
    results = [None, *service.models["mini"].pipe.stream("fox", seed=3, method="zipar:window=1")]
    request = service.check("fox", seed=2, images=2)
    cells = "0" * 254 + "10"
    edited = redraw(request, results, 1, cells)
    expected = results[1].tokens.clone()
    expected[15, 14] = -1
    assert torch.equal(edited.known_tokens, expected)
    assert "Seed 3 drew the original" in edited.notes[0]
    assert not redraw(service.check("fox", seed=4), results, 1, cells).notes

    for index in (0, 2, -1, "1", None):
        with pytest.raises(VargenError, match="no longer has that image"):
            redraw(request, results, index, cells)
    for wrong in ("0" * 256, "1", ["1"] * 256):
        with pytest.raises(VargenError, match="Paint over"):
            redraw(request, results, 1, wrong)
    with pytest.raises(VargenError, match=r"drawn by mini\. Choose that model"):
        redraw(service.check("fox", "mini-lpd"), results, 1, cells)
