import pytest
import torch
from family_kit import read_case, save_case, save_small_vq

from vargen import VargenError
from vargen.tokenizers.loading import load_tokenizer


@pytest.mark.parametrize("name", ["llamagen_vq16", "llamagen_vq8"])
def test_matches_the_official_code(tmp_path, name):
    case, arrays = read_case(name)
    tokenizer = load_tokenizer(save_case(name, tmp_path / "vq.pt"))
    assert tokenizer.scale == case["config"]["downsample"]
    decoded = tokenizer.decode(arrays["codes"].long())
    torch.testing.assert_close(decoded, arrays["decoded"], rtol=0, atol=2e-4)
    assert tokenizer.encoder is None
    latents = tokenizer.latents(arrays["image"])
    torch.testing.assert_close(latents, arrays["latent"], rtol=0, atol=2e-4)
    assert torch.equal(tokenizer.encode(arrays["image"]), arrays["encoded"].long())
    (tmp_path / "vq.pt").unlink()  # 290 MB


def test_activations_far_from_zero_keep_their_precision(tmp_path):
    weights = torch.load(save_small_vq(tmp_path / "vq.pt", levels=2))["model"]
    weights["decoder.conv_blocks.0.upsample.conv.bias"] += 50
    torch.save(weights, tmp_path / "vq.pt")
    tokenizer = load_tokenizer(tmp_path / "vq.pt")
    codes = torch.randint(256, (1, 32, 32), generator=torch.Generator().manual_seed(0))
    single = tokenizer.decode(codes)
    torch.testing.assert_close(single, tokenizer.double().decode(codes).float(), rtol=0, atol=2e-4)


def test_an_encoder_read_late_follows_the_decoder(tmp_path):
    tokenizer = load_tokenizer(save_small_vq(tmp_path / "vq.pt", levels=2)).double()
    assert tokenizer.encode(torch.zeros(2, 3, 8, 4, dtype=torch.float64)).shape == (2, 4, 2)


def test_wrong_files_are_refused_at_once(tmp_path):
    with pytest.raises(VargenError, match="not a LlamaGen image tokenizer"):
        load_tokenizer(save_case("llamagen_c2i_tiny", tmp_path / "generator.pt"))
    weights = torch.load(save_small_vq(tmp_path / "vq.pt"))["model"]
    del weights["encoder.conv_in.bias"]
    torch.save(weights, tmp_path / "vq.pt")
    with pytest.raises(VargenError, match=r"missing: encoder\.conv_in\.bias"):
        load_tokenizer(tmp_path / "vq.pt")
