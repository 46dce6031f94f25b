"""What a front end serves from: its models, its limits and the worker that draws."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from vargen.acceleration import parse_method
from vargen.kernels.cpu.binding import release_threads
from vargen.pipeline import VargenPipeline
from vargen.runtime.requests import list_prompts, list_seeds
from vargen.serving.limits import Limits
from vargen.serving.paths import PublicNames
from vargen.serving.requests import ImageRequest, InvalidField, blaming
from vargen.serving.served_model import ServedModel
from vargen.serving.submission import Submission
from vargen.serving.worker import Worker
from vargen.utils.errors import VargenError, quoted, unknown
from vargen.utils.sampling import check_number, check_setting


class Service:
    """Every request of the server and of the demo passes its `check`.

    Args:
        pipelines: By the names that clients use; the first is the default.
        methods: The first that suits a model is its default. Requests may use their drafters.
        models_draft: Whether a request may name any model as its draft, which loads it again.
        show_paths: Whether clients may see the paths that models and drafters were given by.
    """

    def __init__(
        self,
        pipelines: Mapping[str, VargenPipeline],
        limits: Limits,
        methods: Sequence[str] = (),
        batch_size: int | None = None,
        *,
        models_draft: bool = False,
        show_paths: bool = False,
    ) -> None:
        if not pipelines:
            raise VargenError("There is no model to serve. Name at least one.")
        parsed = [parse_method(method) for method in methods]
        for method in parsed:
            if not any(method.kind.builder(pipe.model) for pipe in pipelines.values()):
                method.check(next(iter(pipelines.values())).model)
        self.limits, self.names = limits, PublicNames(hides=not show_paths)
        others = pipelines if models_draft else {}
        self._as_given = {
            name: ServedModel(name, pipe, parsed, others, limits, self.names)
            for name, pipe in pipelines.items()
        }
        for pipe in pipelines.values():  # last, so that they take no model's name
            self.names.add_parts(pipe.model)
        self.models = {served.name: served for served in self._as_given.values()}
        if len(self.models) < len(pipelines):
            raise VargenError("Two models would share a name. Give each a --served-model-name.")
        self.worker = Worker(limits, batch_size)

    def warm_up(self) -> None:
        """Load every model and method now, so that a missing file shows before any request."""
        try:
            for served in self.models.values():
                for prompt in served.pipe.model.examples[:1]:
                    for method in reversed(served.methods):  # so that the default's scheduler stays
                        request = replace(self.check(prompt, served.name), methods=(method,))
                        work = partial(served.pipe.warm_up, prompt, method=method)
                        for one in (Submission(request, alone=work), Submission(request)):
                            self.worker.submit(one).accepted.result()
                            self.worker.release(one)
        except BaseException:
            self.worker.close()
            raise
        release_threads()  # those that loaded the weights

    def model(self, name: object) -> ServedModel:
        """The model of that name; by default the first."""
        if name is None:
            return next(iter(self.models.values()))
        if isinstance(name, str) and (served := self.models.get(name) or self._as_given.get(name)):
            return served
        raise InvalidField("model", str(unknown("model", name, self.models)))

    def check(
        self,
        prompt: object,
        model: object = None,
        methods: Sequence[object] = (None,),
        seed: object = None,
        images: object = None,
        negative_prompt: object = None,
        **sampling: Any,
    ) -> ImageRequest:
        """Check a client's input, which may be any JSON value. None stands for the default."""
        served, most = self.model(model), min(self.limits.max_n, self.limits.max_queue)
        with blaming("prompt"):
            list_prompts(text := self._text("prompt", prompt), None, None)
        with blaming("negative_prompt"):
            negative = str(self._text("negative prompt", negative_prompt))
        options = {key: value for key, value in sampling.items() if value is not None}
        for key, value in options.items():
            with blaming(key):
                check_setting(key, value)
        options["negative_prompt"] = negative if negative.strip() else None
        with blaming("n"):
            count = 1 if images is None else images
            count = check_number("The number of images", count, 1, most, whole=True)
        with blaming("method"):
            chosen = tuple(map(served.method, methods))
        with blaming("seed"):
            return ImageRequest(served, text, chosen, _seed(seed, count), count, options)

    def _text(self, kind: str, value: object) -> str | int:
        if not isinstance(value, str | int | None) or isinstance(value, bool):
            raise VargenError(f"The {kind} must be text, not {quoted(value)}.")
        text = "" if value is None else str(value)
        if len(text) > self.limits.max_prompt:
            limit = f"the limit is {self.limits.max_prompt:,} characters"
            raise VargenError(f"The {kind} is too long: {limit}. Shorten it.")
        if text.encode(errors="replace").decode() != text:  # as JSON can carry
            raise VargenError(f"The {kind} holds half of a surrogate pair. Send valid Unicode.")
        return value if isinstance(value, int) else text


def _seed(seed: Any, count: int) -> int:
    if isinstance(seed, str):
        with suppress(ValueError):  # what stays text is refused below
            seed = int(seed) if seed.strip() else None
    if not isinstance(seed, int | None):
        raise VargenError(f"The seed must be a whole number or empty, not {quoted(seed)}.")
    return list_seeds(seed, None, count)[0]
