"""Remakes the gallery's pictures. Run `python gallery/make.py --help`."""

from __future__ import annotations

import io
import itertools
import math
import shutil
import sys
import tempfile
from bisect import bisect_right
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any

import typer
from paint import EITHER_THEME, GAP, INK, PAPER, QUIET, TILE, png, rounded, tile, write
from PIL import Image
from torch import Tensor

from vargen import VargenError, VargenPipeline
from vargen.acceleration.registry import ready_methods
from vargen.cli.app import app
from vargen.cli.console import say
from vargen.demo import racing
from vargen.demo.pictures import order_map
from vargen.demo.reports import read_report, run_file
from vargen.demo.service import DemoService
from vargen.models.families.mini import MiniModel
from vargen.utils.errors import unknown
from vargen.utils.files import check_writable, user_path, write_bytes

FROM_RUN = {"trade-off": "plot", "acceptance": "acceptance", "acceptance-map": "acceptance-map"}
NAMES = (
    *("samples.png", "methods.png", "orders.png", "race.gif"),
    *(f"{name}.png" for name in FROM_RUN),
    "demo.png",
)
MAPPED = ("ar", "exact", "zipar", "zip-jacobi", "locality")
BENCHED = ("exact", "mc-sjd", "gsd", "zipar", "locality", "code")
QUERY_ORDERS = ("locality", "random", "raster")
BROWSERS = ("chromium", "chromium-browser", "google-chrome")
COLUMNS, ROWS = 8, 3
FRAME_SECONDS, HOLD_SECONDS = 0.06, 2.5


@dataclass
class Gallery:
    """`picture` returns the bytes of a file: a run's, or from the method of its name."""

    model: str
    query_model: str | None
    prompt: str | None
    seed: int
    given_run: Path | None
    bench_images: int
    scratch: Path

    @cached_property
    def pipe(self) -> VargenPipeline:
        return VargenPipeline.from_pretrained(self.model)

    @cached_property
    def subject(self) -> str:
        return self.prompt or self.pipe.model.examples[0]

    @cached_property
    def run(self) -> Path:
        if self.given_run is not None:
            return self.given_run
        methods = [f"--method={name}" for name in BENCHED if name in ready_methods(self.pipe.model)]
        sizes = (f"--num-images={self.bench_images}", "--latency-images=4")
        scoring = ("--features=dinov2-small", "--no-clip")
        self.command("bench", *methods, *sizes, *scoring, f"--output={self.scratch / 'run'}")
        return self.scratch / "run"

    def service(self) -> DemoService:
        pipelines = {self.model: self.pipe}
        if companion := getattr(self.pipe.model, "companion", None):  # the race may need it
            pipelines[companion] = VargenPipeline.from_pretrained(companion)
        return DemoService(pipelines)

    def command(self, name: str, *arguments: str) -> None:
        shared = (f"--model={self.model}", f"--seed={self.seed}")
        if status := app([name, *shared, *arguments], standalone_mode=False):
            raise typer.Exit(status)

    def samples(self) -> bytes:
        prompts = sample_prompts(self.pipe, COLUMNS * ROWS)
        images = self.pipe(prompts, seed=self.seed).images
        across, down = TILE + GAP, tile(images[0]).height + 38
        sheet = Image.new("RGBA", (COLUMNS * across - GAP, ROWS * down))
        for index, (prompt, image) in enumerate(zip(prompts, images, strict=True)):
            x, y = index % COLUMNS * across, index // COLUMNS * down
            sheet.alpha_composite(tile(image), (x, y))
            write(sheet, (x + TILE // 2, y + down - 32), prompt, 15, EITHER_THEME, TILE, "ma")
        return png(sheet)

    def methods(self) -> bytes:
        self.command("compare", f"--output={self.scratch / 'methods.png'}", "--", self.subject)
        return (self.scratch / "methods.png").read_bytes()

    def orders(self) -> bytes:
        pipes = [self.pipe]
        if self.query_model not in (None, self.model):
            pipes.append(VargenPipeline.from_pretrained(self.query_model))
        columns = [(pipe, method) for pipe in pipes for method in mapped_methods(pipe)]
        across, top = TILE + GAP, 124
        size = (max(len(columns), 4) * across + GAP, top + 2 * across)
        sheet = Image.new("RGBA", size, PAPER)
        title = "The step at which each cell settled: dark is first, yellow is last"
        write(sheet, (GAP, GAP), title, 22)
        for index, (pipe, method) in enumerate(columns):
            prompt = self.prompt or pipe.model.examples[0]
            (result,) = pipe.stream(prompt, method=method, seed=self.seed)
            x, steps = GAP + index * across, result.stats.steps
            write(sheet, (x, top - 54), method, 18, INK, TILE)
            write(sheet, (x, top - 28), f"{steps} steps, {pipe.model.name}", 15, QUIET, TILE)
            sheet.alpha_composite(tile(order_map(result.settled_map, steps)), (x, top))
            sheet.alpha_composite(tile(result.image), (x, top + across))
        return png(sheet)

    def race(self) -> bytes:
        with closing((service := self.service()).worker):
            rivals = racing.default_rivals(self.pipe.model)
            lanes = racing.race(service.check(self.subject, self.model, rivals, self.seed))
        pace, longest = racing.replay_pace(lanes), max(lane.times[-1] for lane in lanes)
        speed = f"{max(pace, 1 / pace):g}x {'slower' if pace > 1 else 'faster'}"
        facts = (
            f"{self.pipe.model.name} on {self.pipe.device}, seed {self.seed}. "
            f"Replayed {'in real time' if pace == 1 else speed}. "
            f"The pictures {'are identical' if racing.identical(lanes) else 'differ'}."
        )
        count = math.ceil(longest * pace / FRAME_SECONDS)
        moments = [index * FRAME_SECONDS / pace for index in range(count)] + [longest]
        frames = [race_frame(self.pipe, lanes, moment, facts) for moment in moments]
        # One palette for all, so that a frame stores only what changed.
        both = Image.new("RGB", (frames[0].width, 2 * frames[0].height))
        both.paste(frames[0])
        both.paste(frames[-1], (0, frames[0].height))
        palette = both.quantize(255, Image.Quantize.MAXCOVERAGE, kmeans=4)
        first, *rest = (one.quantize(palette=palette, dither=Image.Dither.NONE) for one in frames)
        durations = [round(1000 * FRAME_SECONDS)] * count + [round(1000 * HOLD_SECONDS)]
        data = io.BytesIO()
        first.save(data, "GIF", save_all=True, append_images=rest, duration=durations, loop=0)
        return data.getvalue()

    def picture(self, name: str) -> bytes:
        if name in FROM_RUN:
            return run_file(self.run, f"{FROM_RUN[name]}.png").read_bytes()
        return bytes(getattr(self, name)())

    def demo(self) -> bytes:
        try:
            from playwright.sync_api import Error, sync_playwright

            from vargen.demo.server import serving
        except ImportError as error:
            raise VargenError(f"{error}. For demo.png run: pip install '.[dev]'.") from error

        with sync_playwright() as driver:
            try:
                found = next(filter(None, map(shutil.which, BROWSERS)), None)
                browser = driver.chromium.launch(executable_path=found)
            except Error as error:
                raise VargenError("demo.png needs Chromium. Put it on the PATH.") from error
            with serving(self.service(), read_report(self.run)) as address:
                first, *others = screenshots(browser, address, self.subject, self.seed)
                browser.close()
        half = ((first.width - GAP) // 2, (first.height - GAP) // 2)
        sheet = Image.new("RGBA", (first.width, first.height + GAP + half[1]))
        sheet.alpha_composite(rounded(first))
        for index, other in enumerate(others):
            small = rounded(other.resize(half, Image.Resampling.LANCZOS))
            sheet.alpha_composite(small, (index * (half[0] + GAP), first.height + GAP))
        return png(sheet)


def sample_prompts(pipe: VargenPipeline, count: int) -> list[str]:
    """The model's first examples and a spread of the rest; with styles and backgrounds, if any."""
    model, lead = pipe.model, 2 * count // 3
    rest = model.examples[lead:]
    subjects = [*model.examples[:lead], *rest[:: max(1, len(rest) // (count - lead))]]
    groups = model.config.terms.groups if isinstance(model, MiniModel) else {}
    styles, grounds = (
        list(groups[key].terms) if key in groups else [] for key in ("style", "background")
    )
    prompts = []
    for index, subject in zip(range(count), itertools.cycle(subjects)):
        prompt = f"{styles[index // COLUMNS % len(styles)]} {subject}" if styles else subject
        if len(grounds) > 1 and index >= COLUMNS:  # the colour that fetch_emoji.py holds out
            ground = grounds[1 + model.examples.index(subject) % (len(grounds) - 1)]
            prompt += " on " + ground.removesuffix(" background")
        prompts.append(prompt)
    return prompts


def mapped_methods(pipe: VargenPipeline) -> list[str]:
    if pipe.model.kind == "queries":
        return [f"locality:order={order}" for order in QUERY_ORDERS]
    names = ready_methods(pipe.model)
    return [name for name in MAPPED if name in names] if pipe.model.kind == "raster" else names


def uncovered(image: Image.Image, grids: Sequence[Tensor], step: int) -> Image.Image:
    """The cells of `image` that had settled by `step`, on a clear ground; as in `replay.js`."""
    result = Image.new("RGBA", image.size)
    for grid in grids:
        source = image
        if grid is not grids[-1]:  # a coarse scale is shown at its own resolution
            small = image.resize((grid.shape[1], grid.shape[0]), Image.Resampling.BOX)
            source = small.resize(image.size, Image.Resampling.NEAREST)
        settled = Image.fromarray(((grid > 0) & (grid <= step)).numpy())
        result.paste(source, mask=settled.resize(image.size, Image.Resampling.NEAREST))
    return result


def race_frame(
    pipe: VargenPipeline, lanes: Sequence[racing.Lane], seconds: float, facts: str
) -> Image.Image:
    side, chart, edge, top = 320, 96, 24, 56
    frame = Image.new("RGBA", (len(lanes) * (side + edge) + edge, top + side + chart + 60), PAPER)
    for index, lane in enumerate(lanes):
        result, x = lane.result, edge + index * (side + edge)
        step, y = bisect_right(lane.times, seconds), top + side + GAP
        picture = uncovered(result.image, pipe.model.layout().to_layers(result.settled), step)
        settled = result.settled_map * (result.settled_map <= step)
        write(frame, (x, 18), f"{lane.method}: {lane.method.label}", 21, INK, side)
        frame.alpha_composite(tile(picture, side), (x, top))
        order = order_map(settled, len(lane.times))
        frame.alpha_composite(tile(order, chart), (x, y))
        write(frame, (x + chart + GAP, y + 14), f"{step} steps", 26)
        write(frame, (x + chart + GAP, y + 50), f"{min(seconds, lane.times[-1]):.3f} s", 26)
    write(frame, (edge, frame.height - 32), facts, 15, QUIET, frame.width - 2 * edge)
    return frame.convert("RGB")


def screenshots(browser: Any, address: str, prompt: str, seed: int) -> list[Image.Image]:
    """Generate, Race (in the dark theme) and Benchmark, each after its work."""
    page = browser.new_page(viewport={"width": 1280, "height": 960}, reduced_motion="reduce")
    page.set_default_timeout(3_600_000)  # a large model on a CPU takes minutes
    page.goto(address)
    shots = []
    for tab, button in (("Generate", "Generate"), ("Race", "Start the race"), ("Benchmark", None)):
        page.evaluate("dark => document.body.classList.toggle('dark', dark)", tab == "Race")
        page.get_by_role("tab", name=tab).click()
        shown = page.get_by_role("tabpanel")
        if button:
            shown.get_by_role("textbox", name="Prompt", exact=True).fill(prompt)
            shown.get_by_role("textbox", name="Seed").fill(str(seed))
            shown.get_by_role("button", name=button).click()
            end = shown.locator("[data-state=done], [data-state=failed]")
            if end.get_attribute("data-state") == "failed":
                raise VargenError(" ".join(end.inner_text().split()))
        else:
            shown.frame_locator("iframe").locator("h1").wait_for()
        shots.append(Image.open(io.BytesIO(page.screenshot(animations="disabled"))))
    return shots


def make(
    model: Annotated[str, typer.Option(help="Alias, hub id, folder or file.")] = "mini",
    only: Annotated[list[str] | None, typer.Option(help="One picture's name; repeatable.")] = None,
    output: Annotated[Path, typer.Option(help="The folder to write in.")] = Path(__file__).parent,
    run: Annotated[Path | None, typer.Option(help="A `vargen bench` folder to show.")] = None,
    prompt: Annotated[str | None, typer.Option(help="Default: the model's first example.")] = None,
    seed: Annotated[int, typer.Option(min=0, help="Picture i of a sheet uses seed + i.")] = 0,
    query_model: Annotated[
        str | None, typer.Option(help="An LPD model for orders.png. Default: mini-lpd with mini.")
    ] = None,
    bench_images: Annotated[int, typer.Option(min=8, help="Images a method, without --run.")] = 128,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace pictures.")] = False,
) -> None:
    """Remake the gallery: samples, methods, orders, race, a run's figures, and demo."""
    files = {Path(name).stem: user_path(output) / name for name in NAMES}
    chosen = list(dict.fromkeys(Path(name).stem for name in only or NAMES))
    for name in chosen:
        if name not in files:
            raise unknown("picture", name, files)
        if files[name].exists() and not overwrite:
            raise VargenError(f"{files[name]} exists. Choose another --output, or add --overwrite.")
    check_writable(user_path(output))
    if run is not None:
        for needed in ("report.html", *(f"{FROM_RUN[n]}.png" for n in chosen if n in FROM_RUN)):
            run_file(run, needed)
    query_model = query_model or ("mini-lpd" if model == "mini" else None)
    with tempfile.TemporaryDirectory() as scratch:
        gallery = Gallery(model, query_model, prompt, seed, run, bench_images, Path(scratch))
        for name in chosen:
            data = gallery.picture(name)
            write_bytes(files[name], data, overwrite=overwrite)
            print(f"{files[name]} ({len(data) / 1000:,.0f} kB)", flush=True)


def main(arguments: list[str] | None = None) -> None:
    script = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
    script.command()(make)
    try:
        script(arguments)
    except VargenError as error:
        say(f"Error: {error}", "red")
        sys.exit(2)


if __name__ == "__main__":
    main()
