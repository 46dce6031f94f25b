"""The T5 encoder that turns LlamaGen's captions into features."""

from __future__ import annotations

import math
import threading
from typing import Any

import psutil
import torch
from torch import Tensor

from vargen.checkpoints.checkpoint import build_empty, open_checkpoint
from vargen.checkpoints.shards import index_of
from vargen.checkpoints.sources import Folder
from vargen.models.conditioning.text import TextTokenizer
from vargen.utils.devices import free_memory, is_out_of_memory
from vargen.utils.errors import VargenError
from vargen.utils.files import format_bytes, read_json
from vargen.utils.lazy import lazy

CPU = torch.device("cpu")
_ENCODER_KEYS = ("shared.", "encoder.")
_TIED = "encoder.embed_tokens.weight"


class T5Encoder:
    """Reads its tokenizer, and later its weights, on first use. Runs in float32."""

    def __init__(self, folder: Folder, width: int, file: str | None = None) -> None:
        """`width` is that of the features which the image model was trained on.

        `file` names its weights, if they are not the folder's own.
        """
        self._folder, self._file = folder, file
        self._width = width
        self._latest: tuple[list[int], Tensor] | None = None
        self._lock, self._place = threading.Lock(), (CPU, 0.0)
        if not isinstance(folder.place, str):
            self.tokenize("", 1)  # a wrong local folder is reported at once

    @lazy
    def _config(self) -> dict[str, Any]:
        config = read_json(self._folder.file("config.json"))
        if config.get("model_type") != "t5" or config.get("d_model") != self._width:
            raise VargenError(
                f"This checkpoint needs a T5 of width {self._width}, but {self._folder.place} is "
                f"a {config.get('model_type')} of width {config.get('d_model')}. Set text_encoder "
                "to the one that it was trained with."
            )
        return config

    @lazy
    def _tokenizer(self) -> TextTokenizer:
        return TextTokenizer(self._folder.file("tokenizer.json"))

    @lazy
    def _network(self) -> torch.nn.Module:
        from transformers import T5Config, T5EncoderModel

        config = self._config
        network = build_empty(
            lambda: T5EncoderModel(T5Config.from_dict(config)), self._folder.place
        )
        needed = 4 * sum(math.prod(weight.shape) for weight in network.parameters())
        if needed > (free := psutil.virtual_memory().available):
            raise VargenError(
                f"The text encoder {self._folder.place} needs {format_bytes(needed)} of memory, "
                f"but {format_bytes(free)} is free. Close other programs, or use janus-pro-1b."
            )
        folder, file = self._folder, self._file
        path = index_of(folder.file(file)) if file else folder.weights(_ENCODER_KEYS)
        checkpoint = open_checkpoint(path, _ENCODER_KEYS)
        # Files hold the tied word table under either name, or both.
        table = "shared.weight" if "shared.weight" in checkpoint else _TIED
        checkpoint = checkpoint.renamed(
            lambda key: _TIED if key == table else None if key == _TIED else key
        )
        return checkpoint.under("encoder.").fill(network.encoder)

    def tokenize(self, text: str, limit: int) -> tuple[list[int], bool]:
        """At most `limit` ids, the end token included, and whether the text had to be cut."""
        end = self._config.get("eos_token_id", 1)
        ids = self._tokenizer.encode(text)
        return [*ids[: limit - 1], end], len(ids) >= limit

    def features(self, ids: list[int]) -> Tensor:
        """float32 [tokens, width]. One caption at a time: padding would change the rounding."""
        latest = self._latest
        if latest is None or latest[0] != ids:  # a prompt's images follow one another
            with self._lock:
                latest = self._latest = (ids, self._encode(ids))
        return latest[1]

    def place(self, device: torch.device, room: float) -> None:
        """Run on a device from now on, if the weights take at most `room` bytes."""
        with self._lock:
            self._place, self._latest = (device, room), None

    def _encode(self, ids: list[int]) -> Tensor:
        network, (device, room) = self._network, self._place
        if sum(weight.nbytes for weight in network.parameters()) <= room:
            try:
                return _run(network, ids, device)
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
            self._place = (CPU, 0.0)
            network.to(CPU)
            free_memory(device)
        return _run(network, ids, CPU)


def _run(network: torch.nn.Module, ids: list[int], device: torch.device) -> Tensor:
    hidden = network.to(device)(input_ids=torch.tensor([ids], device=device)).last_hidden_state
    return hidden[0].cpu()
