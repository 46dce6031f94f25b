"""A set that was saved a batch at a time must not pass for its first batch."""

import numpy as np
import pytest

from vargen.metrics import open_images
from vargen.metrics.statistics import read_statistics
from vargen.utils.errors import VargenError

pytestmark = pytest.mark.filterwarnings("error::vargen.utils.errors.VargenWarning")
KINDS = [(np.zeros((4, 8, 8, 3), np.uint8), open_images), (np.eye(4, 6), read_statistics)]


@pytest.mark.parametrize(("batch", "read"), KINDS)
def test_further_batches_of_an_npz_are_refused(tmp_path, batch, read):
    np.savez(path := tmp_path / "set.npz", batch, np.arange(4))  # ADM's labels are no batch
    read(path)
    np.savez(path, batch, batch[:2])
    with pytest.raises(VargenError, match=r"np.concatenate"):
        read(path)


@pytest.mark.parametrize(("batch", "read"), KINDS)
def test_batches_appended_to_an_npy_are_refused(tmp_path, batch, read):
    np.save(path := tmp_path / "set.npy", batch)
    read(path)
    with path.open("ab") as file:
        np.save(file, batch)
    with pytest.raises(VargenError, match=r"np.concatenate"):
        read(path)
