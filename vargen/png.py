"""The settings that travel inside a picture, so that it can be drawn again."""

from __future__ import annotations

import dataclasses
import io
import json
import types
import typing
from pathlib import Path
from typing import Any

from PIL import ExifTags, Image, PngImagePlugin, UnidentifiedImageError

from vargen.utils.errors import VargenError
from vargen.utils.files import check_version, write_bytes

FORMAT_VERSION = 3  # version 1 has no key from `revision` on, version 2 none from `arithmetic`
KEY = "vargen"
FORMATS = {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG", ".webp": "WEBP"}
MAX_SEGMENT_BYTES = 60_000  # a JPEG's metadata lies in segments of under 64 KiB
_SEGMENT_NAME = KEY.encode() + b"\0"


@dataclasses.dataclass(frozen=True)
class Settings:
    """How one image was drawn. A new setting is one more field with the default None.

    Attributes:
        prompt: None if it was drawn from `prompt_embeds`.
        size, heads, tokenizer, text_encoder, ema, classes: What `from_pretrained` was given.
        revision: The commit of a model from the hub.
        lora, lora_digest, lora_scale: Where the adapter lay, what it held, and its strength.
        input, input_digest: The argument that gave some of its tokens, and a digest of those.
        mask_mode: How a mask's transparency was read.
        mask_box: The mask, if it was given as a box.
        keep_original: True if the redrawn part was pasted into the given image.
        scale: How many times `vargen generate` enlarged it.
        num_frames, num_input_frames: Of a clip, and of the video that it continues.
        arithmetic: How the kernel's inputs were rounded; see `utils/arithmetic.py`.
    """

    model: str
    prompt: str | int | None
    seed: int
    method: str
    guidance_scale: float
    temperature: float
    top_k: int
    top_p: float
    guidance_interval: int
    height: int
    width: int
    precision: str
    device: str
    vargen_version: str
    negative_prompt: str | None = None
    size: int | None = None
    heads: int | None = None
    tokenizer: str | None = None
    text_encoder: str | None = None
    guidance_power: float | None = None
    second_guidance_scale: float | None = None
    second_temperature: float | None = None
    revision: str | None = None
    ema: bool | None = None
    classes: str | list[str] | None = None
    lora: str | None = None
    lora_digest: str | None = None
    lora_scale: float | None = None
    input: str | None = None
    input_digest: str | None = None
    image_task: str | None = None
    backend: str | None = None
    num_frames: int | None = None
    num_input_frames: int | None = None
    arithmetic: int = 1
    mask_mode: str | None = None
    mask_box: list[int] | None = None
    keep_original: bool | None = None
    scale: int | None = None
    decoder_steps: int | None = None
    decoder_guidance_scale: float | None = None

    def record(self) -> dict[str, Any]:
        """As stored: JSON-ready, with the format's version and without what is unset."""
        values = {key: x for key, x in vars(self).items() if x is not None or key == "prompt"}
        return {"format_version": FORMAT_VERSION} | values


def save_image(
    image: Image.Image, path: Path | str, settings: Settings | None = None, overwrite: bool = False
) -> None:
    """Write a PNG, JPEG or WebP file atomically, with the settings inside.

    Raises:
        FileExistsError: If the file exists and `overwrite` is false.
    """
    path = Path(path)
    write_bytes(path, encode_image(image, file_format(path), settings), overwrite=overwrite)


def encode_image(
    image: Image.Image, format: str, settings: Settings | None = None, **options: Any
) -> bytes:
    """A file's bytes in one of `FORMATS`, with the settings inside. `options` are Pillow's."""
    options = dict[str, Any](format=format, quality=95, lossless=True) | options
    if image.mode == "RGBA":
        from vargen.data.images import on_white

        options["exact"] = True  # or WebP drops the colour of clear pixels
        image = on_white(image) if options["format"] == "JPEG" else image
    if profile := image.info.get("icc_profile"):  # Pillow passes it on by itself only to PNG
        options.setdefault("icc_profile", profile)
    if settings is not None:
        text = json.dumps(settings.record())
        if options["format"] == "PNG":
            options["pnginfo"] = PngImagePlugin.PngInfo()
            options["pnginfo"].add_text(KEY, text)
        elif options["format"] == "JPEG" and len(text) > MAX_SEGMENT_BYTES:
            options["extra"] = _to_segments(text.encode())
        else:
            options["exif"] = Image.Exif()
            options["exif"][ExifTags.Base.ImageDescription] = text
    encoded = io.BytesIO()
    image.save(encoded, **options)
    return encoded.getvalue()


def _to_segments(data: bytes) -> bytes:
    """JPEG's APP15 segments, for what does not fit into EXIF."""
    starts = range(0, len(data), MAX_SEGMENT_BYTES)
    bodies = (_SEGMENT_NAME + data[start : start + MAX_SEGMENT_BYTES] for start in starts)
    return b"".join(b"\xff\xef" + (len(body) + 2).to_bytes(2, "big") + body for body in bodies)


def _from_segments(image: Image.Image) -> bytes:
    bodies = (body for _, body in getattr(image, "applist", ()) if body.startswith(_SEGMENT_NAME))
    return b"".join(body.removeprefix(_SEGMENT_NAME) for body in bodies)


def _fits(value: object, kind: Any) -> bool:
    """Whether a JSON value is of a field's type."""
    if isinstance(kind, types.UnionType):
        return any(_fits(value, one) for one in typing.get_args(kind))
    if typing.get_origin(kind) is list:
        return isinstance(value, list) and all(_fits(x, *typing.get_args(kind)) for x in value)
    return type(value) is kind or (kind is float and type(value) is int)


def file_format(path: Path) -> str:
    """Pillow's name for the format that a file's suffix asks for."""
    if path.suffix.lower() not in FORMATS:
        raise VargenError(f"Cannot write {path}. End the name in one of: {', '.join(FORMATS)}.")
    return FORMATS[path.suffix.lower()]


def _stored_text(path: Path | str) -> Any:
    from vargen.video import mp4_comment

    try:
        image = Image.open(path)
    except UnidentifiedImageError:
        if (comment := mp4_comment(path)) is None:
            raise
        return comment
    with image:
        if image.format == "GIF":
            return image.info.get("comment")
        if text := image.info.get(KEY) or _from_segments(image):
            return text
        exif = image.getexif()  # this also reads the chunks that follow the pixels
        return image.info.get(KEY) or exif.get(ExifTags.Base.ImageDescription)


def read_settings(path: Path | str) -> Settings:
    """The settings inside a picture or a clip that vargen wrote."""
    try:
        text = _stored_text(path)
    except VargenError:
        raise
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        reason = getattr(error, "strerror", None) or error
        raise VargenError(f"Cannot read {path} as a picture: {reason}. Check the path.") from error
    try:
        record = json.loads(text or "")
    except (ValueError, TypeError, RecursionError):
        record = None
    if not isinstance(record, dict):
        raise VargenError(
            f"{path} holds no vargen settings. Editors and chat apps often remove them: "
            "use the file as `vargen generate` wrote it."
        )
    check_version(record, FORMAT_VERSION, path)
    kinds = typing.get_type_hints(Settings)
    values: dict[str, Any] = dict.fromkeys(kinds) | record
    if record["format_version"] < 3:
        values["arithmetic"] = 1
    for key, kind in kinds.items():
        if not _fits(values[key], kind):
            raise VargenError(
                f"The setting {key} in {path} is missing or damaged. Use the original."
            )
    return Settings(**{key: values[key] for key in kinds})
