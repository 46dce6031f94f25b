"""Small language models over image codes, and what transformers draws with them."""

import torch
import transformers
from diffusers import VQModel

from vargen import VargenPipeline

CODES, GRID, START, NEWLINE, WORDS = range(270, 334), (4, 5), 1, 2, 340
SPECIAL = ["<s>", "<img>", "<eol>"]
SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 128}


def make_lm(kind="qwen3", seed=0, **settings):
    """With large weights, and norms and biases that differ, so that each of them shows."""
    sizes = (
        {"n_embd": 64, "n_layer": 2, "n_head": 4, "n_positions": 64} if kind == "gpt2" else SIZES
    )
    common = {"vocab_size": WORDS, "initializer_range": 0.2, "bos_token_id": 0, "eos_token_id": 0}
    config = transformers.AutoConfig.for_model(kind, **sizes | common | settings)
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        lm = transformers.AutoModelForCausalLM.from_config(config)
        for weight in lm.parameters():
            if weight.ndim == 1:
                weight.data += 0.2 * torch.randn_like(weight)
    return lm.eval()


def make_vq(codes=64):
    blocks = {
        f"{x.lower()}_block_types": [f"{x}{y}Block2D"] * 2
        for x, y in (("Down", "Encoder"), ("Up", "Decoder"))
    }
    with torch.random.fork_rng():
        torch.manual_seed(0)
        vq = VQModel(
            **blocks, block_out_channels=[8, 8], norm_num_groups=4, num_vq_embeddings=codes
        )
        vq.quantize.embedding.weight.data.normal_()
    return vq.eval()


def spell(text):
    return [*(3 + byte for byte in text.encode()), START]


def open_lm(lm, **changes):
    options = {"grid": GRID, "codes": CODES, "prompt": spell, "unconditional": [START]}
    options |= {"device": "cpu", "precision": "fp32"}
    return VargenPipeline.from_transformers(lm, **options | changes)


def draw(pipe, prompt="fox", **options):
    return pipe(prompt, **{"seed": 0, "output_type": "tokens"} | options).tokens[0]


@torch.no_grad()
def greedy_codes(lm, ids, unconditional, codes=CODES, grid=GRID, guidance=3.0):
    """What transformers' own `generate` draws under guidance."""
    ids, count = torch.tensor([ids]), grid[0] * grid[1]
    drawn = lm.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        do_sample=False,
        max_new_tokens=count,
        guidance_scale=guidance,
        negative_prompt_ids=torch.tensor([unconditional]),
        suppress_tokens=sorted({*range(lm.config.vocab_size)} - {*codes}),
        pad_token_id=0,
    )
    return torch.tensor([codes.index(word) for word in drawn[0, -count:].tolist()]).view(grid)
