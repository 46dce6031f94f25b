"""Small checkpoints of each published family, and a stand-in for the hub."""

import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import torch
from conformance import synthetic
from safetensors.torch import save_file

from vargen.acceleration import parse_method, ready_methods
from vargen.tokenizers.vqgan import VQShape

CASES = Path(__file__).parent / "conformance"


def read_case(name):
    """A conformance case's description, and its arrays as tensors."""
    case = json.loads((CASES / f"{name}.json").read_text())
    with np.load(CASES / f"{name}.npz") as arrays:
        return case, {key: torch.from_numpy(arrays[key]) for key in arrays}


def case_weights(name):
    case, _ = read_case(name)
    return synthetic.state_dict(case["shapes"], case["salt"])


def save_case(name, path):
    """Write a case's weights as LlamaGen publishes its files."""
    torch.save({"model": case_weights(name)}, path)
    return path


def save_small_vq(path, codes=256, levels=5):
    shape = VQShape(widths=(32,) * levels, blocks=1, latent=16, codes=codes)
    torch.save({"model": synthetic.state_dict(shape.shapes(), path.name)}, path)
    return path


def save_weights(case, path, wrapper=None):
    """Write the model that a case's description, or one nested in it, has the shapes of."""
    weights = synthetic.state_dict(case["shapes"], case["salt"])
    torch.save({wrapper: weights} if wrapper else weights, path)
    return path


def assert_close(actual, expected, error=1e-4):
    torch.testing.assert_close(actual, expected, rtol=0, atol=error)


def assert_logits(actual, expected, precision):
    """int8 may shift all of a token's logits alike, and is judged against their spread."""
    if precision == "fp32":
        return assert_close(actual, expected)
    error = actual - expected
    error -= error.mean(-1, keepdim=True)
    assert 0 < error.std() < 0.07 * expected.std()
    assert error.abs().max() < 0.4 * expected.std()


def save_text_tokenizer(folder, special):
    """A byte-level tokenizer.json, DeepSeek's kind, whose special tokens come first."""
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = [*special, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({word: index for index, word in enumerate(words)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.add_special_tokens(special)
    tokenizer.save(str(folder / "tokenizer.json"))
    return tokenizer


def save_t5(folder):
    from transformers import T5Config, T5EncoderModel

    sizes = {"vocab_size": 300, "d_model": 32, "d_kv": 8, "d_ff": 16, "num_layers": 1}
    t5 = T5EncoderModel(T5Config(**sizes, num_heads=2)).eval()
    t5.save_pretrained(folder)
    save_text_tokenizer(folder, ["<pad>", "</s>"])
    return t5


def edit_config(folder, change):
    config = json.loads((folder / "config.json").read_text())
    change(config)
    (folder / "config.json").write_text(json.dumps(config))


def assert_every_method_runs(pipe, prompts, **size):
    """Each fills the grid; those that promise plain sampling's distribution agree when greedy."""
    options = {"seed": 0, "batch_size": len(prompts), "output_type": "tokens", **size}
    plain, greedy = (pipe(prompts, method="ar", temperature=t, **options).tokens for t in (None, 0))
    for name in ready_methods(pipe.model):
        tokens, guarantee = (
            pipe(prompts, method=name, **options).tokens,
            parse_method(name).guarantee,
        )
        assert tokens.shape == plain.shape, name
        assert 0 <= tokens.min() < tokens.max() < pipe.model.code_count, name
        if guarantee == "seed-identical":
            assert torch.equal(tokens, plain), name
        if guarantee == "lossless":
            assert torch.equal(
                pipe(prompts, method=name, temperature=0, **options).tokens, greedy
            ), name


class _HubHandler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self._answer(with_body=False)

    def do_GET(self):
        self._answer(with_body=True)

    def _answer(self, with_body):
        hub = self.server
        repo, _, rest = self.path.lstrip("/").partition("/resolve/")
        revision, _, name = rest.partition("/")
        commit, repos = hub.commit, hub.repos
        if revision not in ("main", commit):
            commit, repos = hub.revisions.get(revision, (None, {}))
        if name:
            hub.tokens.add(self.headers["Authorization"])
            hub.requests.append((self.command, f"{repo}/{name}"))
        data = repos.get(repo, {}).get(name)
        if hiccup := next(hub.hiccups.get((self.command, name), iter(())), None):
            status, code = hiccup, None
        elif repo in hub.refusals:
            status, code = hub.refusals[repo]
        elif commit is None:
            status, code = 404, "RevisionNotFound"
        elif data is None:
            status, code = 404, "EntryNotFound" if repo in hub.repos else "RepoNotFound"
        else:
            status, code = 200, None
        self.send_response(status)
        self.send_header("X-Repo-Commit", commit or hub.commit)
        self.send_header("Content-Length", str(len(data) if status == 200 else 0))
        if code:
            self.send_header("X-Error-Code", code)
        if status != 200 and hub.explanation:
            self.send_header("X-Error-Message", hub.explanation)
        if status == 200:
            self.send_header("ETag", f'"{hashlib.sha256(data).hexdigest()}"')
        self.end_headers()
        if status == 200 and with_body and name not in hub.broken:
            self.wfile.write(data)

    def log_message(self, *_):
        pass


class StandInHub(ThreadingHTTPServer):
    """Serves `repos[repo][name]` on loopback. Downloads of the names in `broken` break off."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _HubHandler)
        self.repos, self.refusals, self.broken, self.requests = {}, {}, set(), []
        self.commit, self.tokens = "1" * 40, set()
        self.revisions = {}  # by name, those beside main: (commit, repos)
        self.hiccups = {}  # by (verb, name), an iterator of statuses; None lets a request pass
        self.explanation = None

    def publish(self, repo, folder):
        self.repos[repo] = {file.name: file.read_bytes() for file in folder.iterdir()}

    def downloads(self):
        return [name for verb, name in self.requests if verb == "GET"]

    def stop(self):
        self.shutdown()
        self.server_close()


@contextmanager
def stand_in_hub(monkeypatch, cache):
    """Point the hub's client at an empty stand-in, with an empty cache."""
    from huggingface_hub import constants

    hub = StandInHub()
    threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
    endpoint = f"http://127.0.0.1:{hub.server_port}"
    for name, value in {
        "ENDPOINT": endpoint,
        "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(cache),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
    }.items():
        monkeypatch.setattr(constants, name, value)
    try:
        yield hub
    finally:
        hub.stop()


def save_adapter(folder, layer, shape, **config):
    """A LoRA of one layer, in PEFT's layout. Returns what it adds."""
    folder.mkdir(exist_ok=True)
    generator = torch.Generator().manual_seed(0)
    sizes = ((2, shape[1]), (shape[0], 2))  # of eighths, so that their product is exact
    down, up = (torch.randint(-8, 9, size, generator=generator) / 8 for size in sizes)
    stem = f"base_model.model.{layer}.lora_"
    save_file(
        {f"{stem}A.weight": down, f"{stem}B.weight": up}, folder / "adapter_model.safetensors"
    )
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 2} | config
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return up @ down
