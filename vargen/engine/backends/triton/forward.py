"""One forward pass as a sequence of Triton launches: six a layer for a Llama, else eight."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from vargen.engine.backends.base import Inputs
from vargen.engine.backends.triton.products import Operand, add_product, product
from vargen.engine.backends.triton.weights import PackedWeights
from vargen.kernels.triton import attention, norms, products
from vargen.kernels.triton.launch import dense, launch
from vargen.models.transformer.config import CoreConfig

FLOAT = torch.float32


def chunk_size(dtype: torch.dtype) -> int:
    """Keys that one program of attention reads. Without tensor cores they lie in registers."""
    return 32 if dtype == FLOAT else 128


@dataclass(frozen=True)
class Modulation:
    """A block's scale, shift and gate: `values` [conditions, 3 * width or more] plus `bias`."""

    values: Tensor
    bias: Tensor


class Pass:
    """Tokens of all rows are one flat list. The residual stream stays in float32."""

    def __init__(
        self, config: CoreConfig, weights: PackedWeights, inputs: Inputs, cache: Tensor
    ) -> None:
        self.config, self.inputs, self.cache = config, inputs, cache
        self.matrices, self.vectors = weights.matrices, weights.vectors
        self.count, self.capacity = inputs.x.shape[1], cache.shape[-2]
        self.tokens = len(cache) * self.count
        self.rotations = dense(inputs.rotations) if config.rotary else None
        self.order = self._new(self.capacity, dtype=torch.int32)
        self.counts, self.targets = self._new(dtype=torch.int32), self._new(dtype=torch.int32)
        self.share = 1  # tokens to a condition
        if config.modulation and inputs.conditions is not None:
            self.share = self.count // inputs.conditions.shape[1]

    def run(self) -> Tensor:
        """Returns float32 [tokens, outputs], and fills `inputs.hidden`."""
        config, inputs = self.config, self.inputs
        self._list_slots()
        residual = dense(inputs.x).view(self.tokens, -1)
        if config.input_norm:
            residual, embeddings = self._new(config.width, dtype=FLOAT), residual
            self._normalise("input_norm", embeddings, wide=residual)
        conditions = self._conditions() if config.modulation else None
        residual = self._layers(residual, conditions)
        if not config.vocab_size:
            if inputs.hidden is not None:
                inputs.hidden.copy_(residual.view_as(inputs.hidden))
            return residual
        by = None
        if conditions:
            values = self._project("head_modulation", conditions, dtype=FLOAT)
            by = Modulation(values, self.vectors["head_modulation.bias"])
        # Always written, or else asking for it would run other code.
        hidden = self._new(config.width, dtype=FLOAT)
        read = self._normalise("norm", residual, by, wide=hidden)
        if inputs.hidden is not None:
            inputs.hidden.copy_(hidden.view_as(inputs.hidden))
        wanted = dense(inputs.wanted)
        if config.head_width:
            read = Operand(self._project("head_hidden", read, "gelu", wanted))
        return self._project("head", read, wanted=wanted, dtype=FLOAT)

    def _layers(self, residual: Tensor, conditions: Operand | None) -> Tensor:
        config = self.config
        modulation = self._project("modulation", conditions, dtype=FLOAT) if conditions else None
        folds = not (config.layer_norm or config.modulation)
        blocks = [(layer, ffn) for layer in range(config.layers) for ffn in (False, True)]
        around = [config.norms_around("ffn" if ffn else "attention") for _, ffn in blocks]
        befores, afters = (
            [
                name and f"layers.{layer}.{name}"
                for (layer, _), name in zip(blocks, names, strict=True)
            ]
            for names in zip(*around, strict=True)
        )
        read = None if befores[0] else Operand(residual.to(self.cache.dtype))
        for index, (layer, ffn) in enumerate(blocks):
            following = befores[index + 1] if index + 1 < len(blocks) else None
            by = None if modulation is None else self._modulation(modulation, layer, ffn)
            read = read or self._normalise(befores[index], residual, by)
            if ffn:
                inner = self._project(f"layers.{layer}.{config.up_name}", read, config.activation)
            else:
                inner = self._attend(layer, read)
            last = f"layers.{layer}.{'down' if ffn else 'out'}"
            if after := afters[index]:
                change = self._project(last, Operand(inner), dtype=FLOAT)
                residual, before = torch.empty_like(residual), residual
                read = self._normalise(after, change, None, before, residual, following)
            else:
                residual, read = self._add(last, inner, residual, by, following if folds else None)
        return residual

    def _new(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return self.cache.new_empty(self.tokens, *shape, dtype=dtype)

    def _list_slots(self) -> None:
        launch(
            attention.list_slots,
            (cdiv(self.tokens, attention.LISTED.value),),
            visible=dense(self.inputs.visible),
            active=dense(self.inputs.active),
            slots=dense(self.inputs.slots),
            order=self.order,
            counts=self.counts,
            targets=self.targets,
            tokens=self.tokens,
            capacity=self.capacity,
        )

    def _by_token(self) -> dict[str, int]:
        block = max(2048, next_power_of_2(self.config.width))
        return {"width": self.config.width, "BLOCK": block, "num_warps": 8 if block > 2048 else 4}

    def _conditions(self) -> Operand:
        assert self.inputs.conditions is not None
        x = dense(self.inputs.conditions).flatten(0, 1)
        out = torch.empty_like(x, dtype=self.cache.dtype)
        launch(norms.silu, (len(x),), x=x, out=out, **self._by_token())
        return Operand(out)

    def _modulation(self, values: Tensor, layer: int, ffn: bool) -> Modulation:
        size = 3 * self.config.width
        start = 2 * size * layer if self.config.modulation == "own" else 0
        bias = self.vectors[f"layers.{layer}.modulation.bias"]
        return Modulation(values[:, start + size * ffn :][:, :size], bias[size * ffn :][:size])

    def _normalise(
        self,
        name: str,
        x: Tensor,
        by: Modulation | None = None,
        residual: Tensor | None = None,
        wide: Tensor | None = None,
        following: str | None = None,
    ) -> Operand:
        narrow = self._new(self.config.width)
        launch(
            norms.normalise,
            (self.tokens,),
            x=x,
            weight=self.vectors[f"{name}.weight"],
            bias=self.vectors.get(f"{name}.bias"),
            modulation=by.values[:, : 2 * self.config.width] if by else None,
            modulation_bias=by.bias if by else None,
            residual=residual,
            next_weight=self.vectors.get(f"{following}.weight"),
            next_bias=self.vectors.get(f"{following}.bias"),
            narrow=narrow,
            wide=wide,
            eps=self.config.norm_eps,
            share=self.share,
            modulation_stride=by.values.stride(0) if by else 0,
            **self._by_token(),
        )
        return Operand(narrow)

    def _project(
        self,
        name: str,
        read: Operand,
        activation: str = "none",
        wanted: Tensor | None = None,
        dtype: torch.dtype | None = None,
    ) -> Tensor:
        return product(self.matrices[name], read, activation, wanted, dtype)

    def _add(
        self, name: str, x: Tensor, residual: Tensor, by: Modulation | None, norm: str | None
    ) -> tuple[Tensor, Operand | None]:
        weight, start = self.vectors[f"{norm}.weight"] if norm else None, 2 * self.config.width
        gates = (by.values[:, start:], by.bias[start:]) if by else (None, None)
        eps = self.config.norm_eps
        return add_product(self.matrices[name], x, residual, weight, eps, gates, self.share)

    def _attend(self, layer: int, read: Operand) -> Tensor:
        config, matrix = self.config, self.matrices[f"layers.{layer}.qkv"]
        heads, size, chunk = config.heads, config.head_size, chunk_size(self.cache.dtype)
        queries, mixed = self._new(heads * size), self._new(heads * size)
        where = {"queries": queries, "cache": self.cache, "count": self.count, "layer": layer}
        where |= {"capacity": self.capacity, "layers": config.layers}
        launch(
            products.project_heads,
            matrix.grid(self.tokens),
            **read.arguments(),
            **matrix.arguments(),
            **where,
            norm_weight=self.vectors.get(f"layers.{layer}.qk_norm.weight"),
            norm_bias=self.vectors.get(f"layers.{layer}.qk_norm.bias"),
            rotations=self.rotations,
            targets=self.targets,
            query_width=heads * size,
            size=size,
            qk_eps=config.head_norm_eps,
        )
        chunks, group = cdiv(self.capacity, chunk), heads // config.kv_heads
        padded, tile = max(16, next_power_of_2(size)), attention.QUERIES.value
        parts = {
            "partials": self._new(heads, chunks, size),
            "masses": self._new(heads, chunks, dtype=FLOAT),
            "counts": self.counts,
            "SIZE": size,
            "PADDED": padded,
            "CHUNK": chunk,
        }
        launch(
            attention.attend,
            (len(self.cache) * config.kv_heads * cdiv(self.count * group, tile), chunks),
            **where,
            **parts,
            order=self.order,
            kv_heads=config.kv_heads,
            GROUP=group,
            scale=size**-0.5,
            num_warps=8 if padded > 64 else 4,
        )
        launch(
            attention.join_chunks,
            (cdiv(self.tokens * heads, tile),),
            **parts,
            out=mixed,
            tokens=self.tokens,
            heads=heads,
            chunks=chunks,
        )
        return mixed
