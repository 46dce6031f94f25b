"""GLM-Image's decoder: diffusers' own pipeline, without its raster model."""

from __future__ import annotations

import threading
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from vargen.checkpoints.sources import Folder
from vargen.png import Settings
from vargen.utils.devices import free_memory, is_out_of_memory
from vargen.utils.errors import VargenError
from vargen.utils.lazy import lazy

_WEIGHTS = {"transformer": "diffusion_pytorch_model", "vae": "diffusion_pytorch_model"}
_WEIGHTS |= {"text_encoder": "model"}
_FILES = {"scheduler": "scheduler_config.json", "tokenizer": "tokenizer_config.json"}
# The pipeline's ways onto a card, from the fastest to the leanest. All give the same pixels.
PLACEMENTS = ("to", "enable_model_cpu_offload", "enable_sequential_cpu_offload")


class DiffusionDecoder:
    """Loaded for the first picture, and offloaded further whenever a card runs out of memory."""

    def __init__(self, folder: Folder) -> None:
        self._folder, self._lock = folder, threading.Lock()  # its scheduler has state
        self._pipeline: Any = None
        self._home: object = None
        self._placement = 0

    @lazy
    def parts(self) -> dict[str, Path]:
        """The folder of each component, with all its files fetched."""
        small = {name: self._folder.file(f"{name}/{file}").parent for name, file in _FILES.items()}
        return small | {name: self._folder.component(name, stem) for name, stem in _WEIGHTS.items()}

    def decode(self, codes: Tensor, settings: Settings, device: torch.device) -> Tensor:
        """The fine grid, int64 [rows, columns] -> float32 [3, height, width] in [-1, 1]."""
        dtype = torch.float32 if settings.precision == "fp32" else torch.bfloat16
        with self._lock:
            if self._home != (device, dtype):
                self._pipeline, self._home, self._placement = None, (device, dtype), 0
            while True:
                try:
                    self._pipeline = self._pipeline or self._load(device, dtype)
                    return self._paint(codes.to(device), settings)
                except RuntimeError as error:
                    leanest = device.type == "cpu" or self._placement == len(PLACEMENTS) - 1
                    if leanest or not is_out_of_memory(error):
                        raise
                self._pipeline, self._placement = None, self._placement + 1
                free_memory(device)

    def _paint(self, codes: Tensor, settings: Settings) -> Tensor:
        (pixels,) = self._pipeline(
            prompt=settings.prompt,
            prior_token_ids=codes.repeat_interleave(2, 0).repeat_interleave(2, 1).view(1, -1),
            height=settings.height,
            width=settings.width,
            num_inference_steps=settings.decoder_steps,
            guidance_scale=settings.decoder_guidance_scale,
            generator=torch.Generator().manual_seed(settings.seed),  # the same noise on any device
            output_type="pt",
        ).images
        return pixels.float() * 2 - 1

    def _load(self, device: torch.device, dtype: torch.dtype) -> Any:
        """The classes are named here, as a model_index.json may name remote code."""
        import diffusers
        import transformers

        parts = self.parts
        pipeline = diffusers.GlmImagePipeline(
            transformer=_strictly(
                diffusers.GlmImageTransformer2DModel, parts["transformer"], torch_dtype=dtype
            ),
            vae=_strictly(diffusers.AutoencoderKL, parts["vae"], torch_dtype=dtype),
            text_encoder=_strictly(transformers.T5EncoderModel, parts["text_encoder"], dtype=dtype),
            tokenizer=transformers.ByT5Tokenizer.from_pretrained(parts["tokenizer"]),
            scheduler=diffusers.FlowMatchEulerDiscreteScheduler.from_pretrained(parts["scheduler"]),
            vision_language_encoder=None,
            processor=None,
        )
        pipeline.set_progress_bar_config(disable=True)
        getattr(pipeline, PLACEMENTS[self._placement])(device=device)
        return pipeline


def _strictly(kind: Any, folder: Path, **options: Any) -> Any:
    """Both libraries would only warn of a tensor that is missing."""
    fix = "Download it again."
    try:
        network, found = kind.from_pretrained(
            folder, use_safetensors=True, output_loading_info=True, **options
        )
    except (OSError, ValueError) as error:
        raise VargenError(f"Cannot read {folder}: {' '.join(str(error).split())} {fix}") from error
    for fault in ("missing", "unexpected"):
        if keys := sorted(found[f"{fault}_keys"]):
            raise VargenError(f"{folder} has {fault} tensors, such as {keys[0]}. {fix}")
    return network
