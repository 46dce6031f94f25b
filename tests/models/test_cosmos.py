"""The Cosmos generator against the outputs of its official code, and as the engine runs it."""

import math

import pytest
import torch
from conformance import synthetic
from family_kit import assert_close, assert_logits, read_case, save_weights
from torch.overrides import TorchFunctionMode

from vargen import Scheduler, VargenError, VargenPipeline, VargenWarning
from vargen.acceleration import method_names, parse_method
from vargen.engine.step import Setup
from vargen.engine.teacher import teacher_engine, teacher_forced
from vargen.models.catalog import CATALOG
from vargen.models.loading import load_model, random_model
from vargen.models.video import VideoLayout
from vargen.training.drafter import DrafterRun

CASE, ARRAYS = read_case("cosmos_tiny")
CASES = {"": CASE, "yarn_": CASE["yarn"]}
CLIPS = ARRAYS["tokens"].view(2, 5, 3, 4)


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cosmos")
    return {name: save_weights(case, folder / f"{name}model.pt") for name, case in CASES.items()}


def opened(path, precision="int8"):
    return VargenPipeline.from_pretrained(path, device="cpu", precision=precision)


@pytest.fixture(scope="module")
def pipe(paths):
    return opened(paths[""])


def start(clips, frames):
    known = clips.clone()
    known[:, frames:] = -1
    return known


def draw(pipe, known, **options):
    return pipe(known_tokens=known, output_type="tokens", **{"seed": 0} | options)


@pytest.mark.parametrize("precision", ["fp32", "int8"])
@pytest.mark.parametrize("name", CASES)
def test_logits_and_top_p(paths, name, precision):
    pipe, layout = opened(paths[name], precision), VideoLayout.of(*CASES[name]["config"]["grid"])
    engine = teacher_engine(Setup(pipe.loaded_model, layout, pipe.model.defaults, 1, 0))
    nothing = pipe.model.condition("", None, layout)
    for row, tokens in enumerate(ARRAYS[f"{name}tokens"]):
        _, (raw, positions) = teacher_forced(engine, nothing, tokens)
        assert_logits(raw[0, 0], ARRAYS[f"{name}logits"][row], precision)
        if precision == "fp32":
            assert_close(engine.score(raw, positions).probs()[0, -8:], ARRAYS[f"{name}probs"][row])


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize(("frames", "method"), [(1, "ar"), (2, "exact"), (1, "mc-sjd"), (2, "sjd")])
def test_greedy_tokens(paths, name, frames, method):
    known = start(ARRAYS[f"{name}tokens"].view(2, *CASES[name]["config"]["grid"]), frames)
    out = draw(opened(paths[name], "fp32"), known, method=method, temperature=0)
    assert torch.equal(out.tokens, ARRAYS[f"{name}greedy_from_{frames}"].view_as(known))


@pytest.mark.parametrize("size", ["4B", "12B"])
def test_published_keys_and_rotations(size):
    alias, published = f"cosmos-{size.lower()}", CASE["published"][size]
    model, layers = random_model(alias), range(published["config"]["layers"])
    shapes = {k.format(i=i): tuple(x) for k, x in published["shapes"].items() for i in layers}
    assert model.checkpoint.shapes == shapes
    assert sum(map(math.prod, shapes.values())) == CATALOG[alias].parameters
    assert model.layout().shape == (5, 40, 64)
    assert_close(
        model.rotations(model.layout(), 0)[ARRAYS["positions"]], ARRAYS[f"rotation_{size}"]
    )
    with pytest.warns(VargenWarning, match="33 frames of 1024x640"):
        model.check_size(model.layout(320, 512))


def test_the_head_norm_keeps_its_epsilon_in_the_kernel(tmp_path):
    """With queries and keys this small, it decides how sharp attention is."""
    weights = synthetic.state_dict(CASE["shapes"], CASE["salt"])
    small = {
        k: x * (1e-3 if k.endswith(("wq.weight", "wk.weight")) else 1) for k, x in weights.items()
    }
    torch.save(small, tmp_path / "small.pt")
    exact, rounded = (
        draw(opened(tmp_path / "small.pt", precision), CLIPS, output_logprobs=True).logprobs
        for precision in ("fp32", "int8")
    )
    usual = ARRAYS["logits"].log_softmax(-1).gather(-1, ARRAYS["tokens"][:, 1:, None])[..., 0]
    assert (exact - rounded).abs().max() < 0.2 < (exact.flatten(1)[:, 1:] - usual).abs().max()


def test_every_method_keeps_the_given_frames_and_exact_draws_what_ar_does(pipe):
    known, names = start(CLIPS, 2), method_names(pipe.model)
    assert {"exact", "sjd", "mc-sjd", "gsd"} <= set(names)
    plain = draw(pipe, known, method="ar")
    assert [stats.steps for stats in plain.stats] == [36, 36]
    framed = [f"{name}:init=repeat-frame" for name in ("exact", "mc-sjd", "gsd")]
    for method in (*(x for x in names if "lantern" not in x), *framed, "exact:branches=3"):
        tokens = draw(pipe, known, method=method).tokens
        assert torch.equal(tokens[:, :2], CLIPS[:, :2]), method
        assert tokens.min() >= 0
        if parse_method(method).guarantee == "seed-identical":
            assert torch.equal(tokens, plain.tokens), method


def test_the_frame_before_is_the_first_guess(pipe, monkeypatch):
    known, fed = start(CLIPS[:1], 2), []
    embedder = pipe.loaded_model.embedder(VideoLayout.of(5, 3, 4))
    monkeypatch.setattr(embedder, "_forward_pre_hooks", {0: lambda _, given: fed.append(given[0])})
    draw(pipe, known, method="sjd:window=8,init=repeat-frame")
    assert fed[0].tolist() == [CLIPS[0, :2].flatten().tolist()]  # the prefill
    assert torch.equal(fed[1][0, 1:], CLIPS[0, 1].flatten()[1:8])


def test_a_clip_does_not_depend_on_its_batch(pipe):
    known = torch.cat((start(CLIPS[:1], 1), start(CLIPS[1:], 3)))
    together = draw(pipe, known, num_images_per_prompt=2, seed=5)
    assert together.seeds == [5, 6, 7, 8]
    scheduler, results = Scheduler(pipe, batch_size=3, output_type="tokens"), []
    for index in range(4):
        scheduler.add(known_tokens=known[index // 2], seed=5 + index)
    while len(scheduler):
        results += scheduler.step()
    for result in results:
        assert torch.equal(result.tokens, together.tokens[result.index])
        assert result.settled_map.shape == (15, 4)
    assert torch.equal(draw(pipe, known[1], seed=8).tokens[0], together.tokens[3])
    settings = together.settings[0]
    assert (settings.prompt, settings.top_p) == (None, 0.8)
    assert (settings.num_frames, settings.height, settings.width) == (33, 48, 64)


class Largest(TorchFunctionMode):
    size = 0

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        result = function(*arguments, **keywords or {})
        self.size = max(self.size, result.numel() if isinstance(result, torch.Tensor) else 0)
        return result


@pytest.mark.parametrize("method", ["exact", "mc-sjd:init=repeat-frame", "gsd"])
def test_no_tensor_grows_with_the_square_of_a_whole_clip(pipe, method):
    known = torch.full((1, 5, 40, 64), -1)
    known.view(-1)[:600] = 7
    with Largest() as largest:
        pipe.warm_up(known_tokens=known, method=method, output_type="tokens")
    assert 12_800 < largest.size <= 513 * 12_801


def test_a_published_file_may_be_wrapped_and_hold_extra_state(pipe, tmp_path):
    weights = synthetic.state_dict(CASE["shapes"], CASE["salt"])
    extra = {"layers.0.attention.q_norm._extra_state": torch.zeros(0, dtype=torch.uint8)}
    torch.save(
        {"model": {f"model.{k}": x for k, x in (weights | extra).items()}}, tmp_path / "a.pt"
    )
    known = start(CLIPS, 4)
    assert torch.equal(draw(opened(tmp_path / "a.pt"), known).tokens, draw(pipe, known).tokens)
    torch.save(weights | {"layers.0.cross_attention.wq.weight": torch.ones(1)}, tmp_path / "b.pt")
    with pytest.raises(VargenError, match="Video2World"):
        load_model(tmp_path / "b.pt")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prompt": "a cat"}, "reads no prompt"),
        ({"negative_prompt": "blur"}, "reads no prompt"),
        ({"guidance_scale": 3}, "guidance_scale has no meaning"),
        ({"known_tokens": None}, "Give one of image"),
        ({"video": "a.mp4"}, "Give one of image"),
        ({"known_tokens": start(CLIPS, 0)}, "no start token"),
        ({"known_tokens": CLIPS[0, 0]}, "shaped like"),
        ({"known_tokens": CLIPS + 96}, "from 0 to 95"),
        ({"known_tokens": torch.zeros(70, 32, 32, dtype=torch.int64)}, "limit of 65,535"),
        ({"height": 64}, "height=48, not 64"),
        ({"method": "zipar"}, "does not suit"),
        ({"output_type": "pil"}, "Put encoder.jit beside"),
        ({"known_tokens": None, "video": "a.mp4", "num_frames": 20}, "such as 17 or 25"),
        ({"known_tokens": None, "video": "a.mp4", "num_frames": 9}, "none is left to draw"),
        ({"known_tokens": None, "video": "a.mp4", "width": 100}, "multiple of 16"),
    ],
)
def test_mistakes_are_named(pipe, options, message):
    with pytest.raises(VargenError, match=message):
        pipe(**{"known_tokens": start(CLIPS, 1), "output_type": "tokens"} | options)


def test_an_image_model_refuses_what_is_for_clips(mini):
    with pytest.raises(VargenError, match="takes no num_frames"):
        mini("fox", num_frames=9)
    with pytest.raises(VargenError, match="no frame before it"):
        mini("fox", method="sjd:init=repeat-frame")


def test_training_a_drafter_is_refused(pipe, tmp_path):
    with pytest.raises(VargenError, match="only continues clips"):
        DrafterRun(pipe, tmp_path, None, {}, 60)
