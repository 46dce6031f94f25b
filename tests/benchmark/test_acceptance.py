"""Acceptance statistics, against worked cases and what the decoders themselves did."""

import numpy as np
import pytest
import torch

from vargen import VargenPipeline
from vargen.benchmark.acceptance import summarise, trials


def test_a_worked_case():
    # The prefill; a full window; a rejection at once; one at depth 2; the end of the image.
    found = summarise([trials(np.array([[1, 2, 2], [2, 3, 4], [4, 5, 5]]), 2)], np.array([0]))
    assert found["accepted_lengths"] == [1, 2, 1]
    assert found["tested_by_depth"] == [4, 2]
    assert found["acceptance_by_depth"] == [0.75, 0.5]
    assert found["acceptance_map"] == [[None, 1, 1], [None, 0, 1], [0, 1, None]]
    assert (found["acceptance_rate"], found["accepted_length"]) == (pytest.approx(4 / 6), 2)


def test_a_known_rate_is_recovered_at_every_depth():
    random, images = np.random.default_rng(0), []
    for _ in range(100):
        lengths = np.minimum(random.geometric(0.4, 256), 4)
        images.append(trials(np.repeat(np.arange(257) + 1, [1, *lengths])[:256].reshape(16, 16), 3))
    found = summarise(images, np.zeros(100, int))
    assert abs(found["acceptance_rate"] - 0.6) < 3 * found["acceptance_rate_error"] < 0.015
    assert found["acceptance_by_depth"] == pytest.approx([0.6] * 3, abs=0.02)


@pytest.mark.parametrize(
    ("method", "depth"),
    [("sjd:window=5", 4), ("mc-sjd:window=9,branches=3", 4), ("zip-jacobi:lag=3,window=4", 3)],
)
def test_a_rule_that_accepts_all_has_no_rejection(mini, monkeypatch, method, depth):
    operations = type(mini.loaded_model.operations)
    verify = operations.verify

    def accept_all(self, tested, drafts, rank, _, *rest):
        guesses_too = drafts._replace(drawn=drafts.offered[..., 0])
        return verify(self, tested, guesses_too, rank, torch.full(drafts.drawn.shape, 2.0), *rest)

    monkeypatch.setattr(operations, "verify", accept_all)
    mini = VargenPipeline(mini.model, device="cpu")  # with no step that was recorded earlier
    (result,) = mini.stream("fox", method=method, seed=0, output_type="tokens")
    assert result.stats.draft_depth == depth
    one = trials(result.settled.numpy(), depth, by_row=result.stats.window is None)
    assert one.lengths.sum() == 255
    assert one.accepted.sum() == one.tested.sum() > 100
