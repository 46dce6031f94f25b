import pytest
import torch
from diffusers import DiffusionPipeline, ImagePipelineOutput, VQModel
from family_kit import save_case, save_small_vq

from vargen import VargenDiffusionPipeline, VargenError, VargenPipeline
from vargen.tokenizers.diffusers_vq import DiffusersTokenizer

OPTIONS = {"device": "cpu", "heads": 2, "size": 96}


@pytest.fixture
def path(tmp_path):
    save_small_vq(tmp_path / "vq_ds16_c2i.pt")
    return save_case("llamagen_c2i_tiny", tmp_path / "model.pt")


def test_the_adapter_draws_what_the_pipeline_draws(path):
    pipe = VargenDiffusionPipeline.from_pretrained(path, torch_dtype=torch.float32, **OPTIONS)
    assert isinstance(pipe, DiffusionPipeline)
    assert pipe.components == {"pipeline": pipe.pipeline}
    callers = set()
    out = pipe(
        [1, 2],
        generator=torch.Generator().manual_seed(5),
        callback_on_step_end=lambda caller, *_: callers.add(caller),
    )
    assert isinstance(out, ImagePipelineOutput)
    assert callers == {pipe}
    ours = VargenPipeline.from_pretrained(path, precision="fp32", **OPTIONS)
    expected = ours([1, 2], generator=torch.Generator().manual_seed(5))
    assert [image.tobytes() for image in out.images] == [i.tobytes() for i in expected.images]
    (array,) = pipe(1, output_type="np", return_dict=False)
    assert array.shape == (1, 96, 96, 3)


def test_to_changes_what_runs(path):
    pipe = VargenDiffusionPipeline.from_pretrained(path, precision="fp32", **OPTIONS)
    assert pipe.to(torch.bfloat16).to("cpu") is pipe
    assert (pipe.device.type, pipe.dtype) == ("cpu", torch.bfloat16)
    assert pipe.pipeline.loaded_model.backend.cache_dtype == torch.bfloat16
    assert pipe.to("cpu", dtype=torch.float32).dtype == torch.float32
    assert pipe(1, output_type="tokens").images.shape == (1, 6, 6)
    with pytest.raises(VargenError, match="Cannot use the device"):
        pipe.to("abacus")
    with pytest.raises(VargenError, match="float64"):
        pipe.to(torch.float64)


@pytest.mark.parametrize(
    "config", [{}, {"norm_type": "spatial"}, {"lookup_from_codebook": True, "vq_embed_dim": 4}]
)
def test_a_vq_model_serves_as_the_tokenizer(path, tmp_path, config):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        vq = VQModel(
            down_block_types=("DownEncoderBlock2D",) * 2,
            up_block_types=("UpDecoderBlock2D",) * 2,
            block_out_channels=(32, 32),
            num_vq_embeddings=256,
            **config,
        ).requires_grad_(False)
        vq.quantize.embedding.weight.normal_(std=0.3)
        pixels = torch.rand(2, 3, 12, 8) * 2 - 1
    vq.eval().save_pretrained(tmp_path / "vq")
    pipe = VargenPipeline.from_pretrained(path, tokenizer=tmp_path / "vq", **OPTIONS | {"size": 12})

    codes = pipe.model.tokenizer.encode(pixels)
    assert len(codes.unique()) > 4
    expected = (vq.decode(vq.encode(pixels).latents).sample.clamp(-1, 1) + 1) / 2
    torch.testing.assert_close(pipe.decode(codes, "pt"), expected, rtol=0, atol=1e-4)
    assert pipe(1).images[0].size == (12, 12)

    assigned = VargenPipeline.from_pretrained(path, **OPTIONS)
    assigned.model.tokenizer = DiffusersTokenizer(vq)
    torch.testing.assert_close(assigned.decode(codes, "pt"), expected, rtol=0, atol=1e-4)
    assigned.model.tokenizer = unit = DiffusersTokenizer(vq, unit_range=True)
    assert torch.equal(unit.encode(pixels * 2 - 1), codes)
    unscaled = (expected * 2 - 1).clamp(0, 1)
    torch.testing.assert_close(assigned.decode(codes, "pt"), unscaled, rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ('{"_class_name": "AutoencoderKL"}', "not describe a diffusers VQModel"),
        ('{"_class_name": "VQModel", "block_out_channels": []}', "Cannot build the network"),
    ],
)
def test_another_kind_of_folder_is_no_tokenizer(path, tmp_path, config, message):
    (tmp_path / "config.json").write_text(config)
    with pytest.raises(VargenError, match=message):
        VargenPipeline.from_pretrained(path, tokenizer=tmp_path, **OPTIONS)
