"""A sheet that shows how far a model in training has come."""

from __future__ import annotations

import textwrap
from collections.abc import Mapping
from pathlib import Path

import torch
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from vargen.pipeline import VargenPipeline
from vargen.png import save_image

PREVIEW_FILE = "preview.png"
ROWS, SAMPLES = 4, 5
TILE, GAP, LINE = 128, 8, 22


def write_preview(folder: Path, originals: Mapping[str, Tensor], device: torch.device) -> None:
    """A row for each caption: a training image, uint8 [3, size, size], then some samples."""
    pipe = VargenPipeline.from_pretrained(folder.absolute(), device=device)
    pitch, height = TILE + GAP, TILE + LINE + GAP
    sheet = Image.new(
        "RGB", (2 * GAP + (1 + SAMPLES) * pitch, GAP + len(originals) * height), "white"
    )
    draw, font = ImageDraw.Draw(sheet), ImageFont.load_default(15)
    for row, (caption, pixels) in enumerate(originals.items()):
        top, original = GAP + row * height, Image.fromarray(pixels.permute(1, 2, 0).numpy())
        draw.text((GAP, top), "Training image", "grey", font)
        draw.text((2 * GAP + pitch, top), textwrap.shorten(caption, 85), "black", font)
        # The same seeds each time, so that one preview compares with the last.
        for column, image in enumerate([original, *pipe([caption] * SAMPLES, seed=0).images]):
            left = GAP + column * pitch + GAP * (column > 0)
            sheet.paste(image.resize((TILE, TILE), Image.Resampling.LANCZOS), (left, top + LINE))
    save_image(sheet, folder / PREVIEW_FILE, overwrite=True)
