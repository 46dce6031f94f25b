"""Known tokens, images with masks, best-of-N and log-probabilities."""

import numpy as np
import pytest
import torch
from PIL import Image
from support import filtered_probs
from toy import Toy

from vargen import VargenError, VargenPipeline, VargenWarning
from vargen.acceleration import method_names
from vargen.png import read_settings

RASTER = [*method_names(Toy()), "exact:window=7,branches=2", "zipar:window=2,adaptive=true"]
RASTER += ["mc-sjd:init=sample-above,window=9", "lantern:delta=1,window=4,draft=other"]


@pytest.fixture(params=[False, True], ids=["plain", "end-of-line"])
def pipe(request, monkeypatch):
    shape = {"rows": 4, "columns": 5, "vocab": 11, "end_of_line": request.param}
    monkeypatch.setattr(
        "vargen.runtime.loaded_method.load_model", lambda *_, **__: Toy(**shape, seed=1)
    )
    return VargenPipeline(Toy(**shape), "cpu", "int8")


def first(tokens, count):
    known = tokens.clone()
    known.flatten(-2)[..., count:] = -1
    return known


@pytest.mark.parametrize("count", [0, 1, 4, 5, 10, 19, 20])
def test_a_continuation_of_ars_own_start_is_ars_image(pipe, count, monkeypatch):
    monkeypatch.setattr("vargen.engine.step.PREFILL_BLOCK", 3)
    monkeypatch.setattr("vargen.engine.prefill.PREFILL_BLOCK", 3)
    whole = pipe(["a long one", "b"], method="ar", seed=0).tokens
    for method in ("exact", "exact:window=4,draft=other", "zipar:window=5", "ar"):
        out = pipe(["a long one", "b"], method=method, seed=0, known_tokens=first(whole, count))
        assert out.tokens.equal(whole), method
        assert (out.settled.flatten(1)[:, :count] == 1).all()
    assert out.stats[0].steps <= max(1, pipe.model.layout().length - count)


@pytest.mark.parametrize("method", RASTER)
def test_every_raster_method_keeps_known_tokens_wherever_they_lie(pipe, method):
    chance = torch.Generator().manual_seed(0)
    known = torch.randint(11, (3, 4, 5), generator=chance)
    known[torch.rand(3, 4, 5, generator=chance) < 0.6] = -1
    known[0, :2], known[1, 0, 0] = 3, -1
    out = pipe("a", method=method, seed=0, known_tokens=known, top_k=3, batch_size=2)
    assert out.tokens[known >= 0].equal(known[known >= 0])
    alone = pipe("a", method=method, seed=2, known_tokens=known[2], top_k=3)
    assert alone.tokens[0].equal(out.tokens[2])
    if method.startswith("exact"):
        assert out.tokens.equal(pipe("a", method="ar", seed=0, known_tokens=known, top_k=3).tokens)


@pytest.mark.parametrize(
    ("known", "words"),
    [
        (torch.zeros(4, 5), "whole numbers"),
        (torch.full((4, 5), 11), "0 to 10"),
        (torch.full((4, 5), -2), "0 to 10"),
        (torch.zeros(2, 5, dtype=torch.long), "whole grid"),
        (torch.zeros(3, 4, 5, dtype=torch.long), "3 input images for 2 prompts"),
        ("text", "must be a tensor"),
    ],
)
def test_bad_known_tokens_are_refused(known, words):
    with pytest.raises(VargenError, match=words):
        VargenPipeline(Toy(rows=4, columns=5, vocab=11), "cpu")(["a", "b"], known_tokens=known)


def test_an_image_is_encoded_alike_in_every_form(mini, tmp_path):
    out = mini("fox", seed=0)
    out.images[0].save(path := tmp_path / "fox.png")
    tokens, array = mini.encode(path), np.array(out.images[0])
    assert (tokens == out.tokens).float().mean() > 0.7
    floats = torch.from_numpy(array).permute(2, 0, 1) / 255
    forms = [out.images[0], path.read_bytes(), array, array[None] / 255, floats]
    assert mini.encode(forms).equal(tokens.expand(5, -1, -1))
    with pytest.raises(VargenError, match="from 0 to 1"):
        mini.encode(floats * 2 - 1)
    with pytest.warns(VargenWarning, match="cropped"):
        assert mini.encode(out.images[0].resize((300, 200))).shape == tokens.shape


def test_a_mask_redraws_the_cells_that_it_touches(mini):
    image = mini("fox", seed=0).images[0].resize((640, 640))
    mask, holed = Image.new("1", (640, 640)), image.convert("RGBA")
    mask.paste(1, (200, 321, 400, 400))
    holed.paste(0, (200, 321, 400, 400))
    known = mini.encode(image)
    known[:, 8:10, 5:10] = -1
    wanted = mini("rocket", seed=1, known_tokens=known)
    out = mini("rocket", seed=1, image=image, mask_image=mask)
    assert out.tokens.equal(wanted.tokens)
    assert out.settings[0].input_digest == wanted.settings[0].input_digest
    assert mini("rocket", seed=1, image=holed).settled[0, :8].eq(1).all()
    for options, words in (
        ({"image": image}, "Pass mask_image"),
        ({"mask_image": mask}, "Pass image"),
        ({"image": image, "mask_image": Image.new("L", (64, 64))}, "marks nothing"),
        ({"image": image, "mask_image": mask.resize((640, 320))}, "same proportions"),
        ({"image": image, "image_task": "depth"}, "no image-to-image"),
    ):
        with pytest.raises(VargenError, match=words):
            mini("fox", **options)
    with pytest.raises(VargenError, match="raster order"):
        VargenPipeline.from_pretrained("mini-lpd")("fox", known_tokens=known)


def test_from_asks_for_the_input_and_then_redraws(vargen, tmp_path):
    photo, mask, drawn, again = (tmp_path / f"{name}.png" for name in "abcd")
    Image.new("RGB", (64, 64), "orange").save(photo)
    Image.linear_gradient("L").save(mask)
    vargen("generate", "fox", "--image", photo, "--mask", mask, "--best-of", 2, "-o", drawn)
    assert read_settings(drawn).input == "image"
    assert "--image" in vargen("generate", "--from", drawn, "-o", again, status=2).err
    vargen("generate", "--from", drawn, "--image", photo, "--mask", mask, "-o", again)
    assert again.read_bytes() == drawn.read_bytes()
    other = vargen("generate", "--from", drawn, "--image", mask, "--mask", mask, "-o", tmp_path)
    assert "another image" in other.err


def test_logprobs_are_the_guided_distributions(pipe):
    out = pipe("ab", seed=0, top_k=3, temperature=0.5, output_logprobs=True)
    probs = filtered_probs(pipe, "ab", out.tokens[0], top_k=0, top_p=1, temperature=1)
    wanted = probs.gather(1, out.tokens.view(-1, 1)).log().view(1, 4, 5)
    torch.testing.assert_close(out.logprobs, wanted)
    assert pipe("ab").logprobs is None


def test_best_of_keeps_the_best_seed_of_each_image(pipe):
    prompts = ["a", "bc"]
    every = pipe(prompts, seed=5, num_images_per_prompt=6, output_logprobs=True)
    brightness = torch.tensor([np.mean(image) for image in every.images])
    seen = []

    def brightest(images, texts):
        seen.append(texts)
        return [np.mean(image) for image in images]

    for scorer, scores in ((None, every.logprobs.mean((1, 2))), (brightest, brightness)):
        out = pipe(prompts, seed=5, num_images_per_prompt=2, best_of=3, scorer=scorer)
        winners = scores.view(4, 3).argmax(1) + torch.arange(0, 12, 3)
        assert out.seeds == (winners + 5).tolist()
        assert out.tokens.equal(every.tokens[winners])
        assert out.scores == pytest.approx(scores[winners].tolist())
    assert sorted(seen) == [["a"] * 3] * 2 + [["bc"] * 3] * 2
    for scorer, words in (("clop", "Did you mean 'clip'"), (lambda *_: 1, "number for each")):
        with pytest.raises(VargenError, match=words):
            pipe("a", best_of=2, scorer=scorer)
