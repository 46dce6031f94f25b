"""Measure the figures of a bundled model's card.

    python scripts/check_model.py data/emoji --model mini

The folder is what fetch_emoji.py wrote. A picture has the right subject if its nearest DINOv2
neighbour among the training pictures on white has.
"""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from fetch_emoji import COLOURS
from PIL import Image, ImageColor

from vargen import VargenPipeline, metrics
from vargen.benchmark.audit import tally, verdict

SIDE = 64
SAME_COLOUR = 24  # a distance in bytes
GROUNDS = {"white": "white"} | COLOURS


def features(scorer: metrics.Scorer, images: metrics.ImageSet) -> np.ndarray:
    """Unit vectors, [images, features]."""
    vectors = np.asarray(scorer.describe(images).features)
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def background(image: Image.Image) -> str:
    """The background colour that is commonest along the border."""
    pixels = np.asarray(image, float)
    border = np.concatenate((pixels[0], pixels[-1], pixels[:, 0], pixels[:, -1]))
    colours = [ImageColor.getrgb(colour) for colour in GROUNDS.values()]
    votes = (np.linalg.norm(border[:, None] - colours, axis=-1) < SAME_COLOUR).sum(0)
    return list(GROUNDS)[votes.argmax()] if votes.any() else "none"


def main() -> None:
    parser = argparse.ArgumentParser(description="Measure a bundled model.")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default="mini")
    parser.add_argument("--samples", type=int, default=500)
    parser.add_argument("--held-out", type=int, default=160)
    arguments = parser.parse_args()
    subjects = Path(__file__).with_name("subjects.txt").read_text().splitlines()
    pipe = VargenPipeline.from_pretrained(arguments.model)
    scorer = metrics.Scorer(metrics.load_extractor("dinov2-small", None, pipe.device), SIDE)
    paths = sorted(arguments.folder.glob("white/*/*.png"))
    training = features(scorer, metrics.ImageSet.of_files("training", paths))

    def right_subject(images: Sequence[Image.Image], wanted: Sequence[str]) -> float:
        drawn = metrics.ImageSet("samples", len(images), lambda: (x.copy for x in images))
        nearest = (features(scorer, drawn) @ training.T).argmax(1)
        return float(np.mean([paths[n].stem == w for n, w in zip(nearest, wanted, strict=True)]))

    wanted = [subjects[index % len(subjects)] for index in range(arguments.samples)]
    out = pipe(wanted, seed=0)
    print(f"Right subject: {right_subject(out.images, wanted):.1%} of {len(wanted)}")
    if pipe.model.kind == "raster":
        tallies = (tally(pipe, wanted[i], out.tokens[i], i) for i in range(len(wanted)))
        print(f"Next-token entropy: {verdict(tallies).entropy:.2f} nats")

    wanted = subjects[: arguments.held_out]
    colours = [list(COLOURS)[index % len(COLOURS)] for index in range(len(wanted))]
    prompts = [f"{subject} on {colour}" for subject, colour in zip(wanted, colours, strict=True)]
    images = pipe(prompts, seed=0).images
    right = np.mean([background(x) == colour for x, colour in zip(images, colours, strict=True)])
    print(
        f"Held-out pairs: right background {right:.1%}, "
        f"right subject {right_subject(images, wanted):.1%} of {len(wanted)}"
    )


if __name__ == "__main__":
    main()
