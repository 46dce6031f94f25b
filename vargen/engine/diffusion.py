"""The diffusion head that draws a continuous token; see `ContinuousModel`."""

from __future__ import annotations

import math
from collections.abc import Mapping
from itertools import accumulate
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from vargen.engine.backends.base import Denoiser
from vargen.engine.loaded_model import LoadedModel
from vargen.models.kinds import ContinuousModel
from vargen.utils.arithmetic import working_dtype

TIMESTEPS = 1000
MODULATED_ROWS = 512  # modulations are made ahead, about so many to a reading of their weights


class Denoised(NamedTuple):
    """The end of each cell's chain.

    Attributes:
        tokens: The mean of the last step, which adds no noise; float32 [..., channels].
        last_log_sigma: That step's log deviation, shaped like `tokens`.
        path_log_sigma: The sum of the others' over steps and channels, [...].
    """

    tokens: Tensor
    last_log_sigma: Tensor
    path_log_sigma: Tensor


def cosine_schedule(steps: int) -> tuple[Tensor, Tensor]:
    """Each index's timestep, int64 [steps], and its constants, float32 [steps, 4].

    Those are the weight of the predicted noise, the rescaling, and the two log variances that the
    head interpolates.
    """
    ends = torch.arange(TIMESTEPS + 1, dtype=torch.float64) / TIMESTEPS
    signal = torch.cos((ends + 0.008) / 1.008 * math.pi / 2).square()
    kept = (signal[1:] / signal[:-1]).clamp(min=0.001).cumprod(0)
    # A running sum, as the authors make it: a product would round some halves the other way.
    places = accumulate([(TIMESTEPS - 1) / (steps - 1)] * (steps - 1), initial=0.0)
    timesteps = torch.tensor([round(place) for place in places])
    now = kept[timesteps]
    before = F.pad(now[:-1], (1, 0), value=1.0)
    beta = 1 - now / before
    posterior = beta * (1 - before) / (1 - now)
    posterior[0] = posterior[1]
    columns = (beta / (1 - now).sqrt(), (1 - beta).rsqrt(), beta.log(), posterior.log())
    return timesteps, torch.stack(columns, dim=1).float()


class TorchHead:
    """The head on any device. The sampler's own arithmetic has at least float32's digits."""

    def __init__(self, weights: Mapping[str, Tensor], blocks: int) -> None:
        self.weights, self.blocks = weights, blocks
        self.width, self.dtype = len(weights["input.weight"]), weights["input.weight"].dtype
        self.wide = torch.promote_types(self.dtype, torch.float32)  # for what is not a layer

    def _linear(self, name: str, x: Tensor) -> Tensor:
        return F.linear(x, self.weights[f"{name}.weight"], self.weights[f"{name}.bias"])

    def modulations(self, conditions: Tensor) -> Tensor:
        """[..., width], time included -> those of every block, [..., (3 * blocks + 2) * width]."""
        return self._linear("modulation", F.silu(conditions.to(self.wide)).to(self.dtype))

    def predict(self, x: Tensor, modulations: Tensor) -> Tensor:
        """Noisy tokens [..., channels] -> their noise and then their variance's share, float32."""
        by, shape = modulations.split(self.width, dim=-1), (self.width,)
        u = self._linear("input", x.to(self.dtype))
        for index in range(self.blocks):
            shift, scale, gate = by[3 * index : 3 * index + 3]
            weight, bias = (self.weights[f"{index}.norm.{part}"] for part in ("weight", "bias"))
            h = torch.addcmul(shift, F.layer_norm(u, shape, weight, bias, eps=1e-6), 1 + scale)
            h = self._linear(f"{index}.down", F.silu(self._linear(f"{index}.up", h)))
            u = torch.addcmul(u, gate, h)
        h = torch.addcmul(by[-2], F.layer_norm(u, shape, eps=1e-6), 1 + by[-1])
        return self._linear("output", h).float()

    def __call__(
        self,
        conditions: Tensor,
        times: Tensor,
        schedule: Tensor,
        guidance: Tensor,
        temperature: Tensor,
        noise: Tensor,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Run every step, from the last index down. Returns the fields of `Denoised`.

        Args:
            conditions: [cells, branches, width].
            times, schedule: For each index, [steps, width] and [steps, 4].
            guidance, temperature: [cells]. A guidance of 1 ignores the second branch.
            noise: [cells, steps, channels]. Index 0 adds none, so its noise is the start.
        """
        (cells, branches, _), steps = conditions.shape, len(times)
        ahead, guidance = max(1, MODULATED_ROWS // (cells * branches)), guidance[:, None]
        x, path = noise[:, 0], noise.new_zeros(cells)
        for first in reversed(range(0, steps, ahead)):
            modulations = self.modulations(times[first : first + ahead, None, None] + conditions)
            for index in reversed(range(first, first + len(modulations))):
                out = self.predict(x[:, None].expand(-1, branches, -1), modulations[index - first])
                predicted, share = out.chunk(2, dim=-1)
                own, other = predicted[:, 0], predicted[:, -1]
                guided = torch.where(guidance == 1, own, other + guidance * (own - other))
                weight, rescale, log_beta, log_posterior = schedule[index].to(self.wide)
                share = (share[:, 0].to(self.wide) + 1) / 2
                log_sigma = torch.lerp(log_posterior, log_beta, share) / 2
                x = (x - weight * guided) * rescale
                if index:
                    x = x + temperature[:, None] * log_sigma.exp().float() * noise[:, index]
                    path = path + log_sigma.sum(-1)
        return x, log_sigma.float(), path.float()


def load_head(loaded_model: LoadedModel) -> Denoiser:
    """Its first step magnifies errors 316 times, so it never has fewer digits than float16."""
    model, backend = loaded_model.model, loaded_model.backend
    assert isinstance(model, ContinuousModel)
    weights = model.head_weights()
    if fused := backend.fused_denoiser(weights, model.head_blocks):
        return fused
    dtype = torch.float32 if loaded_model.precision == "fp32" else torch.float16
    dtype = working_dtype() if loaded_model.device.type == "cpu" else dtype
    return TorchHead(
        {k: x.to(loaded_model.device, dtype) for k, x in weights.items()}, model.head_blocks
    )
