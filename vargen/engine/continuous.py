"""The engine for a masked model of continuous tokens; see `ContinuousModel`."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor

from vargen.engine.backends.base import Backend, Denoiser, Inputs
from vargen.engine.diffusion import Denoised, load_head
from vargen.engine.kv_cache import per_branch
from vargen.engine.loaded_model import PerModel
from vargen.engine.step import Engine, Setup
from vargen.models.base import Conditioning
from vargen.models.kinds import ContinuousEmbedder, ContinuousModel
from vargen.utils.devices import upload

_PARTS: PerModel[tuple[Backend, Denoiser]] = PerModel()


class ContinuousEngine(Engine):
    """Attention runs both ways, so nothing is kept between passes. The cache is only scratch.

    Each method takes the first lanes of the batch, as many as its arguments have.
    """

    embedder: ContinuousEmbedder

    def __init__(self, setup: Setup, spare_slots: int = 0) -> None:
        super().__init__(setup, spare_slots)
        loaded_model, model = setup.loaded_model, setup.loaded_model.model
        assert isinstance(model, ContinuousModel)
        self.encoder, self.head = _PARTS.get(
            loaded_model, None, lambda: (loaded_model.load(model.encoder), load_head(loaded_model))
        )
        if self.cache.prefix_length < model.buffer_length:
            self.cache.grow(model.buffer_length)
            self.prompts.reserve(self.cache.prefix_length)
        shape = (setup.batch_size, self.branches, model.buffer_length, model.core.width)
        self.buffers = torch.zeros(shape, dtype=torch.float32, device=loaded_model.device)

    def prefill_together(self, conditionings: Mapping[int, Conditioning]) -> None:
        """Every pass reads the prompt anew."""

    def store_prompt(self, lane: int, conditioning: Conditioning) -> None:
        """Give a lane its class."""
        prefixes = conditioning.encode()[: self.branches if self.sampler.is_guided(lane) else 1]
        self.prompts.store(lane, prefixes)
        for branch, prefix in enumerate(prefixes):
            self.buffers[lane, branch] = upload(prefix.embeddings.float(), self.buffers.device)
        if self.backend.reads_hidden_slots:
            self.cache.of(slice(lane, lane + 1)).zero_()  # of any NaN that the last image left

    def contexts(
        self, tokens: Tensor, cells: Tensor, known: Tensor, asked: Tensor, running: Tensor
    ) -> Tensor:
        """One pass: what the head is told about some cells, [images, branches, n, width].

        Args:
            tokens: By cell, float32 [images, cells or more, channels].
            cells, known: Cells, none twice, and which of them the model sees; [images, inputs].
            asked: int64 [images, n].
            running: bool [images].
        """
        embedder, buffers = self.embedder, self.buffers[: len(tokens)]
        buffer = running[:, None].expand(-1, buffers.shape[2])
        x = embedder.encoder_inputs(buffers, tokens, cells)
        x = self._run(self.encoder, x, torch.cat((buffer, known & running[:, None]), dim=1))
        x = embedder.decoder_inputs(x, cells, known)
        x = self._run(self.backend, x, running[:, None].expand(-1, x.shape[2]))
        return embedder.contexts(x, asked)

    def _run(self, backend: Backend, x: Tensor, active: Tensor) -> Tensor:
        """Each active input sees every other; [images, branches, inputs, width] at both ends."""
        (images, branches, count, _), slots = x.shape, self.cache.tensor.shape[-2]
        seen = per_branch(torch.nn.functional.pad(active, (0, slots - count)), branches)
        active = (active[:, None] & self.prompts.in_use[:images]).flatten(0, 1)
        inputs = Inputs(
            x=x.flatten(0, 1),
            rotations=self.prompts.rotations[:count].expand(len(active), -1, -1, -1),
            slots=torch.arange(count, device=x.device).expand_as(active),
            visible=seen[:, None].expand(-1, count, -1),
            active=active,
            wanted=active,
        )
        return backend.forward(inputs, self.cache.of(slice(0, images))).view(x.shape)

    def denoise(
        self,
        contexts: Tensor,
        wanted: Tensor,
        place: Tensor,
        noise: Tensor,
        steps: tuple[Tensor, Tensor],
    ) -> Denoised:
        """Draw a token for each of `contexts`. The results are [images, n, ...].

        Args:
            wanted: bool [images, n]. The others' results are arbitrary.
            place: For the guidance, how many cells are known after the pass; int64 [images, 1].
            noise: [images, n, denoising steps, channels].
            steps: The head's `times` and `schedule`.
        """
        sampler, (images, count) = self.sampler, wanted.shape
        guidance = sampler.guidance_scale[:images].gather(1, place)
        guidance = torch.where(sampler.guided_until[:images, None] < 0, 1, guidance)
        settings = (guidance, sampler.temperature[:images, None].float())
        conditions = self.embedder.head_conditions(contexts).transpose(1, 2)
        given = (conditions, *(x.expand(-1, count) for x in settings), noise)
        if self.backend.skips_padding:
            first, *rest = (x[wanted] for x in given)
            parts = [
                x.new_zeros(images, count, *x.shape[1:]).index_put_((wanted,), x)
                for x in self.head(first, *steps, *rest)
            ]
        else:
            first, *rest = (x.flatten(0, 1) for x in given)
            parts = [x.unflatten(0, (images, count)) for x in self.head(first, *steps, *rest)]
        broken = ~parts[0].sum(-1).isfinite() & wanted
        sampler.non_finite[:images].logical_or_(broken.any(1))
        return Denoised(*parts)
