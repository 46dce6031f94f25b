"""The launches and bytes of a step on the Triton back end. They are counted, on any machine."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from vargen.acceleration import Method, method_names, parse_method
from vargen.acceleration.proposers.corrector import SWEEPS, CorrectorDrafter
from vargen.engine.backends.base import Backend
from vargen.engine.backends.choice import triton_types
from vargen.engine.backends.triton.backend import TritonBackend
from vargen.engine.graphs import Execution
from vargen.engine.loaded_model import LoadedModel
from vargen.engine.step import Setup
from vargen.kernels.triton.launch import Launch, observing
from vargen.models.base import Model, Stack
from vargen.models.drafters.corrector import CorrectorConfig, CorrectorNetwork
from vargen.pipeline import VargenPipeline
from vargen.utils.arithmetic import LATEST
from vargen.utils.lazy import Latest

META = torch.device("meta")
# Operations that launch nothing, though their schemas call no result a view.
FREE = ("empty", "new_empty", "_unsafe_view", "lift_fresh")
LOOKUPS = ("embedding", "index", "gather")  # they read only as much as they write
# Of these, a kernel touches one entry for each of its rows.
TABLES = ("codes", "learned_positions", "vectors", "condition_offsets", "draft_probs", "states")
SPECULATIVE = ("exact", "sjd", "mc-sjd")


@dataclass(frozen=True)
class Counts:
    """One whole step, sampling and bookkeeping included.

    Attributes:
        launches: Triton's kernels, plus torch's operations at one each.
        launches_around_pass: Those before the forward pass and after its head.
        launches_per_layer: Those from one layer's first product to the next one's.
        bytes: What each launch reads and writes. What its programs share counts once.
        least_bytes: The weights and the written cache.
    """

    launches: int
    launches_around_pass: int
    launches_per_layer: int
    bytes: int
    least_bytes: int


class Weightless(LoadedModel):
    """A model on the meta device, where a step launches what it would on a card."""

    def __init__(self, model: Model, precision: str) -> None:
        self.model, self.device, self.precision = model, META, precision
        self.backend_name = self.asked_backend = "triton"
        self.execution, self._embedder, self.arithmetic = Execution(), Latest(), LATEST

    def load(self, stack: Stack) -> Backend:
        types = triton_types(self.precision, META, self.model)
        return TritonBackend.without_weights(stack.core, *types)


class _Tally(TorchDispatchMode):
    def __init__(self, context: int) -> None:
        super().__init__()
        self.context, self.bytes = context, 0
        self.names: list[str] = []

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        name = func.overloadpacket.__name__
        if not func.is_view and not name.startswith(FREE):
            self.names.append(name)
            self.bytes += _size(result) + _size(result if name in LOOKUPS else args)
        return result

    def kernel(self, launch: Launch) -> None:
        self.names.append(launch.name)
        given = launch.arguments
        once = {id(value): key for key, value in given.items()}.values()
        sizes = {key: float(_size(given[key])) for key in once}
        for key in sizes.keys() & TABLES:
            if (table := given[key]) is not None:
                sizes[key] = given["rows"] * table.shape[-1] * table.itemsize
        if "order" in given:  # a list is only as long as what its token sees
            sizes["order"] *= min(1, self.context / given["capacity"])
        if "partials" in given:
            share = min(1, -(-self.context // given["CHUNK"]) / given["masses"].shape[-1])
            sizes |= {key: share * sizes[key] for key in ("partials", "masses")}
        if "cache" in given:
            slots = min(self.context, given["capacity"]) if "order" in given else given["count"]
            sizes["cache"] *= slots / given["capacity"] / given["layers"]
        self.bytes += round(sum(sizes.values()))


def _size(values: Any) -> int:
    return sum(leaf.nbytes for leaf in tree_leaves(values) if isinstance(leaf, Tensor))


def count_step(loaded_model: Weightless, method: Method, batch: int, prompt_length: int) -> Counts:
    """Count a step at mid-image, with the model's default settings.

    Any `draft` stands for the drafter that `vargen train-drafter` would make.
    """
    model, layout = loaded_model.model, loaded_model.model.layout()
    setup = Setup(loaded_model, layout, model.defaults, batch, prompt_length)
    if method.draft:
        with META:
            weights = CorrectorNetwork(CorrectorConfig.suiting(model))
        setup = replace(setup, proposer=CorrectorDrafter(weights, loaded_model))
    decoder = method.decoder(setup)
    decoder.tune()
    tally = _Tally(prompt_length + layout.length // 2)
    with torch.no_grad(), tally, observing(tally.kernel):
        decoder.step()
    starts = [index for index, name in enumerate(tally.names) if name == "project_heads"]
    per_layer = starts[1] - starts[0] if model.core.layers > 1 else len(tally.names)
    cache, backend = decoder.engine.cache.tensor, loaded_model.backend
    assert isinstance(backend, TritonBackend)
    least = backend.weights.nbytes + cache.nbytes // cache.shape[-2] * tally.context
    around = tally.names.index("list_slots") + tally.names[::-1].index("project")
    return Counts(len(tally.names), around, per_layer, tally.bytes, least)


def count_records(pipe: VargenPipeline, window: int, batch: int) -> Iterator[dict[str, Any]]:
    """For `ar`, windows and a batch; none for the kinds of model whose steps all differ."""
    model, methods = pipe.model, method_names(pipe.model)
    if model.kind not in ("raster", "split"):
        return
    precision = model.gpu_precision if pipe.backend == "c" else pipe.precision
    loaded_model = Weightless(model, precision)
    length = model.condition(model.examples[0], None, model.layout()).length
    wide = [f"{name}:window={window}" for name in SPECULATIVE if name in methods and window > 1]
    if wide and model.kind == "raster":  # one sweep, and the default
        wide += [f"exact:window={window},draft=own,sweeps={x}" for x in (1, SWEEPS)]
    for text, lanes in dict.fromkeys([("ar", 1), *((one, 1) for one in wide), ("ar", batch)]):
        method = parse_method(text)
        case: dict[str, Any] = {"backend": "triton", "precision": precision, "method": method.name}
        case |= {"batch": lanes, "window": method.given.get("window", 1)}
        case["sweeps"] = method.given.get("sweeps", 0)
        yield {"kind": "counts", **case, **vars(count_step(loaded_model, method, lanes, length))}
