"""What a model family gives the engine: weights, conditioning, positions and defaults."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vargen.checkpoints.access import DEFAULT_ACCESS, Access
from vargen.data.images import ImageSource, read_image
from vargen.models.inputs import (
    ModelInputs,
    Prepared,
    encode_image,
    known_grids,
    list_images,
    masked_grids,
)
from vargen.models.layout import Layout
from vargen.models.transformer.core import CoreConfig
from vargen.models.transformer.rotary import no_rotations
from vargen.png import Settings
from vargen.tokenizers.base import ImageTokenizer
from vargen.utils.errors import VargenError
from vargen.utils.lazy import lazy
from vargen.utils.limits import MAX_SCALE
from vargen.utils.sampling import SAMPLING_KEYS, Sampling
from vargen.utils.torch_settings import own_settings

# Text, a class name or id, or a text encoder's output without its padding, [tokens, features].
Prompt = str | int | Tensor
# How a model is asked about a cell. In `raster` each input predicts the next position; for the
# others see `kinds`.
Kind = Literal["raster", "queries", "split", "scales", "continuous"]


@dataclass(frozen=True)
class Prefix:
    """What one guidance branch reads before the image. Its last slot predicts position 0.

    Attributes:
        embeddings: float32 [tokens, width].
        rotations: Each slot's row in the model's rotation table, int64 [tokens].
        image_rotation: The row of the image's position 0; position p has this plus p.
        vectors: Added to the input at each position, float32 [positions, width]; see
            `Model.prompts_every_position`.
        condition: What modulates the core in this branch, float32 [width].
        ids: Its words, if the model reads them itself.
    """

    embeddings: Tensor
    rotations: Tensor
    image_rotation: int
    vectors: Tensor | None = None
    condition: Tensor | None = None
    ids: Sequence[int] | None = None


@dataclass(frozen=True)
class Conditioning:
    """A prompt that has been checked, and whose costly encoding waits until it is needed.

    Attributes:
        length: Tokens in the longer of the two prefixes.
        encode: Returns the conditional and the unconditional prefix. The result must depend on
            this prompt alone, never on others in the same call.
    """

    length: int
    encode: Callable[[], tuple[Prefix, Prefix]]


@dataclass(frozen=True)
class ImagePrompt:
    """A picture of two panels, in which the upper one guides the lower.

    Attributes:
        layout: Of the whole picture.
        known_tokens: The input's codes, and -1 where the model draws; int64 [rows, columns]. None
            if it draws both panels.
        top: The row of pixels at which the result starts, once the whole grid is decoded.
    """

    layout: Layout
    conditioning: Conditioning
    known_tokens: Tensor | None
    top: int


class Embedder(nn.Module):
    """Turns fed tokens into the core's inputs. A family with other inputs overrides `forward`."""

    codes: Tensor
    learned_positions: Tensor | None
    end_of_line: Tensor | None

    def __init__(
        self,
        layout: Layout,
        codes: Tensor,
        learned_positions: Tensor | None = None,
        end_of_line: Tensor | None = None,
    ) -> None:
        """Tables, in any float dtype: [codes, width], [positions, width] and [width]."""
        super().__init__()
        self.layout = layout
        self.register_buffer("codes", codes)
        self.register_buffer("learned_positions", learned_positions)
        self.register_buffer("end_of_line", end_of_line)

    @property
    def is_table(self) -> bool:
        """Whether it only looks tokens up in its tables, as a kernel can do in its place."""
        hooked = self._forward_pre_hooks or self._forward_hooks  # which a kernel would skip
        return type(self).forward is Embedder.forward and not hooked

    def forward(self, tokens: Tensor, positions: Tensor) -> Tensor:
        """Both int64 [images, inputs] -> float32 [images, inputs, width]."""
        x = F.embedding(tokens, self.codes).float()
        if self.end_of_line is not None:
            x = torch.where(self.layout.is_forced(positions)[..., None], self.end_of_line, x)
        if self.learned_positions is not None:
            x = x + F.embedding(positions, self.learned_positions)
        return x


class Stack(ABC):
    """A core and the way to its weights. It holds none of them: a back end reads those once.

    Attributes:
        name: What messages call it.
        weight_files: The files that the weights come from; they key the int8 cache.
        weights_key: What else decides its weights, such as the rows that its head takes.
    """

    name: str
    core: CoreConfig
    weight_files: Sequence[Path] = ()
    weights_key: tuple[object, ...] = ()

    @abstractmethod
    def core_weights(self) -> Iterator[tuple[str, Tensor]]:
        """Each weight of `core.shapes()`, on the CPU, read one at a time to spare memory."""


class Model(Stack):
    """One checkpoint of one family. It is a raster model, unless it has one of the `kinds`.

    Attributes:
        kind: Decides which methods suit it.
        defaults: The sampling settings that its authors recommend.
        examples: Prompts or class names that it draws well.
        grid: Rows and columns of cells at its default size.
        scale: Pixels along the side of a cell.
        gpu_precision: What `auto` means on a GPU; by default, what its authors sample at.
        truncates_pixels: Whether its authors truncate to bytes; otherwise they round.
        prompts_every_position: Whether its prefixes have `vectors`.
        unused_settings: Fields of `Sampling` that mean nothing to it, and may not be changed.
        several_sizes: Whether `layout` takes other sizes than that of `grid`.
        reads_prompts: If not, each image or video that it is given stands for a prompt.
        keeps_tokens: Whether it can draw around given tokens, and so redraw a part of an image.
        decodes_tokens_alone: If not, `decode` needs the settings, and is too slow for previews.
        has_probabilities: Whether those of its tokens are known.
        second_settings: The `second_` fields of `Sampling` that it reads.
        tokenizer_design: If set, a tokenizer must have this `design` or none, and fit exactly.
        reference_name: What `vargen doctor` calls the check against `reference_logits`.
        opened_with: What opens it again beside its name, under the keys that pictures record.
        source_files: Its `weight_files`, which it keeps here under an adapter or a choice of EMA.
        access: How to ask the hub for what goes with it, such as an adapter or a draft model.
    """

    defaults: Sampling
    examples: Sequence[str]
    grid: tuple[int, int]
    scale: int
    kind: Kind = "raster"
    gpu_precision: str = "bf16"
    truncates_pixels: bool = False
    prompts_every_position: bool = False
    several_sizes: bool = False
    reads_prompts: bool = True
    keeps_tokens: bool = True
    decodes_tokens_alone: bool = True
    has_probabilities: bool = True
    second_settings: tuple[str, ...] = ()
    tokenizer_design: str = ""
    unused_settings: tuple[str, ...] = ()
    reference_name: str = "transformers"
    opened_with: dict[str, Any] | None = None
    source_files: Sequence[Path] = ()
    access: Access = DEFAULT_ACCESS

    @property
    def code_parts(self) -> tuple[int, ...]:
        """How many values each part of a code has. Most codes are drawn whole."""
        return (self.core.vocab_size,)

    @property
    def code_count(self) -> int:
        """How many different codes it draws."""
        return math.prod(self.code_parts)

    def first_stage(self, tokens: Tensor) -> Tensor:
        """What a method draws for these finished tokens: they themselves, but see `CoarseModel`."""
        return tokens

    @abstractmethod
    def embedder(self, layout: Layout) -> Embedder:
        """A new embedder for image tokens, on the CPU."""

    def rotations(self, layout: Layout, prefix_length: int) -> Tensor:
        """The table that `Prefix` indexes, for prefixes up to that long; see `rotary`."""
        return no_rotations(prefix_length + layout.length, self.core.head_size)

    def condition_offsets(self) -> Tensor | None:
        """Added to `Prefix.condition` at each row of the rotation table; [rows, width] or None."""
        return None

    @abstractmethod
    def condition(self, prompt: Prompt, negative: str | None, layout: Layout) -> Conditioning:
        """Check a prompt, cheaply. Raises `VargenError` if this model cannot take it."""

    def choose_sampling(self, **changes: float | None) -> Sampling:
        """Its defaults with the changes that are not None. Refuses one that it ignores."""
        unread = {"second_guidance_scale", "second_temperature"} - {*self.second_settings}
        unread |= {*SAMPLING_KEYS} - vars(self.defaults).keys()
        if self.defaults.guidance_power is None:
            unread.add("guidance_power")
        for key, value in changes.items():
            if value is not None and key in unread:
                raise VargenError(f"{key} has no meaning for {self.name}. Omit it.")
        sampling = self.defaults.updated(**changes)
        for key in self.unused_settings:
            if getattr(sampling, key) != getattr(self.defaults, key):
                raise VargenError(f"{key} has no meaning for {self.name}. Omit it.")
        return sampling

    def check_inputs(self, given: ModelInputs) -> None:
        """Refuse the arguments that are for another kind of model, before any is read."""
        for key in ("video", "num_frames", "num_input_frames"):
            if getattr(given, key) is not None:
                raise VargenError(
                    f"{self.name} draws images, so it takes no {key}. Omit it, or use cosmos-4b."
                )

    def prepare_inputs(self, given: ModelInputs, device: torch.device) -> Prepared:
        """Read the given images, masks or tokens, if there are any, and settle the layout."""
        pictured = given.image is not None or given.masked
        if (pictured or given.known_tokens is not None) and not self.keeps_tokens:
            raise VargenError(
                f"{self.name} does not draw in raster order, so it cannot keep given tokens. "
                "Omit image and known_tokens, or choose a raster model (`vargen models`)."
            )
        if given.known_tokens is not None:
            if pictured:
                raise VargenError("Pass either known_tokens or image, but not both.")
            return known_grids(self, given.known_tokens, given.height, given.width)
        layout = self.layout(given.height, given.width)
        if not pictured:
            return Prepared([], layout)
        return masked_grids(self, device, given, layout)

    def encode_inputs(self, given: ModelInputs, device: torch.device) -> Tensor:
        """The tokens of the given images, [images, *layout.shape]."""
        self.check_inputs(given)
        layout, images = self.layout(given.height, given.width), list_images(given.image, "image")
        return torch.stack([encode_image(self, device, read_image(x), layout) for x in images])

    def describe_inputs(self, given: ModelInputs) -> dict[str, Any]:
        """Where an image's known tokens came from, under the keys that pictures record."""
        return {"input": "known_tokens" if given.image is None else "image"}

    def check_tokens(self, tokens: Tensor) -> Tensor:
        """A stack of images' tokens as its tokenizer takes them. Refuses any that it cannot."""
        sides = ("frames", "rows", "columns")[-len(self.layout().shape) :]
        return self._check_codes(tokens, tokens.ndim == 1 + len(sides), ", ".join(sides), 0)

    def _check_codes(self, tokens: Tensor, shaped: bool, sides: object, least: int) -> Tensor:
        if not shaped or tokens.is_floating_point() or not tokens.numel():
            raise VargenError(
                f"tokens must be whole numbers shaped [images, {sides}], "
                f"not {tokens.dtype} {list(tokens.shape)}."
            )
        tokens = tokens.long()
        if tokens.min() < least or tokens.max() >= self.code_count:
            raise VargenError(
                f"tokens must be from 0 to {self.code_count - 1}, the codes of {self.name}."
            )
        return tokens

    def image_prompt(
        self,
        prompt: Prompt,
        negative: str | None,
        image: ImageSource | None,
        task: str,
        height: int | None = None,
        width: int | None = None,
    ) -> ImagePrompt:
        """The prompt for an image-to-image `task`. `height` and `width` are those of one panel."""
        raise VargenError(
            f"{self.name} has no image-to-image prompt. Use lumina-mgpt-2.0-omni"
            f"{'; or give a mask, to redraw a part of the image' * self.keeps_tokens}."
        )

    @abstractmethod
    def load_tokenizer(self) -> ImageTokenizer:
        """Read the image tokenizer, in float32 on the CPU."""

    def adopt(self, tokenizer: ImageTokenizer, source: str) -> ImageTokenizer:
        """Make a tokenizer ready for this model, or refuse one of the wrong kind."""
        fix = "Name the tokenizer that it was trained with (--tokenizer)."
        if (design := self.tokenizer_design) and tokenizer.design not in ("", design):
            raise VargenError(
                f"{source} is {tokenizer.design}, but {self.name} needs {design}. {fix}"
            )
        if tokenizer.multi_scale != (self.kind == "scales"):
            raise VargenError(
                f"Only one of {source} and {self.name} works in several scales. {fix}"
            )
        codes, scale = len(tokenizer.code_vectors()), tokenizer.scale
        if design and (codes, scale) != (self.code_count, self.scale):
            raise VargenError(
                f"{source} has {codes} codes of {scale} px, but {self.name} draws "
                f"{self.code_count} of {self.scale} px. {fix}"
            )
        return tokenizer

    @lazy
    def tokenizer(self) -> ImageTokenizer:
        """The image tokenizer, read on first use. Assign to it to use another."""
        with own_settings():
            return self.load_tokenizer().eval().requires_grad_(False)

    def fetch_decoder(self) -> None:
        """Get the files that `decode` needs."""
        _ = self.tokenizer

    def decode(self, tokens: Tensor, device: torch.device, settings: Settings | None) -> Tensor:
        """One image's tokens, [*layout.shape] -> float [3, H, W], nominally in [-1, 1]."""
        return self.tokenizer.to(device).decode(tokens[None].to(device))[0]

    def layout(self, height: int | None = None, width: int | None = None) -> Layout:
        """The layout of a picture of that size in pixels. Refuses a size that it cannot draw."""
        own_height, own_width = (side * self.scale for side in self.grid)
        if height not in (None, own_height) or width not in (None, own_width):
            raise VargenError(
                f"{self.name} draws only {own_width}x{own_height} pictures, but width={width} and "
                f"height={height} were requested. Omit them. {self.advise_on_size(height or width)}"
            )
        return Layout(*self.grid)

    def advise_on_size(self, wanted: object) -> str:
        """How to get a picture of another size than its default."""
        if self.several_sizes:
            return "For other proportions, give height or width (--height, --width)."
        others, own = "`vargen models` lists models of other sizes.", self.grid[0] * self.scale
        if not (isinstance(wanted, int) and own < wanted <= own * MAX_SCALE):
            return others
        times = math.ceil(wanted / own)
        return f"`vargen generate --scale {times}` enlarges a picture to {own * times} px. {others}"

    def size_of(self, layout: Layout) -> dict[str, int]:
        """The arguments of `layout` that give this one."""
        return {"height": layout.rows * self.scale, "width": layout.columns * self.scale}

    def guidance_weights(
        self, layout: Layout, scale: float, power: float | None = None
    ) -> Tensor | None:
        """The guidance scale of the n-th token drawn, float32 [positions]; None if constant."""
        return None

    def reference_logits(self, prompt: str, codes: Tensor) -> Tensor | None:
        """What independent code, such as its authors', predicts. `vargen doctor` compares with it.

        Args:
            codes: The first positions of an image of the default size, int64 [n].

        Returns:
            The logits for each of them without guidance, float32 [n, vocab]; None if it has none.
        """
        return None

    def place_encoder(self, device: torch.device, room: float) -> None:
        """Let a text encoder run on the device, if it takes no more than `room` bytes."""

    def meanings(self) -> object:
        """What a user can edit of how prompts are read, ready for JSON; None if nothing."""
        return None

    def is_one_subject(self, text: str) -> bool:
        """Whether all these words together name one thing that it knows."""
        return False

    def describe(self, prompt: str | int) -> str:
        """A prompt in words, for file names and CLIP: a class id becomes the class's name."""
        return str(prompt)
