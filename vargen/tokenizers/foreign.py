"""An image tokenizer that the user holds as an object."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from vargen.tokenizers.base import ImageTokenizer
from vargen.tokenizers.diffusers_vq import DiffusersTokenizer
from vargen.utils.errors import VargenError

_CONTRACT = (
    "Its decode must take int64 codes [images, rows, columns] and return float pixels "
    "[images, 3, height, width], with square cells."
)


class ForeignTokenizer(ImageTokenizer):
    """Any object with `decode`, and perhaps `encode` and `code_vectors`. It stays where it is."""

    def __init__(self, other: Any, grid: tuple[int, int], codes: int, unit_range: bool) -> None:
        super().__init__()
        self._held, self.codes, self.unit_range = (other,), codes, unit_range  # as no submodule
        try:
            with torch.no_grad():
                trial = self._run(other.decode, torch.zeros(1, *grid, dtype=torch.int64))
        except Exception as error:  # the user's own code
            raise VargenError(f"The tokenizer failed with {error!r}. {_CONTRACT}") from error
        self.scale = trial.shape[-1] // grid[1]
        if trial.shape != (1, 3, *(x * self.scale for x in grid)) or not trial.is_floating_point():
            raise VargenError(f"The tokenizer gave {trial.dtype} {list(trial.shape)}. {_CONTRACT}")

    def _run(self, function: Callable[[Tensor], Any], x: Tensor) -> Tensor:
        other = self._held[0]
        tensors = (*other.parameters(), *other.buffers()) if isinstance(other, nn.Module) else ()
        home = next(iter(tensors), torch.empty(0, dtype=torch.float32))
        y = function(x.to(home) if x.is_floating_point() else x.to(home.device))
        if not isinstance(y, Tensor):
            raise VargenError(f"The tokenizer gave a {type(y).__name__}, and not a tensor.")
        return y.to(x.device)

    def _method(self, name: str, what: str) -> Any:
        if not hasattr(self._held[0], name):
            raise VargenError(f"This needs a tokenizer with {name}, which gives {what}. Add it.")
        return getattr(self._held[0], name)

    def decode(self, codes: Tensor) -> Tensor:
        pixels = self._run(self._held[0].decode, codes).float()
        return pixels * 2 - 1 if self.unit_range else pixels

    def encode(self, pixels: Tensor) -> Tensor:
        encode = self._method("encode", "the codes of some pixels")
        codes = self._run(encode, (pixels + 1) / 2 if self.unit_range else pixels)
        due = (len(pixels), *(side // self.scale for side in pixels.shape[2:]))
        if codes.shape != due or codes.is_floating_point():
            raise VargenError(
                f"The tokenizer's encode gave {codes.dtype} {list(codes.shape)}. Make it return "
                f"the codes, int64 {list(due)}."
            )
        return codes.long()

    def random_tokens(self, shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
        return torch.randint(self.codes, shape, generator=generator)

    def code_vectors(self) -> Tensor:
        return self._method("code_vectors", "its codebook, [codes, size]")().detach().float()


def as_tokenizer(given: Any, grid: tuple[int, int], codes: int, unit_range: bool) -> ImageTokenizer:
    """One of vargen's, a diffusers `VQModel` or an object with `decode`, if it has these codes."""
    if any(kind.__name__ == "VQModel" for kind in type(given).__mro__) and hasattr(given, "config"):
        given = DiffusersTokenizer(copy.deepcopy(given).float())  # it will move between devices
    if hasattr(given, "convert_tokens_to_ids") or hasattr(given, "token_to_id"):
        raise VargenError("tokenizer is the image tokenizer. Give this one as text_tokenizer.")
    if not hasattr(given, "decode"):
        raise VargenError(f"The tokenizer, a {type(given).__name__}, has no decode. {_CONTRACT}")
    if not isinstance(given, ImageTokenizer):
        return ForeignTokenizer(given, grid, codes, unit_range)
    if isinstance(given, DiffusersTokenizer):
        given.unit_range |= unit_range
    elif unit_range:
        raise VargenError("vargen knows the range of this tokenizer's pixels. Omit unit_range.")
    if given.multi_scale or len(given.code_vectors()) != codes:
        held = "several scales" if given.multi_scale else f"{len(given.code_vectors())} codes"
        raise VargenError(
            f"The tokenizer has {held}, but codes lists {codes} ids for one grid. Give an id for "
            "each code of the tokenizer that the model was trained with."
        )
    return given.eval().requires_grad_(False)
