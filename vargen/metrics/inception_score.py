"""The Inception Score (Salimans et al., 2016), as ADM's evaluator computes it."""

from __future__ import annotations

import numpy as np
import torch

from vargen.metrics.estimate import Estimate

CHUNK = 5000


def inception_score(features: np.ndarray, classifier: torch.Tensor) -> Estimate:
    """From pooled features [images, 2048] and the classifier's weights [classes, 2048], no bias."""
    # Shuffled, because a chunk of class-sorted images holds few classes and scores low.
    order = np.random.default_rng(0).permutation(len(features))
    influence = np.empty(len(features))
    scores = []
    for chunk in np.array_split(order, max(len(order) // CHUNK, 1)):
        log_p = (torch.from_numpy(features[chunk]).double() @ classifier.double().T).log_softmax(1)
        log_marginal = log_p.logsumexp(dim=0) - np.log(len(chunk))
        divergence = (log_p.exp() * (log_p - log_marginal)).sum(dim=1).numpy()
        scores.append(np.exp(divergence.mean()))
        influence[chunk] = scores[-1] * divergence
    return Estimate(float(np.mean(scores)), influence)
