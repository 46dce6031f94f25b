"""sFID and HPS v2 against their libraries, on stand-in weights."""
# ruff: noqa: F811  (fixtures are imported by name)

import hashlib
import json
import warnings
from collections import OrderedDict
from dataclasses import replace

import numpy as np
import pytest
import torch
from evaluation_kit import (  # noqa: F401
    clip_file,
    inception_file,
    isolated,
    pictures,
    run,
    thumbnail_extractor,
)
from PIL import Image
from safetensors.torch import load_file
from torch import nn

from vargen.metrics import (
    Clip,
    Hps,
    Scorer,
    UnavailableError,
    hps,
    inception,
    load_extractor,
    load_prompt_scorer,
    open_images,
    save_statistics,
)
from vargen.utils.errors import VargenError, VargenWarning


def adm_order(activations):
    """ADM's evaluator takes [..., :7] of a channels-last tensor, and flattens it."""
    return np.moveaxis(activations.numpy(), 1, -1)[..., :7].reshape(len(activations), -1)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_spatial_features_equal_a_hook_in_clean_fids_network(tmp_path, monkeypatch):
    from cleanfid import fid, inception_pytorch

    torch.manual_seed(0)
    state = inception.pytorch_inception_network().state_dict()
    for weight in state.values():
        if weight.ndim == 4:
            nn.init.kaiming_normal_(weight)
    torch.save(state, tmp_path / "weights.pth")
    monkeypatch.setattr(inception_pytorch, "load_state_dict_from_url", lambda *_, **__: state)
    theirs, seen = inception_pytorch.InceptionV3([3], resize_input=False).eval(), []
    mixed_6d = theirs.blocks[2][6]  # after 5b, 5c, 5d, 6a, 6b and 6c
    mixed_6d.branch1x1.register_forward_hook(lambda _, __, output: seen.append(output))
    files = sorted(map(str, pictures(tmp_path / "a", 2).iterdir()))

    def network(x):
        return theirs(x / 255)[0].flatten(1)

    fid.get_files_features(files, network, 0, 2, "cpu", "legacy_pytorch", verbose=False)
    extractor = load_extractor("inception-legacy-pytorch", tmp_path / "weights.pth", "cpu")
    ours = Scorer(extractor, sfid=True).read(tmp_path / "a").spatial.features
    np.testing.assert_allclose(ours, adm_order(seen[0]), atol=1e-4)
    assert ours.shape == (2, 2023) and np.abs(ours[0] - ours[1]).max() > 1e-2


class NamedLayers(nn.Module):
    """The layer names of NVIDIA's TorchScript file, around two convolutions."""

    def __init__(self):
        super().__init__()
        names = [*"conv conv_1 conv_2 pool0 conv_3 conv_4 pool1 mixed".split()]  # noqa: SIM905
        layers = OrderedDict((name, nn.Tanh()) for name in names)
        layers |= {f"mixed_{n}": nn.Tanh() for n in range(1, 6)}
        layers["conv"] = nn.Conv2d(3, 8, 3, stride=18)
        layers["mixed_6"] = nn.Sequential(OrderedDict(conv=nn.Conv2d(8, 32, 1), rest=nn.ReLU()))
        layers["pool2"] = nn.AdaptiveAvgPool2d(8)
        self.layers, self.output = nn.Sequential(layers), nn.Linear(2048, 1008)

    def forward(self, img: torch.Tensor, return_features: bool = False):
        x = nn.functional.interpolate(img, size=[299, 299])
        return self.layers((x - 128) / 128).flatten(1)


@pytest.fixture
def scripted(tmp_path, monkeypatch):
    torch.manual_seed(0)
    network, path = NamedLayers(), tmp_path / "named.pt"
    with warnings.catch_warnings(action="ignore", category=FutureWarning):  # of newer torch
        torch.jit.script(network).save(str(path))
    digest = hashlib.sha256(path.read_bytes()).hexdigest()
    published = replace(inception.TORCHSCRIPT_INCEPTION, sha256=digest)
    monkeypatch.setattr(inception, "TORCHSCRIPT_INCEPTION", published)
    return network, path


def test_the_torchscript_files_layer_after_tensorflows_resize(tmp_path, scripted):
    from scipy.ndimage import map_coordinates

    (network, path), seen = scripted, []
    pixels = np.array(Image.open(pictures(tmp_path / "a", 2) / "1.png"), np.float32)
    at = np.meshgrid(*(np.arange(299) * side / 299 for side in pixels.shape[:2]), indexing="ij")
    resized = [map_coordinates(pixels[..., c], at, order=1, mode="nearest") for c in range(3)]
    network.layers.mixed_6.conv.register_forward_hook(lambda _, __, out: seen.append(out.detach()))
    network(torch.tensor(np.stack(resized))[None])
    scorer = Scorer(load_extractor("inception-legacy-tensorflow", path, "cpu"), sfid=True)
    ours = scorer.read(tmp_path / "a").spatial.features
    np.testing.assert_allclose(ours[1:], adm_order(seen[0]), atol=1e-5)


def test_the_command_reports_sfid(tmp_path, capsys, scripted):
    a, b = pictures(tmp_path / "a", 3), pictures(tmp_path / "b", 4, seed=1)
    options = ("--reference", b, "--features-weights", scripted[1], "--json")
    record = json.loads(run(capsys, "score", a, *options, "--sfid")[1])
    scorer = Scorer(load_extractor("inception", scripted[1], "cpu"), sfid=True)
    x, y = (scorer.read(folder).spatial.features.astype(float) for folder in (a, b))
    cross = (x - x.mean(0)) @ (y - y.mean(0)).T / np.sqrt(2 * 3)
    traces = x.var(0, ddof=1).sum() + y.var(0, ddof=1).sum()
    expected = np.square(x.mean(0) - y.mean(0)).sum() + traces - 2 * np.linalg.norm(cross, "nuc")
    assert record["sfid"] == pytest.approx(expected) and record["sfid_error"] > 0
    assert "sfid" not in json.loads(run(capsys, "score", a, *options)[1])


@pytest.mark.slow
def test_stored_spatial_statistics_win_over_the_files_images(tmp_path, scripted):
    scorer = Scorer(load_extractor("inception-legacy-tensorflow", scripted[1], "cpu"), sfid=True)
    sample, real = (scorer.read(pictures(tmp_path / str(seed), 3, seed)) for seed in (0, 1))
    save_statistics(real, scorer.protocol, tmp_path / "ours.npz")
    stored = {
        key: np.load(tmp_path / "ours.npz")[key] for key in ("mu", "sigma", "mu_s", "sigma_s")
    }
    np.savez(tmp_path / "adm.npz", np.zeros((2, 8, 8, 3), np.uint8), **stored)
    found = scorer.compare(sample, scorer.read(tmp_path / "adm.npz"))["sfid"].value
    assert found == pytest.approx(scorer.compare(sample, real)["sfid"].value, rel=1e-4)
    with pytest.warns(VargenWarning, match="No sFID"):
        assert "sfid" not in scorer.compare(sample, replace(real, spatial=None))


def test_sfid_needs_inception():
    with pytest.raises(VargenError, match="defined on Inception"):
        Scorer(thumbnail_extractor(), sfid=True)


def test_tensorflows_resize_stays_off_mps(inception_file):
    name, mps = "inception-legacy-tensorflow", torch.device("mps")
    assert inception.load_inception(name, inception_file, mps).device.type == "cpu"


@pytest.fixture
def hps_file(tmp_path, monkeypatch, clip_file):
    monkeypatch.setattr(hps, "MODEL", "tiny-clip")
    torch.save({"state_dict": load_file(clip_file)}, tmp_path / "HPS_v2_compressed.pt")
    return tmp_path / "HPS_v2_compressed.pt"


def test_hps_equals_open_clip_on_the_letterboxed_image(tmp_path, capsys, hps_file):
    import open_clip
    from torchvision.transforms import functional as T

    folder, prompts = pictures(tmp_path / "a", 2, size=(60, 39)), ["a cat", "a road " * 60]
    images = [Image.open(folder / f"{index}.png") for index in range(2)]
    x = T.resize(torch.stack([*map(T.to_tensor, images)]), [21, 32], T.InterpolationMode.BICUBIC)
    x = T.pad(x, [0, 5, 0, 6])
    x = T.normalize(x, open_clip.OPENAI_DATASET_MEAN, open_clip.OPENAI_DATASET_STD)
    network = open_clip.create_model("tiny-clip", str(hps_file)).eval()
    with torch.no_grad():
        seen, read, _ = network(x, open_clip.get_tokenizer("tiny-clip")(prompts))
    expected = 100 * (seen @ read.T).diagonal().numpy()
    np.testing.assert_allclose(Hps(hps_file, "cpu")(images, prompts), expected, atol=1e-3)

    (table := tmp_path / "p.csv").write_text(f"file,text\n1.png,{prompts[1]}\n0.png,{prompts[0]}")
    options = ("--prompts", table, "--no-clip", "--json", "--hps-weights")
    record = json.loads(run(capsys, "score", folder, *options, hps_file)[1])
    assert record["hps_v2"] == pytest.approx(expected.mean(), abs=1e-3)
    later = hps_file.rename(tmp_path / "HPS_v2.1_compressed.pt")
    assert "hps_v2_1" in json.loads(run(capsys, "score", folder, *options, later)[1])


def test_hps_refuses_what_is_not_its_weights(hps_file):
    torch.save({"state_dict": dict([*torch.load(hps_file)["state_dict"].items()][1:])}, hps_file)
    with pytest.raises(VargenError, match="does not hold HPS v2"):
        Hps(hps_file)
    with pytest.raises(UnavailableError, match=r"xswu/HPSv2.*--hps-weights"):
        load_prompt_scorer("hps-v2")
    with pytest.raises(VargenError, match="Did you mean 'hps-v2'"):
        load_prompt_scorer("hpsv2")


def test_images_in_memory_score_as_their_files_do(tmp_path, clip_file):
    folder, prompts = pictures(tmp_path / "a", 2), ["a cat", "a dog"]
    clip = Clip("tiny-clip", str(clip_file), device="cpu")
    found = clip([Image.open(folder / "0.png"), folder / "1.png"], prompts)
    np.testing.assert_allclose(found, clip.scores(open_images(folder), prompts), atol=1e-6)


def test_a_clip_file_needs_its_activation_named(tmp_path, clip_file):
    import open_clip

    config = open_clip.get_model_config("tiny-clip")
    for name, quick in (("twin", False), ("twin-quickgelu", True)):
        (tmp_path / f"{name}.json").write_text(json.dumps(config | {"quick_gelu": quick}))
    open_clip.add_model_config(tmp_path)
    with pytest.raises(VargenError, match=r"twin-quickgelu for OpenAI's.*twin-gelu"):
        Clip("twin", str(clip_file), device="cpu")
    for name, quick in (("twin-gelu", False), ("twin-quickgelu", True)):
        assert ("QuickGELU" in str(Clip(name, str(clip_file), device="cpu").network)) == quick


def tagged_clip(tmp_path, monkeypatch, clip_file, **tag):
    """Registers the GELU architecture `tagged`, whose only published weights are `clip_file`."""
    import open_clip

    config = open_clip.get_model_config("tiny-clip") | {"quick_gelu": False}
    (tmp_path / "tagged.json").write_text(json.dumps(config))
    open_clip.add_model_config(tmp_path)
    tags = {"published": {"hf_hub": "someone/tagged/", **tag}}
    monkeypatch.setitem(open_clip.pretrained._PRETRAINED, "tagged", tags)
    monkeypatch.setattr("vargen.metrics.weights.hub_file", lambda *_: clip_file)
    return open_images(pictures(tmp_path / "images", 2))


def test_features_cached_under_another_activation_are_not_used(tmp_path, monkeypatch, clip_file):
    images = tagged_clip(tmp_path, monkeypatch, clip_file, quick_gelu=True)
    Clip("tagged", str(clip_file), device="cpu").scores(images, ["a", "b"])
    clip = Clip("tagged", "published", device="cpu")
    uncached = clip([load() for load in images.loaders()], ["a", "b"])
    assert clip.scores(images, ["a", "b"]) == pytest.approx(uncached, abs=1e-6)


def test_a_clip_file_is_preprocessed_as_its_architectures_tags(tmp_path, monkeypatch, clip_file):
    images = tagged_clip(tmp_path, monkeypatch, clip_file, mean=(0.5,) * 3, std=(0.5,) * 3)
    images = [load() for load in images.loaders()]
    by_file, by_tag = (Clip("tagged", w, device="cpu") for w in (str(clip_file), "published"))
    assert by_file(images, ["a", "b"]) == by_tag(images, ["a", "b"])
