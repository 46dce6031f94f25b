"""The public object: prompts in, images out."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor

from vargen.acceleration import Method
from vargen.checkpoints.access import Access
from vargen.checkpoints.lora import NO_ADAPTER, Adapter, read_adapter
from vargen.engine.backends.choice import device_for
from vargen.engine.graphs import Execution
from vargen.engine.loaded_model import LoadedModel, check_fits, choose_precision
from vargen.models.adapters import adapted
from vargen.models.base import Model
from vargen.models.conditioning.class_names import read_class_names
from vargen.models.inputs import ModelInputs
from vargen.models.loading import load_model
from vargen.png import Settings
from vargen.runtime import requests as request
from vargen.runtime.best_of import Scorer
from vargen.runtime.call import Arguments, Call
from vargen.runtime.dtypes import name_precision
from vargen.runtime.loaded_method import LoadedMethod
from vargen.runtime.outputs import (
    Generated,
    Output,
    check_output_type,
    convert_pixels,
    stack_images,
)
from vargen.runtime.progress import Progress
from vargen.runtime.stepping import IdleSteppers
from vargen.runtime.streaming import stream_call
from vargen.utils.arithmetic import FIRST, LATEST
from vargen.utils.devices import free_memory
from vargen.utils.errors import VargenError, VargenWarning
from vargen.utils.files import user_path
from vargen.utils.sampling import check_number
from vargen.utils.torch_settings import own_settings

WARM_UP_STEPS = 4
StepCallback = Callable[["VargenPipeline", int, int, dict[str, Any]], object]


def _read_lora(
    lora: str | Path | None, scale: float | None, access: Access
) -> Adapter | Literal[False] | None:
    """It is read first, so that a mistake in it shows before the model's download."""
    if lora is None and scale is not None:
        raise VargenError("lora_scale is the strength of an adapter. Give lora too, or omit it.")
    if lora is None or lora == NO_ADAPTER:
        return None if lora is None else False
    return read_adapter(lora, 1.0 if scale is None else scale, None, replace(access, revision=None))


class VargenPipeline:
    """A model on a device. Threads may share a pipeline.

    Attributes:
        source: The model's name and the options that opened it, as pictures record them.
        asked_device: `auto`, which follows a change of precision, or the device that was named.
    """

    def __init__(
        self,
        model: Model,
        device: str | torch.device = "auto",
        precision: str = "auto",
        *,
        backend: str = "auto",
        compile: bool = False,
        cuda_graphs: bool = True,
        arithmetic: int = LATEST,
    ) -> None:
        if not isinstance(model, Model):
            raise VargenError(
                f"VargenPipeline takes one of vargen's models, not a {type(model).__name__}. Use "
                "VargenPipeline.from_transformers for a language model, or from_pretrained for "
                "an alias, a folder or a file."
            )
        self.model = model
        self._compile, self._cuda_graphs = compile, cuda_graphs
        self._place(device_for(device, precision, backend, model), precision, backend, arithmetic)
        self.asked_device = "auto" if device == "auto" else self.device
        self._asked_precision = precision
        self.source: dict[str, Any] = {"model": model.name, **(model.opened_with or {})}

    @classmethod
    def from_pretrained(
        cls,
        source: str | Path = "mini",
        *,
        device: str | torch.device = "auto",
        precision: str = "auto",
        backend: str = "auto",
        compile: bool = False,
        cuda_graphs: bool = True,
        arithmetic: int = LATEST,
        size: int | None = None,
        heads: int | None = None,
        tokenizer: str | Path | None = None,
        text_encoder: str | Path | None = None,
        ema: bool | None = None,
        classes: str | Path | Sequence[str] | None = None,
        lora: str | Path | None = None,
        lora_scale: float | None = None,
        dtype: torch.dtype | str | None = None,
        torch_dtype: torch.dtype | str | None = None,
        revision: str | None = None,
        cache_dir: str | Path | None = None,
        token: str | bool | None = None,
        local_files_only: bool = False,
        **unknown: Any,
    ) -> VargenPipeline:
        """Open an alias, a hub id, a folder or a checkpoint file; see `load_model`.

        Args:
            precision: `auto`, `fp32`, `bf16`, `fp16`, `int8` or `int4`.
            backend: `auto`, `torch`, `triton` (NVIDIA GPUs) or `c` (the CPU kernel).
            compile: Fuse each step's small operations with `torch.compile`. Slow to start.
            cuda_graphs: On CUDA, replay each step as a graph. False runs it eagerly.
            arithmetic: To draw a stored picture again, the one that its settings name.
            lora, lora_scale: See `load_lora_weights`. `none` passes over an adapter that lies
                beside the weights.
            dtype, torch_dtype: The precision, as transformers and diffusers name it.
            revision to local_files_only: How the hub is asked, as in those libraries.
        """
        request.refuse_unknown(unknown, sorted(locals().keys() - {"cls", "unknown"}), "Loading")
        if isinstance(source, torch.nn.Module):
            raise VargenError("from_pretrained takes a name. For a model, use from_transformers.")
        precision = name_precision(precision, dtype, torch_dtype) or "auto"
        likely = device_for(device, precision, backend)  # only a small model may go elsewhere
        resolved = choose_precision(precision, likely, backend)
        access = Access(revision, cache_dir, token, local_files_only)
        adapter = _read_lora(lora, lora_scale, access)
        model = load_model(
            source,
            size=size,
            heads=heads,
            tokenizer=tokenizer,
            text_encoder=text_encoder,
            ema=ema,
            classes=classes,
            access=access,
            check=lambda core: check_fits(str(source), core, likely, resolved),
            adapter=adapter,
        )
        running: dict[str, Any] = {"compile": compile, "cuda_graphs": cuda_graphs}
        return cls(model, device, precision, backend=backend, arithmetic=arithmetic, **running)

    @classmethod
    def from_transformers(
        cls,
        lm: Any,
        *,
        grid: Sequence[int] | None = None,
        codes: Sequence[int] | None = None,
        prompt: Callable[[Any], Any] | str | Sequence[str | int] | None = None,
        unconditional: Callable[[Any], Any] | str | Sequence[str | int] | None = None,
        end_of_line: int | str | None = None,
        class_ids: Sequence[int] | None = None,
        classes: str | Path | Sequence[str] | None = None,
        tokenizer: Any = None,
        unit_range: bool | None = None,
        text_tokenizer: Any = None,
        sampling: Mapping[str, float] | None = None,
        ignore_config: Sequence[str] | None = None,
        device: str | torch.device = "auto",
        precision: str = "auto",
        backend: str = "auto",
        compile: bool = False,
        cuda_graphs: bool = True,
        arithmetic: int = LATEST,
        lora: str | Path | None = None,
        lora_scale: float | None = None,
        dtype: torch.dtype | str | None = None,
        torch_dtype: torch.dtype | str | None = None,
        revision: str | None = None,
        cache_dir: str | Path | None = None,
        token: str | bool | None = None,
        local_files_only: bool = False,
        **unknown: Any,
    ) -> VargenPipeline:
        """Run a language model over image codes, once its logits are found to be transformers'.

        Args:
            lm: A Llama, Mistral, Qwen2, Qwen3 or GPT-2 with its head, or its folder or hub id.
                A vargen.json there supplies the arguments that are left out.
            grid: Rows and columns of codes.
            codes: The ids of the image codes, in the codebook's order.
            prompt: All that is read before the image: a function from a prompt to token ids, or
                a template of text and ids with `{prompt}` or `{class}` in it.
            unconditional: The same for guidance. Without it there is none.
            end_of_line: A token that is forced between rows.
            class_ids, classes: For a model of classes, the token id and the name of each.
            tokenizer: A diffusers `VQModel`, a tokenizer's path or hub id, or an object with
                `decode`. Without one, only `output_type="tokens"` works.
            unit_range: Whether its pixels run from 0 to 1, and not from -1 to 1.
            text_tokenizer: For a template's text. By default, the tokenizer.json of `lm`'s folder.
            sampling: Defaults for a call, such as `{"guidance_scale": 3}`.
            ignore_config: Settings in `lm`'s configuration that do not change its logits.
            device to local_files_only: See `from_pretrained`.
        """
        given = dict(locals())
        request.refuse_unknown(unknown, sorted(given.keys() - {"cls", "unknown"}), "Loading")
        from vargen.models.causal_lm.description import KEYS
        from vargen.models.causal_lm.opening import open_causal_lm

        precision = name_precision(precision, dtype, torch_dtype) or "auto"
        likely = device_for(device, precision, backend)
        resolved = choose_precision(precision, likely, backend)
        access = Access(revision, cache_dir, token, local_files_only)
        adapter = _read_lora(lora, lora_scale, access)
        given["class_names"] = None if classes is None else read_class_names(classes)
        model: Model = open_causal_lm(
            lm,
            {key: given[key] for key in KEYS},
            access,
            lambda core: check_fits(str(lm), core, likely, resolved),
            adapter_stated=adapter is not None,
        )
        model = adapted(model, adapter) if adapter else model
        running: dict[str, Any] = {"compile": compile, "cuda_graphs": cuda_graphs}
        return cls(model, device, precision, backend=backend, arithmetic=arithmetic, **running)

    def save_pretrained(self, folder: str | Path, *, overwrite: bool = False) -> None:
        """Write vargen.json for a model from `from_transformers`, and what else the folder lacks.

        Args:
            overwrite: Replace a vargen.json or a tokenizer that differs. Weights never are.
        """
        from vargen.models.causal_lm.saving import save_causal_lm

        with own_settings():
            save_causal_lm(self.model, user_path(folder), overwrite)

    @property
    def device(self) -> torch.device:
        return self.loaded_model.device

    @property
    def precision(self) -> str:
        """The precision in use; never `auto`."""
        return self.loaded_model.precision

    @property
    def backend(self) -> str:
        """The back end in use; never `auto`."""
        return self.loaded_model.backend_name

    def to(
        self,
        device: str | torch.device | torch.dtype | None = None,
        precision: str | torch.dtype | None = None,
        *,
        backend: str | None = None,
        dtype: torch.dtype | None = None,
        arithmetic: int | None = None,
    ) -> VargenPipeline:
        """Change the device, precision, back end or arithmetic. The weights are then read again."""
        if isinstance(device, torch.dtype):
            device, precision = None, name_precision(precision, device)
        precision = name_precision(precision, dtype)
        asked = precision or self._asked_precision
        backend = backend or self.loaded_model.asked_backend
        device = self.asked_device if device is None else device
        chosen = device_for(device, asked, backend, self.model)
        wanted = (chosen, choose_precision(asked, chosen, backend, self.model), backend)
        held = (self.device, self.precision, self.loaded_model.asked_backend)
        if wanted != held or arithmetic not in (None, self.loaded_model.arithmetic):
            self._place(*wanted, arithmetic)
        self.asked_device = "auto" if device == "auto" else self.device
        self._asked_precision = asked
        return self

    def load_lora_weights(
        self,
        source: str | Path,
        scale: float = 1.0,
        *,
        weight_name: str | None = None,
        **hub: Any,
    ) -> None:
        """Merge a PEFT adapter into the weights, before they are quantised, in place of any other.

        Args:
            source: PEFT's folder or hub id, or a weights file in it; so is `weight_name`.
            hub: `revision`, `cache_dir`, `token` or `local_files_only`; by default the model's.
        """
        request.refuse_unknown(hub, list(vars(self.model.access)), "load_lora_weights")
        adapter = read_adapter(source, scale, weight_name, replace(self.model.access, **hub))
        before = self.source.get("lora")
        self._adapt(adapter)
        if before not in (None, adapter.source):
            message = f"{adapter.source} replaces the adapter {before}: they do not add up."
            warnings.warn(message, VargenWarning, stacklevel=2)

    def unload_lora_weights(self) -> None:
        """Return to the model's own weights."""
        if self.source.get("lora"):
            self._adapt(None)

    def _adapt(self, adapter: Adapter | None) -> None:
        self.model = adapted(self.model, adapter)
        self.source = self.source | (self.model.opened_with or {})
        self._place(self.device, self.precision, self.loaded_model.asked_backend)

    def release(self) -> None:
        """Free the cache and graphs that the last call left for the next. The weights stay."""
        self._idle.clear()
        free_memory(self.device)

    def __call__(self, prompt: Any = None, **options: Any) -> Output:
        """Draw images and return them in order. The arguments are those of `stream`."""
        return Output.collect(list(self.stream(prompt, **options)))

    def stream(
        self,
        prompt: str | int | Sequence[str | int] | None = None,
        *,
        method: str | Method | None = None,
        seed: int | Sequence[int] | None = None,
        num_images_per_prompt: int = 1,
        negative_prompt: str | Sequence[str | None] | None = None,
        guidance_scale: float | Sequence[float | None] | None = None,
        temperature: float | Sequence[float | None] | None = None,
        top_k: int | Sequence[int | None] | None = None,
        top_p: float | Sequence[float | None] | None = None,
        guidance_interval: int | None = None,
        guidance_power: float | None = None,
        second_guidance_scale: float | None = None,
        second_temperature: float | None = None,
        decoder_steps: int | None = None,
        decoder_guidance_scale: float | None = None,
        height: int | None = None,
        width: int | None = None,
        prompt_embeds: Tensor | None = None,
        prompt_attention_mask: Tensor | None = None,
        generator: torch.Generator | Sequence[torch.Generator] | None = None,
        image: Any = None,
        mask_image: Any = None,
        mask_mode: str | None = None,
        mask_box: Sequence[int] | str | None = None,
        keep_original: bool = True,
        image_task: str | None = None,
        known_tokens: Tensor | None = None,
        video: Any = None,
        num_frames: int | None = None,
        num_input_frames: int | None = None,
        best_of: int = 1,
        scorer: str | Scorer | None = None,
        batch_size: int | None = None,
        output_type: str = "pil",
        output_logprobs: bool = False,
        callback_on_step_end: StepCallback | None = None,
        on_progress: Callable[[Progress], object] | None = None,
        **unknown: Any,
    ) -> Iterator[Generated]:
        """Check everything now, then yield each image as it finishes, which may be out of order.

        Args:
            prompt: Text, a class name or id, or a list of them.
            method: `NAME` or `NAME:key=value,key=value`; `vargen methods` lists them. The default
                is `exact` wherever it suits the model.
            seed: Image i uses `seed + i`, or the i-th of a list. By default one is drawn.
            guidance_scale to second_temperature: See `Sampling`. The defaults are the model's.
                Each may be a list, with a value for each prompt.
            decoder_steps, decoder_guidance_scale: Likewise, for GLM-Image's diffusion decoder.
            prompt_embeds: A text encoder's output, [prompts, tokens, features], in place of text.
            generator: Supplies the seed, as in diffusers.
            image, mask_image: Redraw the part of an image where the mask is white. A raster model
                sees only what lies above and to the left of it.
            mask_mode: For a mask with transparency: redraw its `strokes`, or its `holes`.
            mask_box: In place of a mask: left, top, right and bottom, in the image's pixels.
            keep_original: Paste the redrawn part into the image, at the image's own size. False
                returns the decoder's pixels for the image's centre, at the model's size.
            image_task: Lumina-mGPT 2.0's image-to-image prompt: `depth`, `canny`, or a subject.
            known_tokens: Tokens to keep, and -1 where to draw; int64 [rows, columns], or a stack.
            video: For a video model, which takes no prompt: what to continue, in place of `image`
                or of `known_tokens` [frames, rows, columns]. A file or frames, or several.
            num_frames, num_input_frames: The clip's length, and how many of those are the video's.
            best_of: Draw that many consecutive seeds for each image, and keep the best.
            scorer: `likelihood` (the default), `clip`, `hps-v2`, or a function from a list of
                images and a list of their prompts to a number for each.
            output_logprobs: Also return each token's log-probability, at the cost of one pass.
            batch_size: Images in flight. Only the torch back end's rounding lets it change them.
            output_type: `pil`, `np`, `pt`, or `tokens` to skip the pixels.
            callback_on_step_end: Gets (pipeline, step, step, state) as in diffusers. The state has
                `indices`, `tokens` and `settled` of the images in flight. Raise to stop.
            on_progress: A cheaper callback after each step; its `images_done` never stalls a GPU.
        """
        given = locals()
        request.refuse_unknown(
            unknown, [key for key in given if key not in ("self", "unknown")], "The call"
        )
        arguments = Arguments(**{field.name: given[field.name] for field in fields(Arguments)})
        call = Call(self.load_method(method), arguments, best_of)

        def on_step(progress: Progress) -> None:
            if on_progress:
                on_progress(progress)
            if callback_on_step_end:
                self._call_back(callback_on_step_end, progress)

        watched = on_progress or callback_on_step_end
        return stream_call(call, batch_size, on_step if watched else None, scorer)

    def load_method(self, method: str | Method | None = None) -> LoadedMethod:
        """This model under a method, with any drafter loaded; what a `Scheduler` builds on."""
        with self.loaded_model.computing():
            return LoadedMethod(self.loaded_model, method, self.source, self._pixels, self._idle)

    def warm_up(self, prompt: Any = None, **options: Any) -> None:
        """Load all that is loaded lazily and take some steps, so that the next call times true.

        Where steps are recorded or compiled it draws whole images, so as to meet every shape.
        """

        def stop(progress: Progress) -> None:
            if progress.step >= WARM_UP_STEPS and self.loaded_model.execution.is_eager:
                raise InterruptedError

        with suppress(InterruptedError):
            self(prompt, on_progress=stop, **options)

    def encode(
        self,
        image: Any = None,
        height: int | None = None,
        width: int | None = None,
        *,
        video: Any = None,
        num_input_frames: int | None = None,
    ) -> Tensor:
        """The tokens of one image or several, each scaled to cover the size and cropped to it.

        Args:
            image: A PIL image, a path, a file's bytes, an array as `decode` returns, or a list.
            video, num_input_frames: For a video model, as in a call.

        Returns:
            int64 [images, rows, columns], or [clips, frames, rows, columns].
        """
        given = ModelInputs(
            image=image, height=height, width=width, video=video, num_input_frames=num_input_frames
        )
        with self.loaded_model.computing():
            return self.model.encode_inputs(given, self.device)

    def decode(
        self, tokens: Tensor, output_type: str = "pil", settings: Sequence[Settings] | None = None
    ) -> Any:
        """Pixels for int64 `tokens` [images, rows, columns], or [images, tokens] for several grids.

        Args:
            settings: Each image's, as a call returns them. Only GLM-Image's decoder needs them.

        Returns:
            PIL images, or floats in [0, 1]: [images, H, W, 3] (`np`) or [images, 3, H, W] (`pt`).
            Clips have an axis of frames after the first, as their tokens do.
        """
        check_output_type(output_type, ("pil", "np", "pt"))
        tokens = self.model.check_tokens(torch.as_tensor(tokens, device="cpu"))
        each: Any = [None] * len(tokens) if settings is None else settings
        if not isinstance(each, Sequence) or len(each) != len(tokens):
            raise VargenError(f"settings must be a list with one for each of {len(tokens)} images.")
        pairs = zip(tokens, each, strict=True)
        return stack_images([self._pixels(grid, output_type, own) for grid, own in pairs])

    def _place(
        self, device: torch.device, precision: str, backend: str, arithmetic: int | None = None
    ) -> None:
        arithmetic = self.loaded_model.arithmetic if arithmetic is None else arithmetic
        arithmetic = check_number("arithmetic", arithmetic, FIRST, LATEST, whole=True)
        self.loaded_model: LoadedModel = LoadedModel(
            self.model, device, precision, backend, arithmetic
        )
        self.loaded_model.execution = Execution.choose(device, self._compile, self._cuda_graphs)
        self._idle = IdleSteppers()  # here, as on the loaded model it would form a reference cycle

    def _pixels(self, grid: Tensor, output_type: str, settings: Settings | None) -> Any:
        """One image at a time: memory stays flat, and pixels do not depend on the batch."""
        with torch.no_grad(), self.loaded_model.computing():
            pixels = self.model.decode(grid, self.device, settings)
        return convert_pixels(pixels, output_type, self.model.truncates_pixels)

    def _call_back(self, callback: StepCallback, progress: Progress) -> None:
        state = {key: getattr(progress, key) for key in ("indices", "tokens", "settled")}
        returned = callback(self, progress.step, progress.step, state)
        for seen in (state, returned if isinstance(returned, dict) else {}):
            if "tokens" in seen and not torch.as_tensor(seen["tokens"]).cpu().equal(
                progress.tokens.cpu()
            ):
                raise VargenError(
                    "callback_on_step_end changed the tokens, which the model has read already. "
                    "Pass known_tokens to fix some of them."
                )

    @property
    def _interrupt(self) -> bool:
        """diffusers' flag for ending a call early."""
        return False

    @_interrupt.setter
    def _interrupt(self, wanted: bool) -> None:
        if wanted:
            raise VargenError(
                "_interrupt would return half-drawn images, and stop other threads' calls too. "
                "Raise an exception in the callback to stop, or use Scheduler.abort."
            )
