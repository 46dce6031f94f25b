"""A model and a method, made ready: what all the images of a call or a `Scheduler` share."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from torch import Tensor

from vargen.acceleration import Method, default_method, parse_method
from vargen.acceleration.proposers.base import ProposerFactory
from vargen.acceleration.proposers.corrector import SWEEPS, CorrectorDrafter
from vargen.engine.loaded_model import LoadedModel, PerModel
from vargen.engine.noise import MAX_POSITIONS
from vargen.engine.step import Setup
from vargen.models.base import Model
from vargen.models.layout import Layout
from vargen.models.loading import load_model
from vargen.png import Settings
from vargen.runtime import requests as request
from vargen.runtime.drafter_cache import cached_drafter
from vargen.runtime.drafts import draft_stamp, load_drafter
from vargen.runtime.loop import Loop
from vargen.runtime.stepping import IdleSteppers
from vargen.utils.errors import VargenError
from vargen.utils.sampling import Sampling

_DRAFTS: PerModel[LoadedModel | ProposerFactory] = PerModel()


class LoadedMethod:
    """A method with its drafter. It keeps the weights that the pipeline had when it was made.

    Attributes:
        source: The model's name and the options that opened it, as images record them.
        pixels: Decodes one image's tokens to an output type, given the settings that drew it.
    """

    def __init__(
        self,
        loaded_model: LoadedModel,
        method: str | Method | None,
        source: Mapping[str, Any],
        pixels: Callable[[Tensor, str, Settings], Any],
        idle: IdleSteppers,
    ) -> None:
        self.loaded_model, self.source, self.pixels, self.idle = (
            loaded_model,
            dict(source),
            pixels,
            idle,
        )
        model = loaded_model.model
        asked = default_method(model) if method is None else method
        self._method = parse_method(asked, model).fitted(model)
        self.drafter: LoadedModel | None = None
        self._named: ProposerFactory | None = None
        if (draft := self._method.draft) and not self._method.proposer:
            loaded = _DRAFTS.get(
                loaded_model, (draft, draft_stamp(draft)), lambda: self._load_draft(draft)
            )
            if isinstance(loaded, LoadedModel):
                self.drafter, loaded.execution = loaded, loaded_model.execution
            else:
                self._named = loaded
            self._settle_sweeps(draft)
        self._checked: set[Layout] = set()

    @cached_property
    def method(self) -> Method:
        """With this machine's defaults. That may read the weights, so mistakes are found first."""
        return self._method.resolved(self.loaded_model)

    @cached_property
    def proposer(self) -> ProposerFactory | None:
        """The drafter that is named, or for `exact` with no option the one in the cache."""
        return cached_drafter(self.loaded_model) if str(self._method) == "exact" else self._named

    def _settle_sweeps(self, draft: str) -> None:
        """A picture records them, so that it outlives a change of the default."""
        method = self._method
        if method.takes_sweeps and isinstance(self._named, CorrectorDrafter):
            self._method = Method(method.kind, {"sweeps": SWEEPS, **method.given})
        elif method.takes_sweeps and "sweeps" in method.given:
            raise VargenError(
                f"{draft} drafts one token a pass. Omit sweeps, or train a drafter that sweeps "
                "with `vargen train-drafter`."
            )

    def _load_draft(self, source: str) -> LoadedModel | ProposerFactory:
        if drafter := load_drafter(self.loaded_model, source):
            return drafter
        tokenizer, access = self.source.get("tokenizer"), self.loaded_model.model.access
        model = load_model(
            source,
            tokenizer=tokenizer,
            classes=self.source.get("classes"),
            access=access,
            adapter=False,
        )
        loaded_model = self.loaded_model
        how = (
            loaded_model.device,
            loaded_model.precision,
            loaded_model.asked_backend,
            loaded_model.arithmetic,
        )
        return LoadedModel(model, *how)

    def models(self, layout: Layout) -> list[Model]:
        """Those that read a prompt: the model, and any that drafts for it in this layout."""
        if layout.length > MAX_POSITIONS:  # further on, positions would share their noise
            raise VargenError(
                f"That image has {layout.length:,} tokens, and the limit is {MAX_POSITIONS:,}. "
                "Choose a smaller size."
            )
        if self.drafter is None:
            return [self.loaded_model.model]
        if layout not in self._checked:
            request.check_drafter(self.loaded_model.model, self.drafter.model, layout)
            self._checked.add(layout)
        return [self.loaded_model.model, self.drafter.model]

    def loop(
        self,
        layout: Layout,
        sampling: Sampling,
        lengths: Sequence[int],
        batch_size: int | None,
        count: int,
        isolates: bool = False,
        together: int = 1,
    ) -> Loop:
        """A loop for `count` images, whose prompts have these `lengths` in each of `models`."""
        loaded_model = self.loaded_model
        slots = [request.prefix_slots(length, loaded_model.device) for length in lengths]
        _ = loaded_model.backend  # free memory is measured once the weights are in
        lanes = request.choose_batch(
            batch_size,
            count,
            loaded_model,
            slots[0] + layout.length,
            self.idle.cache_bytes,
            together,
        )
        setup = Setup(loaded_model, layout, sampling, lanes, slots[0], proposer=self.proposer)
        if self.drafter:
            setup = replace(setup, drafter=Setup(self.drafter, layout, sampling, lanes, slots[1]))
        return Loop(self.method, setup, self.idle, isolates)
