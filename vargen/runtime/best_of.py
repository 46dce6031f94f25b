"""Inference-time scaling: draw several seeds for each image, and keep the best."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from PIL import Image

from vargen.data.images import on_white
from vargen.engine.loaded_model import LoadedModel, PerModel
from vargen.engine.teacher import check_has_probabilities
from vargen.runtime.call import Call
from vargen.runtime.outputs import Generated
from vargen.runtime.progress import Finished
from vargen.utils.errors import VargenError, quoted, unknown

# Images and their prompts, one each, to a number for each image. Higher is better.
Scorer = Callable[[Sequence[Image.Image], Sequence[str]], Any]
LIKELIHOOD = "likelihood"
_SCORERS: PerModel[Scorer] = PerModel()


def load_scorer(scorer: str | Scorer | None, loaded_model: LoadedModel) -> Scorer | None:
    """What `scorer` names; None for the model's own likelihood."""
    if scorer is None or scorer == LIKELIHOOD:
        check_has_probabilities(loaded_model.model)
        return None
    if callable(scorer):
        return scorer
    if not loaded_model.model.reads_prompts:
        raise VargenError(f"A clip has no prompt to score it by. Use {LIKELIHOOD}, or a function.")
    from vargen.metrics import PROMPT_SCORERS, load_prompt_scorer

    if not isinstance(scorer, str) or scorer not in PROMPT_SCORERS:
        raise unknown("scorer", scorer, [LIKELIHOOD, *PROMPT_SCORERS])
    return _SCORERS.get(
        loaded_model, scorer, lambda: load_prompt_scorer(scorer, loaded_model.device)
    )


class BestOfN:
    """Holds a call's candidates, as tokens, until all those for one image are in."""

    def __init__(self, call: Call, scorer: Scorer | None) -> None:
        self.call, self.scorer = call, scorer
        self._held: dict[int, dict[int, Finished]] = defaultdict(dict)

    def add(self, index: int, done: Finished) -> Generated | None:
        """The winner, if this was an image's last candidate. It may be repeated."""
        call, image = self.call, index // self.call.best_of
        self._held[image][index] = done
        if len(self._held[image]) < call.best_of:
            return None
        candidates = [one for _, one in sorted(self._held[image].items())]
        scores = self._scores(candidates)
        best = candidates[scores.index(max(scores))]
        winner = replace(call.result(best.index, best), index=image, score=max(scores))
        del self._held[image]
        return winner

    def _scores(self, candidates: Sequence[Finished]) -> list[float]:
        call = self.call
        if self.scorer is None:
            given: Any = [call.logprobs(one.index, one.tokens).mean() for one in candidates]
        else:
            images = [on_white(call.pixels(one.index, one.tokens, "pil")) for one in candidates]
            given = self.scorer(images, [call.text(candidates[0].index)] * len(images))
        try:
            scores = [float(score) for score in given]
        except (TypeError, ValueError, RuntimeError):
            scores = []
        if len(scores) != len(candidates) or any(map(math.isnan, scores)):
            raise VargenError(
                f"The scorer gave {quoted(given)} for {len(candidates)} images. It must take a "
                "list of images and a list of prompts, and return a number for each image."
            )
        return scores
