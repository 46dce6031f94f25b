"""What the tests of the GPU path share: the cases, and a CUDA graph's stand-in."""

import dataclasses

import torch
from drafter_kit import DRAFTERS
from torch.utils._python_dispatch import TorchDispatchMode
from toy import Toy

from vargen import VargenPipeline
from vargen.acceleration import method_names, parse_method
from vargen.acceleration.decoder import Job
from vargen.engine.loaded_model import LoadedModel
from vargen.engine.step import Setup

SHAPE = {"rows": 3, "columns": 4, "vocab": 7, "layers": 1}
FILTERS = {"top_k": 6, "top_p": 0.95, "guidance_interval": 5}

# (method, whether rows end in a forced token)
CASES = [
    *((str(parse_method(name).pinned("cuda")), False) for name in method_names(Toy(**SHAPE))),
    ("mc-sjd:window=7,branches=2", True),
    ("exact:window=7,branches=3,init=repeat-above", True),
    ("zipar:window=2,adaptive=true", True),
    ("zip-jacobi:lag=2,window=2", True),
    ("locality:steps=5", True),
    ("lantern++:window=8,draft=small", False),
    ("exact:window=4,draft=lookup", False),
    ("sjd:window=5,draft=corrector,sweeps=2", True),
    ("lantern++:window=8,draft=eagle", True),
    ("lantern:window=8,tree=dynamic,draft=eagle", False),
    ("exact:window=8,tree=dynamic,draft=corrector", True),
]


def make_decoder(method, end_of_line=False, device="cpu", precision="fp32", model=None):
    """A decoder for two images, and a job for each."""
    chosen = parse_method(method)

    def setup(model):
        network = LoadedModel(model, torch.device(device), precision)
        return Setup(network, model.layout(), model.defaults.updated(**FILTERS), 2, 3)

    model = model or Toy(end_of_line=end_of_line, **SHAPE)
    small = Toy(end_of_line=end_of_line, seed=1, **SHAPE)
    whole = setup(model)
    if chosen.draft in DRAFTERS:
        whole = dataclasses.replace(whole, proposer=DRAFTERS[chosen.draft](whole.loaded_model))
    elif chosen.draft:
        whole = dataclasses.replace(whole, drafter=setup(small))
    jobs = [
        Job(model.condition(text, None, None), seed, small.condition(text, None, None))
        for seed, text in enumerate(model.examples)
    ]
    return chosen.decoder(whole), jobs


def start(*arguments, **options):
    """A decoder that has admitted both of its images."""
    decoder, jobs = make_decoder(*arguments, **options)
    for row, job in enumerate(jobs):
        decoder.admit(row, job)
    return decoder


def finish(decoder, step):
    """Step until the images are done. Returns their tokens, then when each was settled."""
    for _ in range(decoder.layout.length):
        if decoder.running.any():
            step()
    assert not decoder.running.any()
    return torch.cat((decoder.tokens[:, :-1], decoder.settled[:, :-1]))


def pipeline(execution=None, device="cpu", precision="fp32", **options):
    pipe = VargenPipeline(Toy(**SHAPE | {"layers": 2}), device, precision, **options)
    if execution:
        pipe.loaded_model.execution = execution
    return pipe


def draw(pipe, prompts=("a", "bcd", "ef"), method="sjd:window=4", seed=0, **options):
    return pipe(list(prompts), method=method, seed=seed, output_type="tokens", **options)


class Tape(TorchDispatchMode):
    """Lists each tensor operation as (operation, arguments, keywords, result)."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace != "aten":  # a fake tensor being asked for its device
            return func(*args, **kwargs or {})
        # Inference mode hands over composite operations whole, which would hide what they do.
        with self:
            result = func.decompose(*args, **kwargs or {})
        if result is NotImplemented:
            result = func(*args, **kwargs or {})
            self.calls.append((func, args, kwargs or {}, result))
        return result


def tensors_in(value):
    leaves = torch.utils._pytree.tree_leaves(value)
    return [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]


class TapeRecorder:
    """Like a CUDA graph, it replays operations on fixed memory and runs none of our code."""

    def __init__(self, device=None):
        self.recordings = self.replays = 0

    def warm_up(self, step):
        step()

    def edit(self, calls):
        """Where a test plants a fault."""
        return calls

    def record(self, step):
        with Tape() as tape:
            step()
        calls = self.edit(tape.calls)
        self.recordings += 1

        def replay():
            self.replays += 1
            for func, args, kwargs, kept in calls:
                result = func(*args, **kwargs)
                for old, new in zip(tensors_in(kept), tensors_in(result), strict=True):
                    if old.data_ptr() != new.data_ptr():
                        old.copy_(new)

        return replay
