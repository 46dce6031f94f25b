"""What an operator sets and sees: variables, origins, request ids, logs, and no paths."""

import base64
import json
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import typer
from family_kit import save_small_vq
from huggingface_hub.constants import HF_HUB_CACHE
from lm_kit import make_lm, open_lm
from PIL import Image
from server_kit import KEY, eventually, opened, same, server_process, server_thread

from vargen import VargenPipeline
from vargen.cli.app import app

pytestmark = pytest.mark.slow
RELEASE = Path(__file__).parents[1] / "released" / "2aeb560"
GENERATE, ORIGIN = "/v1/images/generations", "http://localhost:3000"
AUTH = {"Authorization": f"Bearer {KEY}"}
PREFLIGHT = {
    "Origin": ORIGIN,
    "Access-Control-Request-Method": "POST",
    "Access-Control-Request-Headers": "authorization,content-type,x-stainless-os",
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Set up by variables alone, with a model and a drafter that lie in a folder called secret."""
    folder = tmp_path_factory.mktemp("secret")
    for name in ("model", "drafter"):
        shutil.copytree(RELEASE / name, folder / name)
    variables = {
        "VARGEN_MODEL": folder / "model",
        "VARGEN_SERVED_MODEL_NAME": "ours",
        "VARGEN_METHOD": f"exact:draft={folder / 'drafter'} ar",
        "VARGEN_API_KEY": f"other {KEY}",
        "VARGEN_ALLOW_ORIGIN": f"{ORIGIN.upper()}/ https://example.com:443",
        "VARGEN_LOG_LEVEL": "debug",
        "VARGEN_MAX_N": 2,
        "VARGEN_PORT": "tcp://127.0.0.1:8000",  # as Kubernetes sets it
    }
    with server_process(folder / "log", **variables) as running:
        running.prompt = VargenPipeline.from_pretrained(RELEASE / "model").model.examples[0]
        yield running


def post(server, **fields):
    return server.http.post(GENERATE, json={"prompt": server.prompt} | fields, headers=AUTH)


def test_every_flag_has_a_variable(server, vargen, monkeypatch):
    assert "from 1 to 2" in post(server, n=3).text
    monkeypatch.setenv("COLUMNS", "200")
    shown = vargen("serve", "--help").out
    for option in typer.main.get_command(app).commands["serve"].params:
        assert "VARGEN_" + option.opts[0][2:].upper().replace("-", "_") in shown
    monkeypatch.setenv("VARGEN_MAX_N", "0")
    assert "--max-n must be" in vargen("serve", status=2).err
    assert "--max-queue must" in vargen("serve", "--max-n", 1, "--max-queue", 0, status=2).err


def test_a_second_device_is_refused():
    command = [sys.executable, "-m", "vargen", "serve", "--port", "0", "--device", "cpu"]
    ended = subprocess.run([*command, "--device=cpu"], capture_output=True, text=True, timeout=120)
    assert ended.returncode == 2 and "--device is given twice" in ended.stderr


def test_no_reply_holds_a_path(server):
    replies = [
        post(server, prompt=f"{server.prompt} qqq", method="exact:draft=./drafter"),
        post(server, prompt=f"{server.prompt} qqq", stream=True, output_format="webp"),
        post(server, prompt="qqq"),
        post(server, size="16x32"),
        post(server, method="code"),
        post(server, method="exact:draft=other"),
        post(server, guidance_power=1),
        post(server, model="other"),
        server.http.get("/v1/models", headers=AUTH),
        server.http.get("/metrics"),
    ]
    assert [reply.status_code for reply in replies] == [200, 200, *[400] * 5, 404, 200, 200]
    assert "./ours" in replies[0].json()["warnings"][0] and "./drafter" in replies[5].text
    for reply in replies:
        assert "secret" not in reply.text
    for reply in replies[:2]:
        picture = base64.b64decode(re.search('"b64_json": "(.*?)"', reply.text)[1])
        assert b"./ours" in picture and b"secret" not in picture


def test_a_picture_is_redrawn_beside_folders_of_the_served_names(server, vargen):
    (drawn,) = post(server, guidance_scale=1.5).json()["data"]
    Path("served.png").write_bytes(base64.b64decode(drawn["b64_json"]))
    shutil.copytree(RELEASE / "model", "ours")
    shutil.copytree(RELEASE / "drafter", "drafter")
    vargen("generate", "--from", "served.png", "--output", "again.png")
    with Image.open("again.png") as again:
        assert same(drawn["b64_json"], again)


@pytest.mark.parametrize("shown", [False, True])
def test_a_model_without_a_served_name_is_called_by_its_folder(shown):
    path = str(RELEASE / "model")
    pipe = VargenPipeline.from_pretrained(path, device="cpu")
    with server_thread({path: pipe}, show_paths=shown) as server:
        reply = server.client.images.generate(prompt=pipe.model.examples[0], model=path)
    assert reply.model == (path if shown else "model")
    assert (json.dumps(path) in opened(reply.data[0].b64_json).info["vargen"]) == shown


def test_a_preflight_needs_no_key_and_only_allowed_origins_pass(server):
    allowed = server.http.options(GENERATE, headers=PREFLIGHT)
    assert (allowed.status_code, allowed.headers["access-control-allow-origin"]) == (200, ORIGIN)
    assert "authorization" in allowed.headers["access-control-allow-headers"]
    other = server.http.options(GENERATE, headers=PREFLIGHT | {"Origin": "http://localhost:1"})
    assert other.is_error and "access-control-allow-origin" not in other.headers
    refused = server.http.get("/v1/models", headers={"Origin": "https://example.com"})
    assert refused.status_code == 401  # and the page can read why
    assert refused.headers["access-control-allow-origin"] == "https://example.com"
    assert "x-request-id" in refused.headers["access-control-expose-headers"]


def test_a_request_id_is_echoed_and_logged(server):
    def call(name, prompt=server.prompt):
        headers = AUTH | {"X-Request-Id": name}
        return server.http.post(GENERATE, json={"prompt": prompt}, headers=headers)

    assert call("good-1").headers["x-request-id"] == "good-1"
    assert call("bad-2", "").headers["x-request-id"] == "bad-2"
    made = [call(name).headers["x-request-id"] for name in ("", "x" * 129)]
    assert len(set(made)) == 2 and all(re.fullmatch("[0-9a-f]{32}", name) for name in made)
    lines = ["DEBUG [good-1] POST", "INFO [good-1] 200 ours", "WARNING [bad-2] 400", made[0]]
    eventually(lambda: all(line in server.log.read_text() for line in lines))


def test_the_openapi_example_is_one_that_the_model_draws(server):
    schemas = server.http.get("/openapi.json").json()["components"]["schemas"]
    (example,) = schemas["Generation"]["examples"]
    assert example["prompt"] == server.prompt != "red apple"
    assert post(server, **example).json()["warnings"] == []


def test_gauges_name_the_model(server):
    page = server.http.get("/metrics").text
    for state in ("waiting", "running", "sending"):
        assert f'vargen:num_requests_{state}{{model="ours"}} 0.0' in page


@pytest.mark.skipif(torch.cuda.is_available(), reason="the replica would start")
def test_the_manuals_replica_takes_a_gpu_or_does_not_start(vargen):
    page = (Path(__file__).parents[2] / "docs" / "server.md").read_text().replace("\\\n", "")
    words = shlex.split(re.search("docker run .*", page)[0])
    assert "--gpus" in words and "--build-arg TORCH_INDEX=" in page
    options = words[words.index("vargen") + 1 :]
    options[options.index("--model") + 1] = "mini"
    assert "cuda" in vargen("serve", "--port", 0, *options, status=2).err.lower()


@pytest.mark.parametrize("key", ["ours", "{folder}", "{folder}/", "from_transformers({folder})"])
def test_a_language_models_paths_are_hidden(tmp_path, key):
    make_lm().save_pretrained(folder := tmp_path / "lm")
    vq = save_small_vq(tmp_path / "vq.pt", codes=64, levels=2)
    pipe = open_lm(folder, tokenizer=vq, unconditional=None)
    with server_thread({key.format(folder=folder): pipe}) as server:
        drawn = server.http.post(GENERATE, json={"prompt": "fox"})
        refused = server.http.post(GENERATE, json={"prompt": "fox", "guidance_scale": 3})
        stored = opened(drawn.json()["data"][0]["b64_json"]).info["vargen"]
        # A tokenizer's encoder is read, and may be found wanting, only at the first edit.
        late = server.service.names.text(f"{vq} or {HF_HUB_CACHE}/vq.pt holds no encoder")
        said = drawn.text + refused.text + server.http.get("/v1/models").text + stored + late
    assert "no unconditional prompt" in refused.text
    assert str(tmp_path) not in said and HF_HUB_CACHE not in said
    assert json.loads(stored)["model"].startswith("from_transformers(./")
