"""Options that several commands share."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from vargen.cli.console import say
from vargen.utils.errors import VargenError

if TYPE_CHECKING:
    from vargen.models.base import Model
    from vargen.pipeline import VargenPipeline

Command = Callable[..., None]
SAMPLING_PANEL = "Sampling (defaults come from the model)"


def _model(*names: str, help: str) -> Any:
    return typer.Option(*names, help=help, rich_help_panel="Model", show_default=False)


def _sampling(*names: str, help: str) -> Any:
    return typer.Option(*names, help=help, rich_help_panel=SAMPLING_PANEL, show_default=False)


Device = Annotated[str | None, _model(help="auto (the default), cpu, cuda, cuda:1 or mps.")]


PromptFile = Annotated[
    Path | None,
    typer.Option("--prompts", help="Text, CSV, TSV, JSON Lines or COCO file; - is standard input."),
]
Column = Annotated[str | None, typer.Option(help="The prompt file's column, if it is not found.")]
BatchSize = Annotated[int | None, typer.Option(help="Images in flight at once.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace a file that exists.")]
Video = Annotated[Path | None, typer.Option(help="For a video model: continue this one's end.")]
RandomWeights = Annotated[
    bool, typer.Option("--random-weights", help="Use the alias's shape; download nothing.")
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON Lines.")]

MODEL: dict[str, Any] = {
    "model": Annotated[
        str | None, _model("--model", "-m", help="Alias, hub id, folder or file. Default: mini.")
    ],
    "device": Device,
    "precision": Annotated[
        str | None, _model(help="auto (the default), fp32, bf16, fp16, int8 or int4.")
    ],
    "backend": Annotated[
        str | None, _model(help="auto (the default), torch, triton (NVIDIA) or c (the CPU kernel).")
    ],
    "compile": Annotated[
        bool | None,
        _model("--compile/--eager", help="Add torch.compile (slow to start), or drop CUDA graphs."),
    ],
    "size": Annotated[
        int | None, _model(help="Pixels, for a checkpoint whose name does not tell.")
    ],
    "heads": Annotated[int | None, _model(help="Attention heads, for an unpublished width.")],
    "tokenizer": Annotated[
        str | None, _model(help="An image tokenizer in place of the model's own.")
    ],
    "text_encoder": Annotated[str | None, _model(help="A T5 folder or hub id, for LlamaGen.")],
    "revision": Annotated[str | None, _model(help="A hub model's branch, tag or commit.")],
    "ema": Annotated[bool | None, _model("--ema/--no-ema", help="Take a trainer's EMA weights.")],
    "classes": Annotated[
        str | None, _model(help="A fine-tune's class names: a list, or its training folder.")
    ],
    "lora": Annotated[str | None, _model(help="A PEFT adapter's folder, file or hub id; or none.")],
    "lora_scale": Annotated[float | None, _model(help="The adapter's strength. Default: 1.")],
}
# Those that say how a model's files are read.
OPENING = ["size", "heads", "tokenizer", "text_encoder", "revision", "ema", "classes"]
OPENING += ["lora", "lora_scale"]
SAMPLING: dict[str, Any] = {
    "guidance_scale": Annotated[
        float | None, _sampling("--guidance-scale", "--cfg", help="1 or less turns guidance off.")
    ],
    "temperature": Annotated[float | None, _sampling(help="0 is greedy.")],
    "top_k": Annotated[int | None, _sampling(help="Keep this many codes; 0 keeps all.")],
    "top_p": Annotated[float | None, _sampling(help="Keep this much mass; 1 keeps all.")],
    "guidance_interval": Annotated[
        int | None, _sampling(help="LlamaGen's cfg_interval; -1 guides all.")
    ],
    "guidance_power": Annotated[
        float | None, _sampling(help="How late RAR's or MAR's guidance rises; 0 keeps it constant.")
    ],
    "second_guidance_scale": Annotated[
        float | None, _sampling(help="For Open-MAGVIT2's second sub-token.")
    ],
    "second_temperature": Annotated[
        float | None, _sampling(help="For Open-MAGVIT2's second sub-token, or CTF's refiner.")
    ],
    "decoder_steps": Annotated[int | None, _sampling(help="For GLM-Image's diffusion decoder.")],
    "decoder_guidance_scale": Annotated[
        float | None, _sampling(help="For GLM-Image's diffusion decoder.")
    ],
    "negative_prompt": Annotated[str | None, _sampling(help="What guidance steers away from.")],
    "height": Annotated[int | None, _sampling(help="Pixels, for models that draw several sizes.")],
    "width": Annotated[int | None, _sampling(help="Pixels, for models that draw several sizes.")],
}


def shared(*groups: dict[str, Any]) -> Callable[[Command], Command]:
    """Give a command these groups of options. It gets them in `**arguments`, None if unset."""

    def decorate(command: Command) -> Command:
        *own, _ = inspect.signature(command, eval_str=True).parameters.values()
        added = [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=kind)
            for group in groups
            for name, kind in group.items()
        ]
        command.__signature__ = inspect.Signature([*own, *added])  # type: ignore[attr-defined]
        return command

    return decorate


def given(arguments: dict[str, Any], keys: Iterable[str]) -> dict[str, Any]:
    """Those of a command's `arguments` that are among `keys` and were set."""
    return {key: arguments[key] for key in keys if arguments.get(key) is not None}


def pipeline_options(arguments: dict[str, Any]) -> dict[str, Any]:
    """A command's model options, as the pipeline's keywords."""
    switch = {True: {"compile": True}, False: {"cuda_graphs": False}, None: {}}
    keys = (MODEL.keys() - {"model", "compile"}) | {"arithmetic"}  # which only --from sets
    return given(arguments, keys) | switch[arguments.get("compile")]


def local_model(arguments: dict[str, Any]) -> Model:
    """The model that the options name, to describe and not to run. Nothing is downloaded."""
    from vargen.checkpoints.access import Access
    from vargen.models.loading import load_model, published_twin

    name = arguments.get("model") or "mini"
    name = name[0] if isinstance(name, list) else name
    opening = given(arguments, ("size", "heads", "classes"))
    return published_twin(name) or load_model(
        name, **opening, access=Access(local_files_only=True), adapter=False
    )


def peek_model(arguments: dict[str, Any]) -> Model | None:
    """The model that a message should suit, if that can be told with no download."""
    from vargen.png import read_settings

    with suppress(VargenError):
        if arguments.get("replay") and not arguments.get("model"):
            arguments = read_settings(arguments["replay"]).record()
        return local_model(arguments)
    return None


def names_video_model(arguments: dict[str, Any]) -> bool:
    """Whether --model is the alias of one, which is known before any download."""
    from vargen.models.catalog import find_entry

    entry = find_entry(arguments.get("model") or "")
    return entry is not None and entry.prompts == "frames"


def refuse_video_model(arguments: dict[str, Any], opened: VargenPipeline | None = None) -> None:
    """For a command that works on images: before a download, and again once a file is `opened`."""
    if not opened.model.reads_prompts if opened else names_video_model(arguments):
        raise VargenError(
            f"{arguments['model']} draws clips, and this command works on prompts and images. Draw "
            "with `vargen generate --video FILE`, and compare methods with `vargen speed --video "
            "FILE --method NAME`."
        )


def open_pipeline(arguments: dict[str, Any], clips: bool = False) -> VargenPipeline:
    """The pipeline that a command's model options ask for. `clips` says that it can draw those."""
    from vargen.pipeline import VargenPipeline

    model = arguments.get("model")
    if not clips:
        refuse_video_model(arguments)
    if model is None:
        say(
            "Using mini, the bundled demo model: it draws emoji-like subjects at 64 px. "
            "For photographs try --model janus-pro-1b.",
            "dim",
        )
    pipe = VargenPipeline.from_pretrained(
        "mini" if model is None else model, **pipeline_options(arguments)
    )
    if not clips:
        refuse_video_model(arguments, pipe)
    return pipe


def random_pipeline(arguments: dict[str, Any]) -> VargenPipeline:
    """The pipeline that `--random-weights` asks for."""
    from vargen.models.loading import random_model
    from vargen.pipeline import VargenPipeline

    if arguments["model"] is None or given(arguments, OPENING):
        raise VargenError("--random-weights needs --model with an alias, which settles the shape.")
    return VargenPipeline(random_model(arguments["model"]), **pipeline_options(arguments))
