"""Drafts from an EAGLE drafter (Li et al., arXiv 2401.15077), run once for each guidance branch."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor

from vargen.acceleration.decoder import Job
from vargen.acceleration.proposers.base import Verified
from vargen.acceleration.proposers.dynamic import MAX_EXPANDED
from vargen.acceleration.proposers.growing import GrowingProposer, LearnedDrafter
from vargen.engine.backends.base import Backend, Inputs
from vargen.engine.kv_cache import KVCache, per_branch
from vargen.engine.loaded_model import LoadedModel
from vargen.engine.prefill import PREFILL_BLOCK
from vargen.engine.scores import Scores
from vargen.models.base import Embedder, Prefix
from vargen.models.drafters.eagle import Eagle
from vargen.utils.devices import upload

if TYPE_CHECKING:
    from vargen.acceleration.schedules.raster import SpeculativeDecoder


class EagleDrafter(LearnedDrafter):
    """One layer, which runs beside the model's own."""

    def __init__(self, eagle: Eagle, loaded_model: LoadedModel) -> None:
        super().__init__(loaded_model)
        self.eagle, self.levels = eagle, eagle.levels
        self.layer, self.fc = self.backend.beside(eagle), self.backend.linear(*eagle.fc())
        codes, end_of_line = eagle.codes()
        self.tables = self.placed(codes), None if end_of_line is None else self.placed(end_of_line)

    def inputs(self, embeddings: Tensor, states: Tensor) -> Tensor:
        """The layer's input; all [..., width]."""
        return self.fc(torch.cat((self.placed(embeddings), self.placed(states)), -1)).float()

    def __call__(self, decoder: SpeculativeDecoder) -> EagleProposer:
        return EagleProposer(decoder, self)


class EagleProposer(GrowingProposer):
    """The entry of the token at position p lies in image slot p, and node i's i after the root.

    An estimate holds both branches' states. Entries made from estimates are never kept: the next
    round overwrites them with ones made from the model's own states.

    Attributes:
        fed: The first position whose true entry is missing, int64 [images, 1].
        recent: The states that predicted it and those after, [images, branches, depths, width].
        visible: Each branch's prompt entries, bool [images, branches, 1, prefix_length].
    """

    state = ("cache", "fed", "recent")
    drafter: EagleDrafter

    def __init__(self, decoder: SpeculativeDecoder, drafter: EagleDrafter) -> None:
        super().__init__(decoder, drafter)
        self.engine, _ = decoder.engine, drafter.head  # made now, as a compiled step cannot make it
        layout, branches = decoder.layout, self.engine.branches
        codes, end_of_line = drafter.tables
        self.embedder = Embedder(layout, codes, None, end_of_line)
        room = layout.length + max(decoder.current_window, MAX_EXPANDED) + 1
        self.slots = torch.arange(room, device=decoder.device)
        self.cache = KVCache(drafter.layer, decoder.setup.batch_size, branches, 1, room)
        self.visible = decoder.zeros(branches, 1, self.cache.prefix_length, dtype=torch.bool)
        self.fed, width = decoder.zeros(1), drafter.eagle.core.width
        self.recent = decoder.zeros(branches, decoder.tree.spine, width, dtype=torch.float32)
        self._make_room()

    def restart(self, row: int, job: Job, first: Scores) -> None:
        super().restart(row, job, first)
        prefilled, start, lane = self.engine.prefilled, job.start, slice(row, row + 1)
        assert prefilled is not None and prefilled.hidden is not None
        self._make_room()
        if self.drafter.layer.reads_hidden_slots:
            self.cache.of(lane).zero_()  # no mask hides a NaN that the last image left
        self.visible[row].fill_(False)
        end = prefilled.hidden.shape[1] - start
        for branch, prefix in enumerate(prefilled.prefixes):
            states = prefilled.hidden[branch, end - len(prefix.embeddings) : end]
            self._feed_prompt(row, branch, prefix, states)
        states = prefilled.hidden[None, :, end - 1 :]
        for begin in range(0, start, PREFILL_BLOCK):
            positions = self.slots[None, begin : min(begin + PREFILL_BLOCK, start)]
            self._feed_committed(states[:, :, positions[0]], positions, positions >= 0, lane)
        self.recent[row].zero_()
        self.recent[row, :, 0] = states[0, :, start]
        self.fed[row].fill_(start)

    def estimate_root(self) -> Tensor:
        decoder, depths = self.decoder, self.recent.shape[2]
        positions = self.fed + self.slots[:depths]
        active = (positions < decoder.count) & decoder.running[:, None]
        estimates = self._feed_committed(self.recent, positions, active)
        last = (decoder.count - 1 - self.fed).clamp(0, depths - 1)
        return estimates.gather(1, last[..., None].expand(-1, -1, estimates.shape[-1]))

    def estimate(
        self, parents: Tensor, tokens: Tensor, depth: int, nodes: Tensor, ancestors: Tensor
    ) -> Tensor:
        root, numbers = self.decoder.count - 1, ancestors.shape[-1]
        positions = (root + depth).expand_as(tokens)
        number = (self.slots - root)[:, None].expand(-1, len(nodes), -1)
        # Earlier slots count as the root.
        visible = ancestors.expand(len(root), -1, -1).gather(2, number.clamp(0, numbers - 1))
        active = positions < self.decoder.layout.length - 1
        states = parents.unflatten(-1, (self.engine.branches, -1)).transpose(1, 2)
        slots, visible = root + nodes, visible & (number < numbers)
        return self._feed(states, tokens, positions, slots, visible, active, slice(None))

    def guided(self, estimates: Tensor, position: Tensor) -> Tensor:
        states = estimates.unflatten(-1, (self.engine.branches, -1)).transpose(1, 2)
        return self.engine.sampler.guide(states, position.expand(-1, estimates.shape[1]))

    def update(self, step: Verified) -> None:
        assert step.hidden is not None
        depths = self.slots[: self.recent.shape[2], None]
        depth = step.feed.positions - (self.decoder.count - 1)
        at_depth = step.on_path[:, None] & (depth[:, None] == depths)
        node = (at_depth * self.slots[: depth.shape[1]]).sum(-1)
        self.recent.copy_(step.hidden.gather(2, node[:, None, :, None].expand_as(self.recent)))
        self.fed.copy_(self.decoder.count)

    def _make_room(self) -> None:
        """The cache grows only when the model's has, which makes the runner record anew."""
        needed = max(self.engine.cache.prefix_length, self.drafter.eagle.min_prefix)
        if needed > self.cache.prefix_length:
            self.cache.grow(needed)
            gap = self.cache.prefix_length - self.visible.shape[-1]
            self.visible = F.pad(self.visible, (0, gap))

    def _feed_prompt(self, lane: int, branch: int, prefix: Prefix, states: Tensor) -> None:
        drafter, sequence = self.drafter, lane * self.engine.branches + branch
        states, tokens, rows = drafter.eagle.prompt_entries(prefix, states, self._run_prefix)
        self.visible[lane, branch, 0, : len(states)].fill_(True)
        if len(states):
            x = drafter.inputs(upload(tokens.float(), drafter.device), states)
            self._run_causally(drafter.layer, x, rows, self.cache.tensor[sequence : sequence + 1])

    def _run_prefix(self, prefix: Prefix) -> Tensor:
        backend, x = self.engine.backend, upload(prefix.embeddings, self.decoder.device)
        return self._run_causally(backend, x, prefix.rotations, backend.new_cache(1, len(x) + 1))

    def _run_causally(self, backend: Backend, x: Tensor, rows: Tensor, cache: Tensor) -> Tensor:
        """Feed one sequence, [inputs, width], into a cache's first slots. Returns its states."""
        every_slot = torch.arange(cache.shape[-2], device=x.device)
        slots, hidden = every_slot[None, : len(x)], x.new_zeros(1, *x.shape)
        rotations = self.engine.prompts.rotations[upload(rows, x.device)][None]
        visible = every_slot <= slots[..., None]
        inputs = Inputs(x[None], rotations, slots, visible, slots >= 0, slots < 0, hidden=hidden)
        backend.forward(inputs, cache)
        return hidden[0]

    def _feed_committed(
        self, states: Tensor, positions: Tensor, active: Tensor, lanes: slice = slice(None)
    ) -> Tensor:
        positions = positions.clamp(max=self.decoder.layout.length - 1)
        tokens = self.decoder.tokens[lanes].gather(1, positions)
        visible = self.slots <= positions[..., None]
        return self._feed(states, tokens, positions, positions, visible, active, lanes)

    def _feed(
        self,
        states: Tensor,
        tokens: Tensor,
        positions: Tensor,
        slots: Tensor,
        visible: Tensor,
        active: Tensor,
        lanes: slice,
    ) -> Tensor:
        """One pass, on `states` [images, branches, n, width] and the fields of a `Feed`."""
        prompts, (images, branches, count, _) = self.engine.prompts, states.shape
        positions = positions.clamp(max=self.decoder.layout.length - 1)
        embeddings = self.embedder(tokens, positions)[:, None].expand_as(states)
        rows = positions[:, None] + prompts.image_rotation[lanes] - self.drafter.eagle.lag
        prompt = self.visible[lanes].expand(-1, -1, count, -1)
        visible = torch.cat((prompt, visible[:, None].expand(-1, branches, -1, -1)), dim=-1)
        active = (active[:, None] & prompts.in_use[lanes]).flatten(0, 1)
        inputs = Inputs(
            self.drafter.inputs(embeddings, states).flatten(0, 1),
            prompts.rotations[rows.flatten(0, 1).clamp(min=0)],
            per_branch(slots + self.cache.prefix_length, branches),
            visible.flatten(0, 1),
            active,
            active,
        )
        estimates = self.drafter.layer.forward(inputs, self.cache.of(lanes))
        return estimates.view(images, branches, count, -1).transpose(1, 2).flatten(2)
