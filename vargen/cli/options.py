"""Options that several commands share."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from vargen.cli.console import say

if TYPE_CHECKING:
    from vargen.pipeline import VargenPipeline


def _model(*names: str, help: str) -> Any:
    return typer.Option(*names, help=help, rich_help_panel="Model", show_default=False)


def _sampling(*names: str, help: str) -> Any:
    panel = "Sampling (defaults come from the model)"
    return typer.Option(*names, help=help, rich_help_panel=panel, show_default=False)


ModelName = Annotated[
    str | None, _model("--model", "-m", help="Alias, hub id, folder or file. Default: mini.")
]
Device = Annotated[str | None, _model(help="auto (the default), cpu, cuda, cuda:1 or mps.")]
Precision = Annotated[str | None, _model(help="auto (the default), fp32, bf16, fp16 or int8.")]
Compile = Annotated[
    bool | None,
    _model("--compile/--eager", help="Add torch.compile (slow to start), or drop CUDA graphs."),
]
Size = Annotated[int | None, _model(help="Pixels, for a checkpoint whose name does not tell.")]
Heads = Annotated[int | None, _model(help="Attention heads, for an unpublished width.")]
Tokenizer = Annotated[str | None, _model(help="An image tokenizer in place of the model's own.")]
TextEncoder = Annotated[str | None, _model(help="A T5 folder or hub id, for LlamaGen.")]

GuidanceScale = Annotated[
    float | None, _sampling("--guidance-scale", "--cfg", help="1 or less turns guidance off.")
]
Temperature = Annotated[float | None, _sampling(help="0 is greedy.")]
TopK = Annotated[int | None, _sampling(help="Keep this many codes; 0 keeps all.")]
TopP = Annotated[float | None, _sampling(help="Keep this much mass; 1 keeps all.")]
GuidanceInterval = Annotated[int | None, _sampling(help="LlamaGen's cfg_interval; -1 guides all.")]
NegativePrompt = Annotated[str | None, _sampling(help="What guidance steers away from.")]
Height = Annotated[int | None, _sampling(help="Pixels, for models that draw several sizes.")]
Width = Annotated[int | None, _sampling(help="Pixels, for models that draw several sizes.")]

PromptFile = Annotated[
    Path | None,
    typer.Option("--prompts", help="Text, CSV, TSV, JSON Lines or COCO file; - is standard input."),
]
Column = Annotated[str | None, typer.Option(help="The prompt file's column, if it is not found.")]
BatchSize = Annotated[int | None, typer.Option(help="Images in flight at once.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace a file that exists.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON Lines.")]

MODEL_KEYS = ("device", "precision", "size", "heads", "tokenizer", "text_encoder")
SAMPLING_KEYS = (
    "guidance_scale",
    "temperature",
    "top_k",
    "top_p",
    "guidance_interval",
    "negative_prompt",
    "height",
    "width",
)


def given(arguments: dict[str, Any], keys: tuple[str, ...]) -> dict[str, Any]:
    """Those of a command's `arguments` (its `locals()`) that are among `keys` and were set."""
    return {key: arguments[key] for key in keys if arguments.get(key) is not None}


def pipeline_options(arguments: dict[str, Any]) -> dict[str, Any]:
    """A command's model options, as the pipeline's keywords."""
    switch = {True: {"compile": True}, False: {"cuda_graphs": False}, None: {}}
    return given(arguments, MODEL_KEYS) | switch[arguments.get("compile")]


def open_pipeline(arguments: dict[str, Any]) -> VargenPipeline:
    """The pipeline that a command's model options ask for."""
    from vargen.pipeline import VargenPipeline

    model = arguments.get("model")
    if model is None:
        say(
            "Using mini, the bundled demo model: it draws emoji-like subjects at 64 px. "
            "For photographs try --model janus-pro-1b.",
            "dim",
        )
    return VargenPipeline.from_pretrained(
        "mini" if model is None else model, **pipeline_options(arguments)
    )
