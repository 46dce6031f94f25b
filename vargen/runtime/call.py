"""One call's arguments, checked: the requests that they stand for, and how each is handed back."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from torch import Tensor

from vargen import __version__
from vargen.acceleration.decoder import Job
from vargen.engine.teacher import check_has_probabilities
from vargen.models.base import Conditioning, Model, Prompt
from vargen.models.edits import Edit
from vargen.models.inputs import ModelInputs, list_images
from vargen.models.layout import Layout
from vargen.models.masks import read_box
from vargen.models.video import NO_PROMPT
from vargen.png import Settings
from vargen.runtime import requests as request
from vargen.runtime.likelihood import token_logprobs
from vargen.runtime.loaded_method import LoadedMethod
from vargen.runtime.outputs import Generated, check_output_type, convert_image
from vargen.runtime.progress import Finished
from vargen.utils.errors import VargenError, few_warnings, quoted, warn
from vargen.utils.limits import MAX_BEST_OF
from vargen.utils.sampling import SAMPLING_KEYS, Sampling, check_number

T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class Arguments(ModelInputs):
    """What may differ from one image to the next; see `VargenPipeline.stream`."""

    seed: Any = None
    generator: Any = None
    num_images_per_prompt: Any = 1
    guidance_scale: Any = None
    temperature: Any = None
    top_k: Any = None
    top_p: Any = None
    guidance_interval: Any = None
    guidance_power: Any = None
    second_guidance_scale: Any = None
    second_temperature: Any = None
    decoder_steps: Any = None
    decoder_guidance_scale: Any = None
    output_type: str = "pil"
    output_logprobs: bool = False


class Call:
    """The images that some arguments ask for. Every mistake in them is found here.

    Attributes:
        count: How many are drawn. Those of one prompt are adjacent, and so are the `best_of`
            candidates for one image.
        samplings: One for each prompt.
        grids: The known tokens: none, or one grid for all, for each prompt or for each image.
        edits: For each grid, the original that its result is pasted into; or none.
        lengths: The longest prompt, for the model and for any drafting model.
    """

    def __init__(self, loaded: LoadedMethod, arguments: Arguments, best_of: int = 1) -> None:
        self.loaded, self.arguments, model = loaded, arguments, loaded.loaded_model.model
        self.best_of = check_number("best_of", best_of, 1, MAX_BEST_OF, whole=True)
        check_output_type(arguments.output_type)
        if arguments.output_logprobs:
            check_has_probabilities(model)
        model.check_inputs(arguments)
        if not isinstance(arguments.keep_original, bool):
            raise VargenError(
                f"keep_original is True or False, not {quoted(arguments.keep_original)}."
            )
        if arguments.mask_mode is not None and arguments.image is None:
            raise VargenError("mask_mode says how to read an image's mask. Pass image, or omit it.")
        prompts: list[Prompt] = [NO_PROMPT]
        if model.reads_prompts:
            embeds, mask = arguments.prompt_embeds, arguments.prompt_attention_mask
            prompts = request.list_prompts(arguments.prompt, embeds, mask, model.examples)
        images = request.count_images(len(prompts), arguments.num_images_per_prompt)
        self.layout: Layout
        self.grids: list[Tensor] = []
        self.edits: Sequence[Edit] = ()
        self.top = 0  # the row of pixels at which a result starts
        if arguments.image_task is None:
            with loaded.loaded_model.computing():
                prepared = model.prepare_inputs(arguments, loaded.loaded_model.device)
            self.grids, self.layout, self.edits = prepared
        several = len(self.grids) not in (0, 1, images) or not model.reads_prompts
        if len(prompts) == 1 and several:
            prompts *= len(self.grids)
            images = request.count_images(len(prompts), arguments.num_images_per_prompt)
        if len(self.grids) not in (0, 1, len(prompts), images):
            raise VargenError(
                f"There are {len(self.grids)} input images for {len(prompts)} prompts. "
                "Give one, or one for each prompt."
            )
        self.count = request.count_images(images, self.best_of)
        changes = {key: getattr(arguments, key) for key in SAMPLING_KEYS}
        self.samplings = request.list_samplings(model, len(prompts), changes)
        negatives = request.list_negatives(arguments.negative_prompt, len(prompts))
        if any(text and not x.guided for text, x in zip(negatives, self.samplings, strict=True)):
            message = "negative_prompt does nothing unless guidance_scale is above 1."
            warn(message, 3)
        self.seeds = request.list_seeds(arguments.seed, arguments.generator, images, self.best_of)
        self.pairs = list(zip(prompts, negatives, strict=True))
        with loaded.loaded_model.computing():
            if arguments.image_task is None:
                models = loaded.models(self.layout)
                self.conditionings = [_condition_all(x, self.pairs, self.layout) for x in models]
            else:
                self._read_image_prompts(arguments.image_task)
        self.lengths = [max(one.length for one in each) for each in self.conditionings]
        if arguments.output_type != "tokens":
            model.fetch_decoder()  # if it is missing, say so before the long part

    def _read_image_prompts(self, task: str) -> None:
        given, model = self.arguments, self.loaded.loaded_model.model
        if given.masked or given.known_tokens is not None or self.loaded.drafter:
            raise VargenError(
                "image_task goes with no mask, known_tokens or second model. Omit it."
            )
        images = [None] if given.image is None else list_images(given.image, "image")
        if len(images) not in (1, len(self.pairs)):
            raise VargenError("With image_task, give one image, or one for each prompt.")
        made = [
            model.image_prompt(*pair, images[i % len(images)], task, given.height, given.width)
            for i, pair in enumerate(self.pairs)
        ]
        self.layout, self.top = made[0].layout, made[0].top
        self.conditionings = [[one.conditioning for one in made]]
        self.grids = [one.known_tokens for one in made if one.known_tokens is not None]

    @property
    def sampling(self) -> Sampling:
        """Settings for a batch that all its images can join."""
        return next((one for one in self.samplings if one.guided), self.samplings[0])

    def _own(self, each: Sequence[T], index: int) -> T:
        return each[index * len(each) // self.count]

    def job(self, index: int) -> Job:
        """What the decoder needs for one of its images."""
        own, *drafting = (self._own(each, index) for each in self.conditionings)
        known = self.layout.to_sequence(self._own(self.grids, index)) if self.grids else None
        draft = drafting[0] if drafting else None
        return Job(own, self.seeds[index], draft, self._own(self.samplings, index), known)

    def text(self, index: int) -> str:
        """An image's prompt in words, for a scorer."""
        prompt = self._own(self.pairs, index)[0]
        return "" if isinstance(prompt, Tensor) else self.loaded.loaded_model.model.describe(prompt)

    def logprobs(self, index: int, tokens: Tensor) -> Tensor:
        """The log-probability of each of an image's tokens; see `token_logprobs`."""
        with self.loaded.loaded_model.computing():
            return token_logprobs(self.loaded.loaded_model, self.layout, self.job(index), tokens)

    def pixels(self, index: int, tokens: Tensor, output_type: str) -> Any:
        """One image as `Generated.image` holds it."""
        if output_type == "tokens":
            return None
        image = self.loaded.pixels(
            tokens, "pil" if self.edits else output_type, self.settings(index)
        )
        if self.edits:
            return convert_image(self._own(self.edits, index).paste(image), output_type)
        if not self.top:
            return image
        if output_type == "pil":
            return image.crop((0, self.top, *image.size))
        return image[self.top :] if output_type == "np" else image[:, self.top :]

    def settings(self, index: int) -> Settings:
        """All that it takes to draw an image again."""
        loaded, given, (text, negative) = self.loaded, self.arguments, self._own(self.pairs, index)
        loaded_model, panels = loaded.loaded_model, 1 if given.image_task is None else 2
        inputs: dict[str, Any] = {"image_task": given.image_task, "mask_mode": given.mask_mode}
        inputs["mask_box"] = None if given.mask_box is None else read_box(given.mask_box)
        inputs["keep_original"] = True if self.edits else None
        inputs |= loaded_model.model.size_of(self.layout)
        inputs["height"] //= panels
        if self.grids:
            codes = self._own(self.grids, index).numpy().astype("<i8").tobytes()
            inputs |= loaded_model.model.describe_inputs(given)
            inputs["input_digest"] = hashlib.sha256(codes).hexdigest()[:16]
        return Settings(
            **loaded.source,
            **vars(self._own(self.samplings, index)),
            **inputs,
            prompt=None if isinstance(text, Tensor) or text == NO_PROMPT else text,
            negative_prompt=negative,
            seed=self.seeds[index],
            method=str(loaded.method.explicit()),
            precision=loaded_model.precision,
            device=loaded_model.device.type,
            backend=loaded_model.backend_name,
            arithmetic=loaded_model.arithmetic,
            vargen_version=__version__,
        )

    def result(self, index: int, done: Finished) -> Generated:
        """One of its images, decoded, with its settings."""
        return Generated(
            done.index,
            self.pixels(index, done.tokens, self.arguments.output_type),
            done.tokens,
            done.settled,
            done.stats,
            self.settings(index),
            self.layout.to_map(done.settled),
            self.logprobs(index, done.tokens) if self.arguments.output_logprobs else None,
        )


def _condition_all(
    model: Model, pairs: Sequence[tuple[Prompt, str | None]], layout: Layout
) -> list[Conditioning]:
    """Check each prompt with its negative; a repeated pair is checked, and warned about, once."""
    with few_warnings():
        checked = {pair: model.condition(*pair, layout) for pair in dict.fromkeys(pairs)}
    return [checked[pair] for pair in pairs]
