"""The demo through gradio_client, and its command."""

import base64
import io
import json
import socket
import statistics
import sys
from types import SimpleNamespace

import httpx
import pytest
from gradio_client import Client
from gradio_client.exceptions import AppError
from held import PATIENCE, Held, holding, until
from PIL import Image
from toy import toy_pipeline

from vargen import VargenError
from vargen.demo.reports import read_report
from vargen.demo.server import MAX_BODY_BYTES, serving
from vargen.demo.service import DemoService
from vargen.png import read_settings


def make_run(folder, page="<h1>A report</h1>"):
    folder.mkdir(exist_ok=True)
    (folder / "report.json").write_text(json.dumps({"format_version": 1}))
    (folder / "report.html").write_text(page)
    return folder


def file_of(record):
    return io.BytesIO(base64.b64decode(record["png"]))


def pixels(record):
    return Image.open(file_of(record)).tobytes()


@pytest.fixture(scope="module")
def site(mini, tmp_path_factory):
    folder = tmp_path_factory.mktemp("gradio")
    service = DemoService(
        {"mini": mini, "held": Held(mini.model), "toy": toy_pipeline(rows=4, columns=6)}
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GRADIO_TEMP_DIR", str(folder))
        with holding(), serving(service) as address:
            client = Client(address, verbose=False, analytics_enabled=False)
            yield SimpleNamespace(address=address, client=client, service=service, folder=folder)
            client.close()


def test_images_are_the_pipelines_and_hold_their_settings(site, mini):
    options = {"method": "zipar:window=2", "seed": 5, "temperature": 0.7, "top_k": 50}
    reply = site.client.predict("fox", images=2, api_name="/generate", **options)
    expected = mini("fox", num_images_per_prompt=2, **options)
    assert (reply["state"], reply["warnings"]) == ("done", [])
    assert list(map(pixels, reply["images"])) == [image.tobytes() for image in expected.images]
    assert [read_settings(file_of(one)) for one in reply["images"]] == expected.settings
    assert [one["steps"] for one in reply["images"]] == [stats.steps for stats in expected.stats]
    assert not [path for path in site.folder.rglob("*") if path.is_file()]


def test_eight_visitors_get_their_own_images_and_warnings(site, mini):
    method = "zipar:window=1"
    visitors = [Client(site.address, verbose=False, analytics_enabled=False) for _ in range(8)]
    jobs = [
        visitor.submit(f"fox qq{seed}", method=method, seed=seed, api_name="/generate")
        for seed, visitor in enumerate(visitors)
    ]
    expected = mini("fox", method=method, seed=0, num_images_per_prompt=8).images
    assert len({image.tobytes() for image in expected}) == 8
    for seed, job in enumerate(jobs):
        reply = job.result(PATIENCE)
        assert pixels(reply["images"][0]) == expected[seed].tobytes()
        (warning,) = reply["warnings"]
        assert f"qq{seed}" in warning
        visitors[seed].close()


def test_a_preview_arrives_and_cancelling_frees_the_worker(site):
    job = site.client.submit("fox", model="held", method="ar", api_name="/generate")

    def halfway():
        frames = [frame for reply in job.outputs()[-1:] for frame in reply["images"]]
        if frames and frames[0]["png"] and frames[0]["settled"] == 0.5:
            alpha = Image.open(file_of(frames[0])).getchannel("A")
            return alpha.getbbox() == (0, 0, 64, 32)

    until(halfway)
    with pytest.raises(AppError, match="limits exact's window"):  # at once, not after the queue
        site.client.predict("fox", method="exact:window=65", api_name="/generate")
    job.cancel()
    until(lambda: site.service.worker.load() == [])


@pytest.mark.parametrize(("right", "identical"), [(None, True), ("zipar:window=1", False)])
def test_race(site, right, identical):
    reply = site.client.predict("a", model="toy", right=right, seed=3, api_name="/race")
    toy = site.service.models["toy"].pipe
    assert [lane["method"] for lane in reply["lanes"]] == ["ar", right or "exact"]
    for lane in reply["lanes"]:
        assert pixels(lane) == toy("a", method=lane["method"], seed=3).images[0].tobytes()
        assert len(lane["times"]) == lane["steps"]
        assert lane["times"] == sorted(lane["times"])
        assert lane["times"][-1] == lane["seconds"] == statistics.median(lane["runs"])
    assert reply["identical"] is identical


def test_a_models_error_is_a_message_with_no_markup(site):
    with pytest.raises(AppError, match="knows no word of the prompt '&lt;qq&gt;'"):
        site.client.predict("<qq>", api_name="/generate")


def test_it_is_private_and_serves_no_file(site):
    assert site.address.startswith("http://127.0.0.1:")
    (shared := site.folder / "left-by-another-app.txt").write_text("private")
    with httpx.Client(base_url=site.address, trust_env=False) as web:
        assert web.get("config").json()["analytics_enabled"] is False
        assert web.get(f"gradio_api/file={shared}").status_code == 403
        assert web.post("gradio_api/upload", files={"files": b"text"}).status_code == 403
        refusal = web.post("gradio_api/queue/join", json={"data": ["x" * MAX_BODY_BYTES]})
        assert refusal.status_code == 413 and "Shorten it" in refusal.json()["error"]
    shared.unlink()


def test_a_report_must_lie_in_its_run(tmp_path):
    run = make_run(tmp_path / "run")
    assert read_report(run) == "<h1>A report</h1>"
    (run / "report.html").rename(tmp_path / "elsewhere.html")
    (run / "report.html").symlink_to(tmp_path / "elsewhere.html")
    with pytest.raises(VargenError, match="outside the run"):
        read_report(run)


def test_the_command_serves_until_interrupted(vargen, monkeypatch, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert "port is taken" in vargen("demo", "-m", "mini", "--port", port, status=2).err
    pages = []

    def visit():
        pages.append(httpx.get(f"http://127.0.0.1:{port}/config", trust_env=False).text)
        raise KeyboardInterrupt

    monkeypatch.setattr("vargen.cli.demo._wait", visit)
    result = vargen("demo", "--port", port, "--run", make_run(tmp_path / "run"))
    assert result.lines == [f"http://127.0.0.1:{port}/"]
    assert all(text in pages[0] for text in ("A report", "mini-lpd", "mini-photo"))
    socket.create_server(("127.0.0.1", port)).close()  # it has let go of the port


def test_mistakes_on_the_command_line(vargen, monkeypatch):
    assert "no finished benchmark run" in vargen("demo", "--run", "nowhere", status=2).err
    assert "65535" in vargen("demo", "--port", 70000, status=2).err
    assert "exactly one --model" in vargen("demo", "--size", 256, status=2).err
    monkeypatch.setitem(sys.modules, "gradio", None)
    assert "pip install '.[demo]'" in vargen("demo", status=2).err
