"""Pairs the pictures of a folder with their captions."""

from __future__ import annotations

from pathlib import Path

from vargen.images import find_images


def captioned_images(folder: Path) -> list[tuple[Path, str]]:
    return [(path, path.stem) for path in find_images(folder)]
