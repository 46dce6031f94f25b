"""Turns a call's images, masks and known tokens into the tokens that must be kept."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from vargen.data.images import decode_image
from vargen.models.edits import Edit, centre_view, check_proportions, fitted, nothing_marked
from vargen.models.layout import UNKNOWN, Layout
from vargen.models.masks import box_mask, has_holes, read_mask
from vargen.utils.errors import VargenError

if TYPE_CHECKING:
    from vargen.models.base import Model

CHANNELS = (1, 3, 4)


@dataclass(frozen=True, kw_only=True)
class ModelInputs:
    """The arguments of a call that a model reads, unchecked; see `VargenPipeline.stream`."""

    prompt: Any = None
    negative_prompt: Any = None
    prompt_embeds: Tensor | None = None
    prompt_attention_mask: Tensor | None = None
    height: int | None = None
    width: int | None = None
    image: Any = None
    mask_image: Any = None
    mask_mode: str | None = None
    mask_box: Any = None
    keep_original: bool = True
    image_task: str | None = None
    known_tokens: Any = None
    video: Any = None
    num_frames: int | None = None
    num_input_frames: int | None = None

    @property
    def masked(self) -> bool:
        """Whether a mask is given, apart from any in the image's own transparency."""
        return self.mask_image is not None or self.mask_box is not None


class Prepared(NamedTuple):
    """A call's inputs, read.

    Attributes:
        grids: Each one's tokens, [*layout.shape], with `UNKNOWN` where the model is to draw.
        edits: For each grid, what its result is pasted into; or none.
    """

    grids: list[Tensor]
    layout: Layout
    edits: Sequence[Edit] = ()


def list_images(given: Any, name: str) -> list[Any]:
    """One image or several, as sources for the readers. Arrays are as a call returns them."""
    if isinstance(given, list | tuple):
        if not given:
            raise VargenError(f"{name} is an empty list. Give at least one image.")
        return [one for part in given for one in list_images(part, name)]
    if not isinstance(given, Tensor | np.ndarray):
        return [given]
    channels_first = isinstance(given, Tensor)
    array = given.detach().cpu().double().numpy() if isinstance(given, Tensor) else given
    if array.ndim == 4:
        return list_images(list(given), name)
    if array.ndim == 3 and channels_first:
        array = array.transpose(1, 2, 0)
    top = 255 if str(given.dtype).endswith("uint8") else 1
    shaped = array.ndim == 2 or (array.ndim == 3 and array.shape[-1] in CHANNELS)
    if not (shaped and array.size and array.min() >= 0 and array.max() <= top):
        raise VargenError(
            f"{name} must be [H, W, 3] in NumPy or [3, H, W] in torch, as uint8 or from 0 to 1, "
            f"but it is {given.dtype} {list(given.shape)} or has other values."
        )
    levels = np.rint(array * (255 / top)).astype(np.uint8)
    return [Image.fromarray(levels[..., 0] if levels.shape[2:] == (1,) else levels)]


def list_masks(given: Any) -> list[Any]:
    """As `list_images`, but an array [masks, H, W] is a batch, as in diffusers."""
    if isinstance(given, Tensor) and given.ndim == 3:
        grey = len(given) == 3 and (given == given[0]).all()  # one mask, in RGB
        given = given if grey else list(given)
    elif isinstance(given, np.ndarray) and given.ndim == 3 and given.shape[-1] not in CHANNELS:
        given = list(given)
    return list_images(given, "mask_image")


def encode_image(model: Model, device: torch.device, image: Image.Image, layout: Layout) -> Tensor:
    """An RGB image, scaled to cover the layout and cropped to it, as tokens [*layout.shape]."""
    size = (layout.columns * model.scale, layout.rows * model.scale)
    pixels = torch.from_numpy(np.array(fitted(image, size))).permute(2, 0, 1)[None].float()
    pixels = pixels / 127.5 - 1
    with torch.no_grad():
        return model.tokenizer.to(device).encode(pixels.to(device))[0].cpu()


def masked_grids(
    model: Model, device: torch.device, given: ModelInputs, layout: Layout
) -> Prepared:
    """Each image's tokens, with `UNKNOWN` in every cell that its mask touches."""
    size = (layout.columns * model.scale, layout.rows * model.scale)
    pairs = _images_and_masks(given)
    edits = [Edit(*pair, size, model.scale) for pair in pairs if given.keep_original]
    views = [edit.view() for edit in edits] or [centre_view(*pair, size) for pair in pairs]
    cells = [_touched_cells(mask, model.scale) for _, mask in views]
    distinct = {image.tobytes(): image for image, _ in views}  # one image may have many masks
    tokens = {key: encode_image(model, device, image, layout) for key, image in distinct.items()}
    grids = [
        tokens[image.tobytes()].masked_fill(touched, UNKNOWN)
        for (image, _), touched in zip(views, cells, strict=True)
    ]
    return Prepared(grids, layout, edits)


def _images_and_masks(given: ModelInputs) -> list[tuple[Image.Image, Image.Image]]:
    if given.image is None:
        raise VargenError("A mask says which part of an image to redraw. Pass image (--image) too.")
    if given.mask_image is not None and given.mask_box is not None:
        raise VargenError("Pass either mask_image (--mask) or mask_box (--mask-box), but not both.")
    images = [decode_image(one) for one in list_images(given.image, "image")]
    if given.mask_image is not None:
        masks = [read_mask(one, given.mask_mode) for one in list_masks(given.mask_image)]
    elif given.mask_box is not None:
        masks = [box_mask(given.mask_box, one) for one in images]
    else:
        masks = [_holes(one, given.mask_mode) for one in images]
    if len(images) != len(masks) and 1 not in (len(images), len(masks)):
        raise VargenError(f"There are {len(masks)} masks for {len(images)} images. Give one each.")
    count = max(len(images), len(masks))
    pairs = [(images[i % len(images)], masks[i % len(masks)]) for i in range(count)]
    for pair in pairs:
        check_proportions(*pair)
    return pairs


def _holes(image: Image.Image, mode: str | None) -> Image.Image:
    if not has_holes(image):
        raise VargenError(
            "Nothing says which part of the image to redraw. Pass mask_image (--mask), white "
            "there; or mask_box (--mask-box); or make that part transparent."
        )
    return read_mask(image, mode or "holes")


def _touched_cells(mask: Image.Image, scale: int) -> Tensor:
    cells = F.max_pool2d(torch.from_numpy(np.array(mask))[None].float(), scale)[0] > 0
    if not cells.any():
        raise nothing_marked()
    return cells


def stacked_tokens(model: Model, known: Any) -> Tensor:
    """Check `known_tokens`, one grid or several, but for their size; int64 [grids, ...]."""
    try:
        stacked = isinstance(known, list | tuple) and all(isinstance(x, Tensor) for x in known)
        grids = (torch.stack(list(known)) if stacked else torch.as_tensor(known)).cpu()
    except (TypeError, ValueError, RuntimeError) as error:
        raise VargenError(f"known_tokens must be a tensor of whole numbers: {error}") from error
    sides = len(model.layout().shape)
    whole = not (grids.is_floating_point() or grids.is_complex() or grids.dtype == torch.bool)
    if not whole or grids.ndim - sides not in (0, 1) or not grids.numel():
        raise VargenError(
            f"known_tokens must be whole numbers shaped like {list(model.layout().shape)}, or a "
            f"stack of such, not {grids.dtype} {list(grids.shape)}."
        )
    grids = grids.long().reshape(-1, *grids.shape[-sides:]).clone()
    if grids.min() < UNKNOWN or grids.max() >= model.code_count:
        raise VargenError(
            f"known_tokens must be from 0 to {model.code_count - 1}, the codes of {model.name}, "
            "or -1 for a token that is to be drawn."
        )
    return grids


def known_grids(model: Model, known: Any, height: int | None, width: int | None) -> Prepared:
    """`known_tokens` for images, which by default have their size."""
    grids = stacked_tokens(model, known)
    rows, columns = grids.shape[-2:]
    try:
        layout = model.layout(height or rows * model.scale, width or columns * model.scale)
    except VargenError:  # the sizes that the user did not name must not take the blame
        layout = model.layout(height, width)
    if layout.shape != grids.shape[1:]:
        raise VargenError(
            f"known_tokens are {list(grids.shape[1:])}, but the image has {list(layout.shape)} "
            "tokens. Give the whole grid, with -1 where tokens are to be drawn."
        )
    return Prepared(list(grids), layout)
