"""Models that continue a clip. To the engine they are raster models with an empty prompt."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from vargen.models.base import Conditioning, Model, Prefix, Prompt
from vargen.models.inputs import ModelInputs, Prepared, stacked_tokens
from vargen.models.layout import UNKNOWN, Layout
from vargen.models.video_inputs import encode_clips
from vargen.tokenizers.base import ImageTokenizer, VideoTokenizer
from vargen.utils.errors import VargenError
from vargen.utils.limits import MAX_CLIP_FRAMES, MAX_CLIP_SIDE, MAX_CLIP_TOKENS
from vargen.utils.sampling import check_number

NO_PROMPT = ""


@dataclass(frozen=True)
class VideoLayout(Layout):
    """Frames of tokens, each below the last in one tall raster: `rows` counts those of them all."""

    frames: int = 1

    @staticmethod
    def of(frames: int, rows: int, columns: int) -> VideoLayout:
        """The layout of that `shape`."""
        if frames * rows * columns > MAX_CLIP_TOKENS:
            raise VargenError(
                f"A clip of {frames} x {rows} x {columns} tokens is over the limit of "
                f"{MAX_CLIP_TOKENS:,}. Make it smaller or shorter."
            )
        return VideoLayout(frames * rows, columns, frames=frames)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.frames, self.rows // self.frames, self.columns

    def cell_positions(self) -> Tensor:
        return torch.arange(self.length, device="cpu").view(self.shape)

    def to_sequence(self, grid: Tensor) -> Tensor:
        return grid.flatten(-3)

    def to_map(self, values: Tensor) -> Tensor:
        return values.flatten(-3, -2)


class VideoModel(Model):
    """It reads no text and has no start token, so a clip's first token is always given.

    Attributes:
        frames: Frames of tokens in its default clip.
        frame_scale: Frames of pixels in each frame of tokens but the first, which has one.
        input_frames: The frames of a video that it continues from, by default.
    """

    frames: int
    frame_scale: int
    input_frames: int
    examples = (NO_PROMPT,)
    reads_prompts = False
    several_sizes = True
    unused_settings = ("guidance_scale", "guidance_interval")

    def condition(self, prompt: Prompt, negative: str | None, layout: Layout) -> Conditioning:
        if not isinstance(prompt, str) or prompt != NO_PROMPT or negative:
            raise VargenError(
                f"{self.name} reads no prompt or negative prompt. Give it only an image or a video "
                "to continue (--image, --video)."
            )
        nothing = Prefix(torch.zeros(0, self.core.width), torch.zeros(0, dtype=torch.int64), 0)
        return Conditioning(0, lambda: (nothing, nothing))

    def check_inputs(self, given: ModelInputs) -> None:
        for prompt in (given.prompt, given.prompt_embeds, given.negative_prompt, given.image_task):
            self.condition(NO_PROMPT if prompt is None else prompt, None, self.layout())

    def prepare_inputs(self, given: ModelInputs, device: torch.device) -> Prepared:
        if sum(x is not None for x in (given.image, given.video, given.known_tokens)) != 1:
            raise VargenError(
                f"{self.name} continues a clip. Give one of image (--image), video (--video) and "
                "known_tokens."
            )
        if given.masked:
            raise VargenError(f"{self.name} takes no mask. Omit it, or put -1 in known_tokens.")
        count = self._given_frames(given)
        if given.known_tokens is not None:
            grids, layout = self._known_clips(given)
            self.check_size(layout)
            return Prepared(list(grids), layout)
        layout = self.layout(given.height, given.width, given.num_frames)
        missing = layout.frames - self.token_frames("num_input_frames", count)
        if missing < 1:
            raise VargenError(
                f"The clip has {self.size_of(layout)['num_frames']} frames, and {count} are given, "
                "so none is left to draw. Raise num_frames, which counts the given ones too."
            )
        self.check_size(layout)
        starts = encode_clips(self, device, given.image, given.video, count, layout)
        return Prepared(list(F.pad(starts, (0, 0, 0, 0, 0, missing), value=UNKNOWN)), layout)

    def encode_inputs(self, given: ModelInputs, device: torch.device) -> Tensor:
        if (given.image is None) == (given.video is None):
            raise VargenError("Pass either image or video, but not both.")
        count = self._given_frames(given)
        layout = self.layout(given.height, given.width, count)
        return encode_clips(self, device, given.image, given.video, count, layout)

    def describe_inputs(self, given: ModelInputs) -> dict[str, Any]:
        if given.video is None:
            return super().describe_inputs(given)
        return {"input": "video", "num_input_frames": self._given_frames(given)}

    def layout(
        self, height: int | None = None, width: int | None = None, num_frames: int | None = None
    ) -> VideoLayout:
        rows, columns = (
            own if pixels is None else self._cells(name, pixels)
            for name, pixels, own in zip(
                ("height", "width"), (height, width), self.grid, strict=True
            )
        )
        frames = self.frames if num_frames is None else self.token_frames("num_frames", num_frames)
        return VideoLayout.of(frames, rows, columns)

    def size_of(self, layout: Layout) -> dict[str, int]:
        frames, rows, columns = layout.shape
        sides = {"height": rows * self.scale, "width": columns * self.scale}
        return sides | {"num_frames": 1 + (frames - 1) * self.frame_scale}

    def token_frames(self, name: str, count: int) -> int:
        """The frames of tokens in so many of pixels. `name` is the argument that said so."""
        count, unit = check_number(name, count, 1, MAX_CLIP_FRAMES, whole=True), self.frame_scale
        whole, spare = divmod(count - 1, unit)
        if spare:
            raise VargenError(
                f"{name} must be 1 more than a multiple of {unit}, such as {count - spare} or "
                f"{count - spare + unit}, not {count}."
            )
        return 1 + whole

    def check_size(self, layout: Layout) -> None:
        """Warn of a clip unlike those that it was trained on."""

    def adopt(self, tokenizer: ImageTokenizer, source: str) -> ImageTokenizer:
        if not isinstance(tokenizer, VideoTokenizer):
            raise VargenError(f"{self.name} needs a video tokenizer, and {source} is not one.")
        return tokenizer

    def _cells(self, name: str, pixels: int) -> int:
        pixels = check_number(name, pixels, self.scale, MAX_CLIP_SIDE, whole=True)
        if spare := pixels % self.scale:
            raise VargenError(
                f"{name} must be a multiple of {self.scale}, not {pixels}. Use {pixels - spare}."
            )
        return pixels // self.scale

    def _given_frames(self, given: ModelInputs) -> int:
        """How many frames of pixels a clip starts from."""
        asked = given.num_input_frames
        if given.video is None and asked is not None:
            raise VargenError("num_input_frames says how much of a video is used. Omit it.")
        count = 1 if given.video is None else self.input_frames if asked is None else asked
        self.token_frames("num_input_frames", count)
        return int(count)

    def _known_clips(self, given: ModelInputs) -> tuple[Tensor, VideoLayout]:
        grids = stacked_tokens(self, given.known_tokens)
        layout = VideoLayout.of(*grids.shape[1:])
        for key, own in self.size_of(layout).items():
            if getattr(given, key) not in (None, own):
                raise VargenError(
                    f"known_tokens of {list(layout.shape)} make a clip with {key}={own}, not "
                    f"{getattr(given, key)}. Give the whole grid, with -1 where tokens are to be "
                    "drawn."
                )
        if (grids[:, 0, 0, 0] == UNKNOWN).any():
            raise VargenError(
                f"{self.name} has no start token, so it cannot draw a clip's first token. Give "
                "at least the first frame in known_tokens."
            )
        return grids, layout
