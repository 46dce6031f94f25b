"""Compiles the Triton kernels for cards that need not be there, and prints what each one uses.

    python tests/kernels/triton_compile.py CAPABILITY [--every-precision]

Passes run on the meta device, so each kernel is specialised just as a real launch would be.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

os.environ["TRITON_INTERPRET"] = "0"
sys.path.append(str(Path(__file__).parents[1]))

import torch
import triton
from toy import Laden, Toy
from triton.backends.compiler import GPUTarget

from vargen.acceleration import parse_method
from vargen.acceleration.proposers.corrector import CorrectorDrafter
from vargen.benchmark.speed.counts import Weightless
from vargen.engine.backends.base import Inputs
from vargen.engine.backends.choice import BACKENDS, triton_types
from vargen.engine.backends.rehearsal import rehearse
from vargen.engine.backends.triton.backend import TritonBackend
from vargen.engine.step import Setup
from vargen.kernels.triton.launch import observing
from vargen.models.catalog import CATALOG
from vargen.models.drafters.corrector import CorrectorConfig, CorrectorNetwork
from vargen.models.loading import load_model, random_model

META = torch.device("meta")
# Every alias runs at its own precision, and these at others too.
OTHERS = {"janus-pro-7b": ["int4"], "mini": ["int8"]}
# The first two run at every vocabulary and width. The others use more of the kernels' options.
METHODS = ["ar", "sjd:window={}", "exact:window={}"]
METHODS += ["mc-sjd:window={},branches=3,depth=1", "zip-jacobi:lag=2,window={}", "locality:steps=5"]
METHODS.insert(2, "sjd:window={},draft=own,sweeps=2")


class AbsentCard:
    """As much of a driver as compiling needs."""

    def __init__(self, capability):
        self.capability = capability

    def get_current_device(self):
        return self.capability

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)


def usage(compiled):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name]
        text = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    found = {key: int(value) for key, value in re.findall(r"(REG|STACK|LOCAL):(\d+)", text)}
    return {
        "registers": found["REG"],
        "spilled": found["STACK"] + found["LOCAL"],
        "shared": compiled.metadata.shared,
        "tensor_cores": "mma" in compiled.asm["ptx"],
        "atomics": bool(re.search(r"\b(atom|red)\.", compiled.asm["ptx"])),
    }


def launches(core, types, lanes, count, slots):
    """Those of a step of two layers, which are all the kinds that a deeper core has."""
    backend, seen = TritonBackend.without_weights(core, *types), []

    def new(dtype, *shape):
        return torch.empty(shape, dtype=dtype, device=META)

    def each(dtype, *shape):
        return new(dtype, 2 * lanes, count, *shape)

    real, whole, truth = torch.float32, torch.int64, torch.bool
    x, rotations = each(real, core.width), each(real, core.head_size // 2, 2)
    inputs = Inputs(x, rotations, each(whole), each(truth, slots), each(truth), each(truth), x)
    with observing(seen.append):
        backend.forward(inputs, backend.new_cache(2 * lanes, slots))
    return seen


def operations(model, methods, lanes, window):
    """The launches around the forward pass, in a step of each method."""
    network, seen = Weightless(model, "fp16"), []
    for method in methods:
        setup = Setup(network, model.layout(), model.defaults, lanes, window)
        if "draft" in method:
            with META:
                weights = CorrectorNetwork(CorrectorConfig.suiting(model))
            setup = replace(setup, proposer=CorrectorDrafter(weights, network))
        decoder = parse_method(method.format(window)).decoder(setup)
        with torch.no_grad(), observing(seen.append):
            decoder.step()
    return [one for one in seen if "rows" in one.arguments]


def self_check(vocab):
    seen = []
    with observing(seen.append):
        list(rehearse(TritonBackend.operations, META, vocab))
    return seen


def compile_all(steps):
    kernels = [one.kernel.warmup(**one.arguments, grid=one.grid) for one in steps]
    return {kernel.hash: kernel for kernel in kernels}


def main(capability, *flags):
    triton.runtime.driver.set_active(AbsentCard(int(capability)))
    cases, done = {}, set()
    for alias, entry in CATALOG.items():
        model = random_model(alias) if entry.shape else load_model(alias)
        others = BACKENDS["triton"] if "--every-precision" in flags else OTHERS.get(alias, ())
        for precision in (model.gpu_precision, *others):
            for stack in (getattr(model, part, model) for part in ("", "splitter", "refiner")):
                key = (replace(stack.core, layers=2), triton_types(precision, META, model))
                cases.setdefault(key, {"model": alias, "precision": precision})
    steps = [
        (case, partial(launches, *key), (1, 1, 301), (8, 32, 1024)) for key, case in cases.items()
    ]
    sizes = {(core.vocab_size, core.width) for core, _ in cases if core.vocab_size}
    toys = [(Toy, *size, METHODS[:2]) for size in sorted(sizes)]
    toys += [(Toy, 16384, 1280, METHODS[2:3]), (Laden, 16384, 4096, METHODS)]
    for kind, vocab, width, methods in toys:
        with META:
            model = kind(rows=4, columns=6, vocab=vocab, width=width, layers=1)
        case = {"vocab": vocab, "width": width}
        steps.append((case, partial(operations, model, methods), (1, 5), (8, 32)))
    steps.append(({"vocab": "self-check"}, self_check, (16384,), (32768,)))
    for case, step, small, large in steps:
        kernels = compile_all(step(*small))
        same_code = kernels.keys() == compile_all(step(*large)).keys()
        print(json.dumps(case | {"same_code": same_code}))
        for key in kernels.keys() - done:
            print(json.dumps(case | {"kernel": kernels[key].name} | usage(kernels[key])))
        done |= kernels.keys()


if __name__ == "__main__":
    main(*sys.argv[1:])
