"""Did these tokens come from the model's distribution? Passing is evidence, not proof.

One teacher-forced pass gives the distribution `p` that each token should have followed. If it did:

- surprisal minus entropy has mean 0 given the earlier tokens, so its sum over the root of its
  summed variance is a z-score (a martingale central limit theorem);
- the randomised probability integral transform (PIT) of its rank is uniform and independent;
- it is never a token that the filters forbid.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from vargen.engine.noise import Noise, Purpose
from vargen.engine.step import Setup
from vargen.engine.teacher import teacher_engine, teacher_forced
from vargen.pipeline import VargenPipeline

BINS = 20
# Each of the two statistical tests raises a false alarm this rarely.
ALARM = 0.001
# Below this summed variance, in squared nats, the z-score is not close to normal.
MIN_VARIANCE = 25.0
# Unless the arithmetic is the same to the bit, rounding moves a few tokens across a filter's edge.
ROUNDING_SHARE = 0.005


@dataclass(frozen=True)
class Tally:
    """The sums for some images. `dataclasses.asdict` makes it JSON, and `Tally(**that)` back.

    Attributes:
        excess: Surprisal minus entropy in nats, over the tokens that are allowed.
        variance: The variance of that under the model.
        histogram: Counts of the PIT values in equal bins.
        exact: Whether scoring repeats the generating arithmetic bit for bit.
    """

    tokens: int
    forbidden: int
    excess: float
    variance: float
    entropy: float
    histogram: list[int]
    exact: bool


@dataclass(frozen=True)
class AuditResult:
    """The tests' results.

    Attributes:
        z: Positive if the tokens are less likely than the model's own samples.
        p_value: Of `z`, two-sided.
        calibration_p: Of a chi-square test on the PIT histogram.
        entropy: The model's mean next-token entropy, in nats.
        enough: Whether there was enough randomness for the p-values to be trusted.
    """

    z: float
    p_value: float
    calibration_p: float
    forbidden: int
    tokens: int
    entropy: float
    passed: bool
    enough: bool


def outcome(passed: bool, enough: bool) -> str:
    """A verdict in words, the same in every command and report."""
    return "biased" if not passed else "no bias found" if enough else "inconclusive"


def tally_tokens(log_p: Tensor, tokens: Tensor, luck: Tensor, exact: bool) -> Tally:
    """Tally `tokens` [n] under `log_p` [n, vocab]; `luck` [n] is uniform, for the PIT."""
    log_p, tokens = log_p.cpu().double(), tokens.cpu()[:, None]
    p, own = log_p.exp(), log_p.gather(1, tokens)
    surprisal = -log_p.nan_to_num(neginf=0.0)
    entropy = (p * surprisal).sum(1)
    variance = (p * (surprisal - entropy[:, None]).square()).sum(1)
    allowed = own[:, 0] > -math.inf
    pit = (p * (log_p > own)).sum(1) + luck.cpu() * (p * (log_p == own)).sum(1)
    return Tally(
        tokens=len(tokens),
        forbidden=int((~allowed).sum()),
        excess=float((-own[:, 0] - entropy)[allowed].sum()),
        variance=float(variance[allowed].sum()),
        entropy=float(entropy.sum()),
        histogram=(pit[allowed] * BINS)
        .long()
        .clamp(max=BINS - 1)
        .bincount(minlength=BINS)
        .tolist(),
        exact=exact,
    )


@torch.inference_mode()
def tally(
    pipe: VargenPipeline,
    prompt: str | int,
    tokens: Tensor,
    seed: int,
    *,
    drawn_at: str | None = None,
    negative_prompt: str | None = None,
    height: int | None = None,
    width: int | None = None,
    **sampling: float | None,
) -> Tally:
    """Score one image, int64 [*layout.shape], with the options that it was drawn with.

    Args:
        drawn_at: The precision that generated it, if that is not the pipeline's.
    """
    model = pipe.model
    layout = model.layout(height, width)
    conditioning = model.condition(prompt, negative_prompt, layout)
    settings = model.defaults.updated(**sampling)
    with pipe.loaded_model.computing():
        engine = teacher_engine(Setup(pipe.loaded_model, layout, settings, 1, conditioning.length))
        noise = Noise(engine.slots.new_zeros(1), 1)
        noise.seed(0, seed)
        sequence = layout.to_sequence(model.first_stage(tokens)).to(pipe.device)
        exact = pipe.backend != "torch" and drawn_at in (None, pipe.precision)
        parts = []
        for raw, positions in teacher_forced(engine, conditioning, sequence):
            free = ~layout.is_forced(positions)
            draws = engine.score(raw, positions).parts(sequence[positions])
            for part, (logits, outcomes) in enumerate(draws):
                log_p = logits[free].cpu().double().log_softmax(-1)
                luck = noise.uniform(Purpose.AUDIT, positions, part)[free]
                parts.append(tally_tokens(log_p, outcomes[free], luck, exact))
    return total(parts)


def total(tallies: Iterable[Tally]) -> Tally:
    """The sum of one or more tallies."""
    parts = list(tallies)
    sums = ("tokens", "forbidden", "excess", "variance", "entropy")
    return Tally(
        **{key: sum(getattr(part, key) for part in parts) for key in sums},
        histogram=[sum(counts) for counts in zip(*(part.histogram for part in parts), strict=True)],
        exact=all(part.exact for part in parts),
    )


def verdict(tallies: Iterable[Tally]) -> AuditResult:
    """Test the images together."""
    sums = total(tallies)
    z = sums.excess / math.sqrt(sums.variance) if sums.variance > 1e-9 else 0.0
    p_value = math.erfc(abs(z) / math.sqrt(2))
    counts = torch.tensor(sums.histogram, dtype=torch.float64)
    expected = counts.mean().clamp(min=1e-9)
    chi_square = (counts - expected).square().sum() / expected
    calibration_p = float(
        torch.special.gammaincc(counts.new_tensor((BINS - 1) / 2), chi_square / 2)
    )
    tolerated = 0 if sums.exact else ROUNDING_SHARE * sums.tokens
    return AuditResult(
        z=z,
        p_value=p_value,
        calibration_p=calibration_p,
        forbidden=sums.forbidden,
        tokens=sums.tokens,
        entropy=sums.entropy / sums.tokens,
        passed=min(p_value, calibration_p) >= ALARM and sums.forbidden <= tolerated,
        enough=sums.variance >= MIN_VARIANCE,
    )
