"""What quantisation costs on real weights. Run it to print KL(fp32 || ours), in nats a token.

A folder or an alias on the command line replaces `mini-photo`.
"""

import sys
from pydoc_data.topics import topics
from types import SimpleNamespace

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.pytorch_utils import Conv1D

from vargen import VargenPipeline
from vargen.engine.backends.base import Inputs
from vargen.engine.backends.cpu.backend import CpuBackend
from vargen.kernels.cpu.binding import load_kernel
from vargen.kernels.cpu.matrices import Int8Linear
from vargen.models.transformer.config import CoreConfig
from vargen.models.transformer.rotary import sequence_rotations

GPT2, LLAMA = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"


def divergence(exact, ours):
    exact, ours = exact.log_softmax(-1), ours.log_softmax(-1)
    return float((exact.exp() * (exact - ours)).sum(-1).mean())


def read_prose(name, tokens):
    """A language model, the start of a page of Python's language reference, and its logits."""
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
    prose = " ".join(topics["objects"].split())
    ids = AutoTokenizer.from_pretrained(name)(prose, truncation=True, max_length=tokens).input_ids
    return model, torch.tensor([ids]), model(torch.tensor([ids])).logits[0]


@torch.no_grad()
def measure_gpt2(tokens):
    """With its linear layers at int8: the KL, and the largest input over its row's mean size."""
    model, ids, exact = read_prose(GPT2, tokens)
    ratios = []

    def note(_, inputs):
        ratios.append(float((inputs[0].abs().amax(-1) / inputs[0].abs().mean(-1)).max()))

    for name, layer in list(model.named_modules()):
        if isinstance(layer, Conv1D | torch.nn.Linear):
            weight = layer.weight.T if isinstance(layer, Conv1D) else layer.weight
            ours = Int8Linear(load_kernel(), weight.contiguous(), layer.bias, name == "lm_head")
            model.set_submodule(name, ours)
            model.get_submodule(name).register_forward_pre_hook(note)
    ours = model(ids).logits[0]
    assert len(ratios) == 49
    return divergence(exact, ours), max(ratios)


def llama_weights(model):
    def paired(linear):  # transformers turns channel i with i + size / 2, and we turn neighbours
        halves = linear.weight.unflatten(0, (-1, 2, model.config.head_dim // 2))
        return halves.transpose(1, 2).flatten(0, 2)

    for index, layer in enumerate(model.model.layers):
        heads, mlp = layer.self_attn, layer.mlp
        weights = {
            "attention_norm": layer.input_layernorm.weight,
            "qkv": torch.cat((paired(heads.q_proj), paired(heads.k_proj), heads.v_proj.weight)),
            "out": heads.o_proj.weight,
            "ffn_norm": layer.post_attention_layernorm.weight,
            "gate_up": torch.cat((mlp.gate_proj.weight, mlp.up_proj.weight)),
            "down": mlp.down_proj.weight,
        }
        yield from ((f"layers.{index}.{part}.weight", x) for part, x in weights.items())
    yield "norm.weight", model.model.norm.weight
    yield "head.weight", model.lm_head.weight


@torch.no_grad()
def measure_llama(tokens):
    """The KL by bits, with the whole model on the kernel, against transformers."""
    model, ids, exact = read_prose(LLAMA, tokens)
    c = model.config
    sizes = (c.hidden_size, c.num_hidden_layers, c.num_attention_heads, c.num_key_value_heads)
    core = CoreConfig(*sizes, c.head_dim, c.intermediate_size, c.vocab_size, c.rms_norm_eps)
    stack = SimpleNamespace(core=core, weight_files=[], core_weights=lambda: llama_weights(model))
    slots = torch.arange(ids.shape[1])[None]
    rotations = sequence_rotations(ids.shape[1], c.head_dim, c.rope_parameters["rope_theta"])
    x, causal = model.model.embed_tokens(ids), slots[:, None] <= slots[..., None]
    inputs = Inputs(x, rotations[None], slots, causal, slots >= 0, slots >= 0)
    backends = {bits: CpuBackend(stack, load_kernel(), bits) for bits in (8, 4)}
    return {
        bits: divergence(exact, backend.forward(inputs, backend.new_cache(*ids.shape))[0])
        for bits, backend in backends.items()
    }


def measure_images(name, images):
    """The KL by bits of the guided distributions, along images that fp32 drew."""
    from support import branch_logits

    pipes = {
        bits: VargenPipeline.from_pretrained(name, device="cpu", precision=precision)
        for bits, precision in {32: "fp32", 8: "int8", 4: "int4"}.items()
    }
    model = pipes[32].model
    prompts = [model.examples[index % len(model.examples)] for index in range(images)]
    grids = pipes[32](prompts, seed=0, method="ar", output_type="tokens").tokens

    def guided(pipe):
        pairs = (branch_logits(pipe, *image) for image in zip(prompts, grids, strict=True))
        return torch.cat([u + (c - u) * model.defaults.guidance_scale for c, u in pairs])

    exact = guided(pipes[32])
    return {bits: divergence(exact, guided(pipes[bits])) for bits in (8, 4)}


if __name__ == "__main__":
    print("GPT-2, int8: {:.4f}; outliers up to {:.0f} times the mean".format(*measure_gpt2(1024)))
    print("SmolLM2, by bits:", measure_llama(1024))
    images = sys.argv[1] if sys.argv[1:] else "mini-photo"
    print(f"{images} with guidance, by bits:", measure_images(images, 20))
