"""`generate --from`: restoring a picture's settings, and saying when they draw another one."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vargen.cli.console import say
from vargen.utils.errors import VargenError, quoted
from vargen.utils.files import user_path

if TYPE_CHECKING:
    from PIL import Image

    from vargen.png import Settings

BLOCK = 16  # pixels a side, about a token; means over it outlast JPEG, GIF and H.264
TOLERANCE = 16  # of 255
# What no option of `generate` could carry over to another model, or has a warning of its own.
_OF_THE_MODEL = ("vargen_version", "revision", "lora", "lora_digest", "lora_scale", "input_digest")


def replayed(path: Path, arguments: dict[str, Any]) -> dict[str, Any]:
    """A picture's settings, overridden by the options that were given."""
    from vargen.png import read_settings

    settings = read_settings(path)

    # Before the back end was recorded, the precision settled it.
    stored = {"backend": "c" if settings.precision == "int8" else "torch"} | settings.record()
    if "input" in stored:
        stored.setdefault("keep_original", False)
    if "mask_image" in arguments:
        stored.pop("mask_box", None)
    left = {}
    model = arguments.get("model", settings.model)
    if not _same_model(settings, model):  # its defaults and sizes apply
        if settings.lora and "lora" not in arguments:
            say(
                f"Warning: {path} had the adapter {settings.lora}. To keep it, give --lora.",
                "yellow",
            )
        kept = ["prompt", "seed", "method", "device", "precision", "backend", "arithmetic"]
        kept += stored.keys() & {"mask_mode", "mask_box", "keep_original"}
        kept += ["lora_scale"] * ("lora" in arguments and "lora_scale" in stored)
        left = {k: x for k, x in stored.items() if k not in (*kept, *arguments, *_OF_THE_MODEL)}
        stored = {key: stored[key] for key in kept}
    elif not settings.lora and "lora_scale" not in arguments:
        stored["lora"] = "none"  # though one may lie beside the weights
    name, _, options = settings.method.partition(":")
    untold = name == "exact" and "window=" not in options and "method" not in arguments
    if untold and stored["backend"] == "torch":  # an older file, whose window followed the clock
        say(f"Warning: {path} does not record its window. The picture may differ.", "yellow")
    _drop_unusable(path, stored, arguments)
    pinned = {"lora": "lora_digest", "revision": "revision"}
    expected = {
        key: stored[key] for x, key in pinned.items() if key in stored and x not in arguments
    }
    if settings.arithmetic == 1 and "mask_image" in arguments:
        arguments = arguments | _as_first_read(arguments["mask_image"], stored | arguments)
    return stored | arguments | {"expected": expected, "left": left}


def _as_first_read(mask: Path, settings: dict[str, Any]) -> dict[str, Any]:
    """Settings 2 record no `mask_mode`: white strokes were redrawn, and otherwise the holes."""
    import numpy as np

    from vargen.data.images import decode_image
    from vargen.models.masks import HALF, has_holes

    if not has_holes(layer := decode_image(mask)) or "input" not in settings:
        return {}
    layer.putalpha(opacity := layer.getchannel("A").point(lambda level: 255 * (level >= HALF)))
    painted = np.asarray(layer.convert("L"))[np.asarray(opacity) > 0]
    mode = "strokes" if painted.size and painted.min() >= 240 else "holes"
    return {"mask_image": layer, "mask_mode": settings.get("mask_mode", mode)}


def _same_model(settings: Settings, name: str) -> bool:
    """One path has many spellings, such as `./tuned` and the shell's `tuned/`."""
    from vargen.models.recognition import named_entry

    if name == settings.model or settings.revision:  # a hub id is no path
        return name == settings.model
    old, new = (
        named_entry(one) or os.path.realpath(user_path(one)) for one in (settings.model, name)
    )
    return old == new


def mention_left(path: Path, left: dict[str, Any], settings: Settings) -> None:
    """Name the settings that another model did not take over. It may be the old one, moved."""
    used = settings.record()
    shown = {key: x if isinstance(x, int | float) else quoted(x) for key, x in left.items()}
    if lost := [f"{key} {shown[key]}" for key, x in left.items() if used.get(key) != x]:
        say(
            f"With another --model, these settings of {path} are not used: {', '.join(lost)}. "
            "To keep them, give them as options.",
            "yellow",
        )


def check_restored(path: Path | None, expected: dict[str, str], source: dict[str, Any]) -> None:
    """A stored name may mean other weights by now."""
    if expected.get("revision") not in (None, source.get("revision")):
        raise VargenError(
            f"{path} was drawn by the hub's {source['model']} at revision {expected['revision']}, "
            "but here that name is a local path. Run this in another folder."
        )
    if expected.get("lora_digest") not in (None, source.get("lora_digest")):
        raise VargenError(
            f"The adapter {source['lora']} has changed since {path} was drawn. Name the one of "
            "that time with --lora, or this one to use it all the same."
        )


def _drop_unusable(path: Path, stored: dict[str, Any], arguments: dict[str, Any]) -> None:
    """Remove a stored back end, device or precision that cannot run here, with a warning."""
    from vargen.engine.backends.choice import choose_precision, device_for

    def check(how: dict[str, Any]) -> None:
        device = device_for(how["device"], how["precision"], how["backend"])
        choose_precision(how["precision"], device, how["backend"])

    def usable(backend: str, given: dict[str, Any] = arguments) -> bool:
        try:
            check(stored | {"backend": backend} | given)
        except VargenError:
            return False
        return True

    if "precision" in arguments and not usable(stored["backend"]) and usable("auto"):
        del stored["backend"]  # it goes with the precision that was replaced
    elif not usable(stored["backend"]):
        replaced = "device" not in arguments and usable(stored["backend"], given={})
        lost = f"by the {stored.pop('backend')} back end"
        if not usable("auto"):
            lost = f"on {stored.pop('device')} at {stored.pop('precision')}"
        # The user's own mistakes are errors.
        check({"device": "auto", "precision": "auto", "backend": "auto"} | stored | arguments)
        if replaced:  # they do run here, but not with the precision or back end that was given
            return
        message = f"{path} was drawn {lost}, which cannot be used here. The picture may differ."
        say(f"Warning: {message}", "yellow")


def warn_if_unlike(path: Path, settings: Settings, drawn: Image.Image | list[Image.Image]) -> None:
    """Warn if the settings of `path` gave another picture: names do not pin what files hold."""
    from PIL import Image, ImageChops

    from vargen.benchmark.variants import method_options
    from vargen.data.images import on_white, read_image
    from vargen.models.edits import same_proportions
    from vargen.png import read_settings
    from vargen.video import last_frames

    before = read_settings(path)
    stored, used = before.record(), settings.record()
    if stored.get("input_digest") not in (None, settings.input_digest):
        say(f"Warning: {path} was drawn from another image, mask or video than these.", "yellow")
        return
    # Older files lack these, and a new release must draw the same.
    may_differ = {"vargen_version"} | ({"backend", "revision", "mask_mode"} - stored.keys())
    may_differ |= {"model"} if _same_model(before, settings.model) else set()
    options = method_options(settings.method)
    if "sweeps" not in method_options(before.method):  # a corrector has taken its drafter's place
        used["method"] = re.sub(r"sweeps=\d+,|,sweeps=\d+", "", settings.method)
    if any(stored.get(key) != used.get(key) for key in (stored | used).keys() - may_differ):
        return
    new = drawn[-1] if isinstance(drawn, list) else drawn
    try:
        old = last_frames(path, 1)[0] if isinstance(drawn, list) else read_image(path)
    except VargenError:
        return  # a cut-off file can still hold its settings, and drawing it again is the repair
    if before.keep_original and not same_proportions(new.size, old.size):
        return  # the server cropped it, and does not record where
    new = on_white(new).resize(old.size, Image.Resampling.LANCZOS)  # as the server does for `size`
    old, new = old.reduce(BLOCK), new.reduce(BLOCK)
    if max(ImageChops.difference(old, new).tobytes()) > TOLERANCE:
        drafter = f" or the drafter {options['draft']}" if "draft" in options else ""
        say(
            f"Warning: the settings of {path} now draw another picture. Either it was edited, "
            f"or {settings.model}{drafter} has changed since, or this processor rounds "
            "differently.",
            "yellow",
        )
