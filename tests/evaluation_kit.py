"""Stand-in networks and pictures for the tests of scoring and benchmarks."""

import hashlib
import json
import warnings
from dataclasses import replace

import huggingface_hub.constants
import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

from vargen.cli.app import main
from vargen.metrics import Extractor, inception


@pytest.fixture(autouse=True)
def isolated(request, tmp_path, monkeypatch):
    """An empty cache, and no downloads unless the test is marked `hub`."""
    monkeypatch.setenv("VARGEN_CACHE", str(tmp_path / "cache"))
    if not request.node.get_closest_marker("hub"):
        monkeypatch.setenv("HF_HUB_OFFLINE", "1")
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))


def run(capsys, *arguments):
    """A command's exit code, standard output and standard error."""
    capsys.readouterr()
    with pytest.raises(SystemExit) as stop:
        main([str(argument) for argument in arguments])
    return stop.value.code, *capsys.readouterr()


def pictures(folder, count, seed=0, size=(40, 32)):
    """Write smooth random pictures as 0.png, 1.png and so on."""
    folder.mkdir(parents=True, exist_ok=True)
    generator = np.random.default_rng(seed)
    for index in range(count):
        coarse = Image.fromarray(generator.integers(0, 256, (5, 5, 3), np.uint8))
        coarse.resize(size).save(folder / f"{index}.png")
    return folder


def thumbnail_extractor(seen=None):
    """Its features are a picture's 2x2 thumbnail. Each batch's size is appended to `seen`."""

    def embed(x):
        if seen is not None:
            seen.append(len(x))
        return x.flatten(1) / 255

    def prepare(image):
        return torch.tensor(np.array(image.resize((2, 2), Image.Resampling.BOX))).float()

    cpu = torch.device("cpu")
    return Extractor("thumbnail", "box to 2", "0", "FD-thumbnail", 12, cpu, prepare, embed)


class ScriptedInception(torch.nn.Module):
    """The interface of NVIDIA's TorchScript file, around one convolution."""

    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(
            torch.nn.Conv2d(3, 32, 3, stride=37), torch.nn.ReLU(), torch.nn.AdaptiveAvgPool2d(8)
        )
        self.output = torch.nn.Linear(2048, 1008)

    def forward(self, img: torch.Tensor, return_features: bool = False):
        x = torch.nn.functional.interpolate(img, size=[299, 299], mode="bilinear")
        features = self.layers((x - 128) / 128).reshape(-1, 2048)
        return features if return_features else self.output(features).softmax(1)


@pytest.fixture
def inception_file(tmp_path, monkeypatch):
    """A stand-in that passes for the published file."""
    path = tmp_path / "inception-2015-12-05.pt"
    torch.manual_seed(0)
    with warnings.catch_warnings(action="ignore", category=FutureWarning):  # of newer torch
        torch.jit.script(ScriptedInception()).save(str(path))
    digest = hashlib.sha256(path.read_bytes()).hexdigest()
    published = replace(inception.TORCHSCRIPT_INCEPTION, sha256=digest)
    monkeypatch.setattr(inception, "TORCHSCRIPT_INCEPTION", published)
    return path


@pytest.fixture(scope="session")
def clip_file(tmp_path_factory):
    """Random weights of a tiny architecture that open_clip knows as `tiny-clip`."""
    import open_clip

    folder = tmp_path_factory.mktemp("clip")
    config = {
        "embed_dim": 16,
        "quick_gelu": True,
        "vision_cfg": {"image_size": 32, "layers": 1, "width": 64, "patch_size": 8},
        "text_cfg": {"context_length": 77, "width": 16, "heads": 2, "layers": 1},
    }
    (folder / "tiny-clip.json").write_text(json.dumps(config))
    open_clip.add_model_config(folder)
    torch.manual_seed(0)
    save_file(open_clip.create_model("tiny-clip").state_dict(), folder / "clip.safetensors")
    return folder / "clip.safetensors"
