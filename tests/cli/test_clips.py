"""Clips from an image or a video, in Python and from the command line."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from family_kit import stand_in_hub
from PIL import Image
from video_kit import ramp, save_generator, save_tokenizer, write_video

from vargen import VargenError, VargenPipeline, VargenWarning
from vargen.models.families.cosmos import Cosmos
from vargen.models.loading import load_model
from vargen.models.video_inputs import _cover
from vargen.video import last_frames

SIZE = {"height": 32, "width": 48}
FLAGS = ("--height", 32, "--width", 48, "--num-frames", 17)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = save_tokenizer(tmp_path_factory.mktemp("cosmos"))
    save_generator(folder / "model.pt")
    write_video(ramp(12), folder / "drive.mkv", "ffv1", "bgr0")
    ramp(1)[0].save(folder / "still.png")
    return folder


@pytest.fixture(scope="module")
def pipe(folder):
    return VargenPipeline.from_pretrained(folder, device="cpu")


def test_a_video_in_any_form_gives_the_tokens_of_its_last_frames(pipe, folder):
    frames = ramp(12)
    array = np.stack(frames)
    tensor = torch.from_numpy(array).permute(0, 3, 1, 2)
    expected = pipe.model.tokenizer.encode(tensor[None, 3:].transpose(1, 2) / 127.5 - 1)
    found = pipe.encode(video=[folder / "drive.mkv", frames, array, tensor / 255], **SIZE)
    assert torch.equal(found, expected.expand(4, 2, 2, 3))
    last = pipe.encode(video=frames, num_input_frames=1, **SIZE)
    assert torch.equal(last, pipe.encode(frames[-1], **SIZE))
    with pytest.raises(VargenError, match="has 8 frames, and 9 are needed"):
        pipe(video=frames[:8], **SIZE)
    with pytest.warns(VargenWarning, match="cropped"):
        pipe.encode(frames[0], 32, 32)


@pytest.mark.parametrize(
    ("size", "scaled", "corner"), [((150, 70), (32, 69), (0, 10)), ((20, 33), (80, 48), (24, 0))]
)
def test_frames_are_fitted_as_torchvision_fits_them(size, scaled, corner):
    pixels = torch.randint(256, (size[1], size[0], 3), generator=torch.Generator().manual_seed(0))
    resized = F.interpolate(
        pixels.permute(2, 0, 1)[None].float(), scaled, mode="bilinear", antialias=True
    )
    expected = resized[0, :, corner[0] :, corner[1] :][:, :32, :48].permute(1, 2, 0)
    found = np.array(_cover(Image.fromarray(pixels.byte().numpy()), 48, 32))
    assert np.abs(found - expected.numpy()).max() < 1.01


def test_each_output_type_has_the_frames(pipe, folder):
    out = pipe(image=folder / "still.png", num_frames=9, seed=1, num_images_per_prompt=2, **SIZE)
    assert out.tokens.shape == (2, 2, 2, 3)
    assert torch.equal(out.tokens[:1, :1], pipe.encode(folder / "still.png", **SIZE))
    floats = pipe.decode(out.tokens, "np")
    assert floats.shape == (2, 9, 32, 48, 3)
    assert np.array_equal(np.array(out.frames), (floats * 255).astype(np.uint8))
    assert pipe.decode(out.tokens[:1], "pt").shape == (1, 9, 3, 32, 48)


def test_a_clip_is_drawn_again_from_its_stored_settings(vargen, folder):
    video = folder / "drive.mkv"
    first = vargen("generate", "-m", folder, "--video", video, "--seed", 3, "--top-p", 0.7, *FLAGS)
    assert first.lines == ["drive-3.mp4"]
    assert "1 clip, seed 3" in first.err
    assert last_frames("drive-3.mp4", 17)[0].size == (48, 32)
    for name in ("again.mp4", "again.gif"):
        run = vargen("generate", "--from", "drive-3.mp4", "--video", video, "-o", name)
        assert "another picture" not in run.err
    assert Path("again.mp4").read_bytes() == Path("drive-3.mp4").read_bytes()
    stored = json.loads(vargen("info", "again.gif", "--json").out)
    wanted = {"seed": 3, "top_p": 0.7, "num_frames": 17, "num_input_frames": 9, "input": "video"}
    assert wanted.items() <= stored.items()
    assert "--video" in vargen("generate", "--from", "again.gif", status=2).err
    other = vargen("generate", "--from", "again.gif", "--image", folder / "still.png")
    assert other.lines == ["still-3.mp4"]
    assert "another image" in other.err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("generate", "a cat"), "reads no prompt"),
        (("generate",), "only --image or --video"),
        (("generate", "--video", "none.mp4"), "Check the path"),
        (("generate", "--image", "a.png", "-o", "a.png"), ".mp4 or .gif"),
        (("generate", "--image", "a.png", "-o", "a.webm"), ".mp4 or .gif"),
        (("bench", "--features", "dinov2-small", "--no-clip"), "vargen speed --video"),
        (("audit",), "draws clips"),
        (("doctor",), "draws clips"),
    ],
)
def test_mistakes_are_named_before_any_download(vargen, monkeypatch, tmp_path, arguments, message):
    with stand_in_hub(monkeypatch, tmp_path / "hub") as hub:
        assert message in " ".join(vargen(*arguments, "-m", "cosmos-4b", status=2).err.split())
        assert not hub.requests


def test_a_model_on_the_hub_fetches_the_published_tokenizer(folder, pipe, monkeypatch, tmp_path):
    repo, codes = "nvidia/Cosmos-1.0-Tokenizer-DV8x16x16", torch.tensor([[[[5, 60_000]]]])
    with stand_in_hub(monkeypatch, tmp_path) as hub:
        hub.publish(repo, folder)
        hub.repos["some/tuned"] = {"model.pt": hub.repos[repo]["model.pt"]}
        for tokenizer in (None, repo, folder / "decoder.jit"):
            pixels = load_model("some/tuned/model.pt", tokenizer=tokenizer).tokenizer.decode(codes)
            assert torch.equal(pixels, pipe.model.tokenizer.decode(codes))
        assert hub.downloads()[1:] == [f"{repo}/encoder.jit", f"{repo}/decoder.jit"]


@pytest.mark.slow
def test_speed_compares_methods_on_a_video(vargen, folder, monkeypatch):
    monkeypatch.setattr(Cosmos, "grid", (2, 3))
    command = ("speed", "-m", folder, "--method", "mc-sjd:window=4", "--window", 2, "--no-peer")
    assert "--video" in vargen(*command, status=2).err
    lines = vargen(*command, "--video", folder / "drive.mkv", "--seconds", 0, "--json").lines
    steps = {x["method"]: x["steps"] for x in map(json.loads, lines) if x["kind"] == "image"}
    assert steps["mc-sjd:window=4"] <= steps["ar"] == 18
