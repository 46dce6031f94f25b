"""`vargen generate` and `vargen info`."""

from __future__ import annotations

import math
import time
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from vargen.cli import options
from vargen.cli.console import print_json, print_table, progress_bars, say, show
from vargen.cli.destination import Destination
from vargen.cli.generate_help import hint_at_quotes
from vargen.cli.replay import check_restored, mention_left, replayed, warn_if_unlike
from vargen.cli.tally import Tally
from vargen.utils.errors import VargenError
from vargen.utils.files import slug
from vargen.utils.limits import MAX_IMAGES, MAX_SCALE
from vargen.utils.sampling import check_number

if TYPE_CHECKING:
    from vargen.models.base import Model
    from vargen.runtime.outputs import Generated

CALL_OPTIONS = ("seed", "batch_size", "image", "mask_image", "image_task", "scorer")
EDIT_OPTIONS = ("mask_mode", "mask_box", "keep_original")
CLIP_OPTIONS = ("video", "num_frames", "num_input_frames")

LONG_RUN_SECONDS = 20


@options.shared(options.MODEL, options.SAMPLING)
def generate(
    prompt: Annotated[
        list[str] | None,
        typer.Argument(help="Text, or a class name or id. Quote each prompt.", show_default=False),
    ] = None,
    prompts: options.PromptFile = None,
    column: options.Column = None,
    replay: Annotated[
        Path | None,
        typer.Option("--from", help="Use a picture's stored settings; other options win."),
    ] = None,
    method: Annotated[
        str | None,
        typer.Option(help="NAME or NAME:key=value,... Default: exact, if it suits the model."),
    ] = None,
    seed: Annotated[int | None, typer.Option(help="Image i uses seed + i. Default: drawn.")] = None,
    num_images: Annotated[int, typer.Option("--num-images", "-n", help="For each prompt.")] = 1,
    output: Annotated[
        Path,
        typer.Option("--output", "-o", help="A folder, or a .png, .jpg, .webp, .mp4 or .gif file."),
    ] = Path(),
    scale: Annotated[
        int | None, typer.Option(help="Enlarge each picture this many times, by plain resampling.")
    ] = None,
    image: Annotated[
        Path | None, typer.Option(help="An image to redraw a part of, or to start from.")
    ] = None,
    mask: Annotated[Path | None, typer.Option(help="White where --image is redrawn.")] = None,
    mask_mode: Annotated[
        str | None,
        typer.Option(help="For a mask with transparency: redraw its strokes, or its holes."),
    ] = None,
    mask_box: Annotated[
        str | None,
        typer.Option(metavar="L,T,R,B", help="Redraw this box of --image, in its pixels."),
    ] = None,
    keep_original: Annotated[
        bool | None,
        typer.Option(
            help="Paste the redrawn part into --image (the default), or write the model's pixels.",
            show_default=False,
        ),
    ] = None,
    image_task: Annotated[
        str | None, typer.Option(help="For Lumina-mGPT 2.0: depth, canny, or what --image shows.")
    ] = None,
    video: options.Video = None,
    num_frames: Annotated[
        int | None, typer.Option(help="Of a clip, the given ones included. Default: 33.")
    ] = None,
    num_input_frames: Annotated[
        int | None, typer.Option(help="The last frames of --video that are used. Default: 9.")
    ] = None,
    best_of: Annotated[int, typer.Option(help="Draw this many seeds, and keep the best.")] = 1,
    scorer: Annotated[
        str | None, typer.Option(help="For --best-of: likelihood (the default), clip or hps-v2.")
    ] = None,
    overwrite: options.Overwrite = False,
    batch_size: options.BatchSize = None,
    as_json: options.Json = False,
    **arguments: Any,
) -> None:
    """Draw pictures or clips, and print the path of each."""
    arguments |= {"method": method, "seed": seed, "batch_size": batch_size}
    arguments |= {"image": image, "mask_image": mask, "image_task": image_task, "scorer": scorer}
    arguments |= {"video": video, "num_frames": num_frames, "num_input_frames": num_input_frames}
    arguments |= {"mask_mode": mask_mode, "mask_box": mask_box, "keep_original": keep_original}
    arguments |= {"scale": scale}
    arguments = options.given(arguments, arguments)
    texts: list[Any] = list(prompt or [])
    if prompts is not None:
        from vargen.data.prompts import read_prompts

        texts += read_prompts(prompts, column)
    if replay is not None:
        arguments = replayed(replay, arguments)
        if "input" in arguments and image is None and video is None:
            raise VargenError(
                f"{replay} was drawn from an input, which it does not hold. Pass that again: "
                "--image, with --mask if it had one; --video; or known_tokens in Python."
            )
        texts = texts or [arguments["prompt"]]
        if video is None and num_input_frames is None:
            arguments.pop("num_input_frames", None)
    if clips := _asks_for_clips(texts, arguments):
        texts = [""]
    count = len(texts) * check_number("--num-images", num_images, 1, MAX_IMAGES, whole=True)
    scale = check_number("--scale", arguments.get("scale", 1), 1, MAX_SCALE, whole=True)
    if clips and scale > 1:
        raise VargenError("--scale enlarges pictures, and not clips. Omit it.")
    destination = Destination(
        output, check_number("The image count", count, 1, MAX_IMAGES, True), overwrite, clips
    )

    from vargen.acceleration import default_method, parse_method
    from vargen.runtime.drafter_cache import suggests_drafter

    asked = (
        parse_method(arguments["method"]) if "method" in arguments else None
    )  # before a download
    if video is not None and options.names_video_model(arguments):
        from vargen.video import last_frames

        last_frames(video, 1)  # so is a file that cannot be read
    pipe = options.open_pipeline(arguments, clips=True)
    _check_kind(pipe.model, clips)
    hint_at_quotes(pipe.model, prompt or [])
    check_restored(replay, arguments.get("expected", {}), pipe.source)
    if scale > 1:
        _check_enlarged(pipe.model, arguments, scale)
    chosen = asked or parse_method(default_method(pipe.model))
    with progress_bars() as bars:
        bar = bars.add_task("Drawing", total=count * best_of)
        results = pipe.stream(
            None if clips else texts,
            method=chosen,
            num_images_per_prompt=num_images,
            best_of=best_of,
            on_progress=None
            if bars.disable
            else lambda now: bars.update(bar, completed=now.images_done),
            **options.given(
                arguments, (*CALL_OPTIONS, *EDIT_OPTIONS, *CLIP_OPTIONS, *options.SAMPLING)
            ),
        )
        started, printed, drawn = time.perf_counter(), 0, Tally()
        held: dict[int, dict[str, Any]] = {}  # files are written at once, but listed in order
        for result in results:
            result = result if scale == 1 else _enlarged(result, scale)
            settings, stats = result.settings, result.stats
            text = pipe.model.describe(texts[result.index // num_images])
            name = f"{slug(text or (video or image or Path()).stem)}-{settings.seed}"
            if replay is not None and result.index == 0:  # before the file may be overwritten
                mention_left(replay, arguments["left"], settings)
                warn_if_unlike(replay, settings, result.image)
            held[result.index] = {
                "path": str(destination.save(result.image, result.index, name, settings)),
                "prompt": settings.prompt,
                "seed": settings.seed,
                "method": str(chosen),
                "steps": stats.steps,
                "seconds": round(stats.seconds, 4),
                "window": stats.window,
                "draft_passes": stats.draft_passes,
            }
            if result.score is not None:
                held[result.index]["score"] = result.score
            drawn.add(result)
            while record := held.pop(printed, None):
                print_json(record) if as_json else show(record["path"])
                printed += 1
    seconds = time.perf_counter() - started
    machine = f"{pipe.device} ({pipe.precision})"
    say(f"{drawn.summary(str(chosen), best_of)}, {seconds:.2f} seconds on {machine}.")
    if (
        seconds > LONG_RUN_SECONDS
        and str(chosen) == "exact"
        and suggests_drafter(pipe.loaded_model)
    ):
        say(
            "`vargen train-drafter` with this --model learns a drafter, which `exact` then uses "
            "to draw the same pictures in fewer steps."
        )


def _check_enlarged(model: Model, arguments: dict[str, Any], scale: int) -> None:
    """Before the drawing, refuse a picture that vargen and Pillow would not open again."""
    from vargen.data.images import MAX_PIXELS, decode_image

    if (
        "image" in arguments
        and arguments.get("keep_original", True)
        and "image_task" not in arguments
    ):
        pixels = math.prod(decode_image(arguments["image"]).size)
    else:
        layout = model.layout(arguments.get("height"), arguments.get("width"))
        pixels = math.prod(model.size_of(layout).values())
    if pixels * scale**2 > MAX_PIXELS:
        raise VargenError(
            f"--scale {scale} makes {pixels * scale**2:,} pixels, and the limit is {MAX_PIXELS:,}. "
            f"Use at most --scale {math.isqrt(MAX_PIXELS // pixels)}."
        )


def _enlarged(result: Generated, scale: int) -> Generated:
    from PIL import Image

    size = (result.image.width * scale, result.image.height * scale)
    image = result.image.resize(size, Image.Resampling.LANCZOS)
    return replace(result, image=image, settings=replace(result.settings, scale=scale))


def _asks_for_clips(texts: list[Any], arguments: dict[str, Any]) -> bool:
    """Whether there is an input and no prompt. Refuses what no model, or not this alias, takes."""
    prompted, inputs = texts not in ([], [None]), arguments.keys() & {"image", "video"}
    if options.names_video_model(arguments) and (prompted or len(inputs) != 1):
        raise _takes_no_prompt(arguments["model"])
    if not prompted and (not inputs or "model" not in arguments):
        raise _no_prompt(options.peek_model(arguments), "video" in inputs)
    return not prompted


def _no_prompt(model: Model | None, video: bool = False) -> VargenError:
    if model and not model.reads_prompts:
        return _takes_no_prompt(model.name)
    example = "".join(f', such as "{one}"' for one in (model.examples[:1] if model else ()))
    return VargenError(
        f"There is no prompt. Give one{example}.{' A video needs --model cosmos-4b.' * video}"
    )


def _takes_no_prompt(name: str) -> VargenError:
    return VargenError(f"{name} reads no prompt. Give it only --image or --video, to continue.")


def _check_kind(model: Model, clips: bool) -> None:
    if clips == model.reads_prompts:
        raise _no_prompt(model) if clips else _takes_no_prompt(model.name)


def info(
    file: Annotated[Path, typer.Argument(help="A picture or clip that vargen wrote.")],
    as_json: options.Json = False,
) -> None:
    """Show the settings stored in a picture or a clip."""
    from vargen.png import read_settings

    record = read_settings(file).record()
    if as_json:
        print_json(record)
    else:
        shown = {key: x if str(x).isprintable() else repr(x) for key, x in record.items()}
        print_table(("Setting", "Value"), shown.items())
