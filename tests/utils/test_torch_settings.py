from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from vargen.utils.torch_settings import own_settings

A, B = torch.randn(2, 64, 64, generator=torch.Generator().manual_seed(0))


def precision():
    """torch has one for each operation from 2.9 on."""
    if hasattr(torch.backends.mkldnn, "matmul"):
        return torch.backends.mkldnn.matmul.fp32_precision
    return torch.get_float32_matmul_precision()


@pytest.fixture
def lowered():
    torch.set_float32_matmul_precision("medium")
    yield precision()
    torch.set_float32_matmul_precision("highest")


def test_the_precision_stays_full_until_the_last_thread_has_left(lowered):
    other = own_settings()
    with ThreadPoolExecutor(1) as thread:
        with own_settings():
            thread.submit(other.__enter__).result()
        assert precision() in ("ieee", "highest")
        thread.submit(other.__exit__).result()
    assert (precision(), torch.get_float32_matmul_precision()) == (lowered, "medium")


def test_a_gpus_precision_is_raised_and_put_back(lowered):
    with own_settings(torch.device("cuda")):
        assert not torch.backends.cuda.matmul.allow_tf32
    assert torch.backends.cuda.matmul.allow_tf32
    assert (precision(), torch.get_float32_matmul_precision()) == (lowered, "medium")


def test_an_error_leaves_the_callers_settings(lowered):
    with torch.autocast("cpu"), torch.device("meta"):
        with pytest.raises(KeyError), own_settings():
            raise KeyError
        assert ((A @ B).dtype, torch.empty(0).is_meta) == (torch.bfloat16, True)
        assert precision() == lowered
