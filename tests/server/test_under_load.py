"""A full queue, clients that leave and an engine that fails. The test decides when steps run."""

import json
import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from server_kit import eventually, metric, same, server_thread

from vargen import Scheduler
from vargen.runtime.call import Call
from vargen.server import replies
from vargen.serving.limits import Limits


@pytest.fixture(scope="module")
def server(mini):
    with server_thread({"mini": mini}, limits=Limits(max_queue=3), batch_size=2) as running:
        yield running


@pytest.fixture
def gate(monkeypatch):
    """While it is shut, steps do nothing."""
    opened, step = threading.Event(), Scheduler.step
    monkeypatch.setattr(Scheduler, "step", lambda *args: step(*args) if opened.wait(0.005) else [])
    yield opened
    opened.set()


def draw(server, seed=0, **options):
    return server.client.images.generate(prompt="fox", extra_body={"seed": seed}, **options)


def test_a_full_queue_refuses_at_once_and_says_when_to_return(server, gate):
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(draw, server, n=2)
        eventually(lambda: metric(server, "num_requests") == 2)
        try:
            with pytest.raises(openai.RateLimitError) as caught:
                draw(server, n=2)
            with pytest.raises(openai.BadRequestError, match="from 1 to 3"):
                draw(server, n=4)  # it would never fit
        finally:
            gate.set()
        assert int(caught.value.response.headers["retry-after"]) >= 1
        assert len(first.result().data) == len(draw(server, n=2).data) == 2


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_aborts_the_work(server, gate, stream):
    aborts, drawn = metric(server, "request_aborts_total"), metric(server, "images_total")
    body = json.dumps({"prompt": "fox", "n": 3, "stream": stream})
    head = f"POST /v1/images/generations HTTP/1.1\r\nHost: a\r\nContent-Length: {len(body)}\r\n\r\n"
    with socket.create_connection(("127.0.0.1", server.http.base_url.port)) as connection:
        connection.sendall((head + body).encode())
        eventually(lambda: metric(server, "num_requests") == 3)
    eventually(lambda: metric(server, "num_requests") == 0)
    gate.set()
    draw(server)
    assert metric(server, "request_aborts_total") == aborts + 1
    assert metric(server, "images_total") == drawn + 1


def test_a_waiting_stream_is_kept_alive(server, gate, monkeypatch):
    monkeypatch.setattr(replies, "KEEP_ALIVE_SECONDS", 0.01)
    body = {"prompt": "fox", "stream": True}
    with server.http.stream("POST", "/v1/images/generations", json=body) as reply:
        lines = reply.iter_lines()
        assert next(lines).startswith(":")
        gate.set()
        assert "event: image_generation.completed" in list(lines)


def test_an_engine_error_fails_its_own_request_alone(server, mini, gate, monkeypatch, caplog):
    job = Call.job

    def unlucky(call, index):
        def fail():
            raise RuntimeError("/private/path")

        made = job(call, index)
        if made.seed == 13:
            object.__setattr__(made.conditioning, "encode", fail)
        return made

    monkeypatch.setattr(Call, "job", unlucky)
    with ThreadPoolExecutor(3) as pool:
        good, bad = pool.submit(draw, server, 1), pool.submit(draw, server, 13)
        streamed = pool.submit(lambda: list(draw(server, 13, stream=True)))
        eventually(lambda: metric(server, "num_requests") == 3)
        gate.set()
    assert same(good.result().data[0].b64_json, mini("fox", seed=1).images[0])
    assert bad.exception().response.headers["x-should-retry"] == "false"
    assert bad.exception().status_code == 500 and "private" not in str(bad.exception())
    assert "failed on this request" in str(streamed.exception())
    assert "/private/path" in caplog.text
    assert server.http.get("/health").status_code == 200


def test_only_a_drafter_that_was_loaded_can_be_named(mini):
    with server_thread({"mini": mini}, methods=["ar", "sjd:window=2,draft=mini"]) as server:
        fields = {"method": "exact:window=3,draft=mini", "seed": 0}
        reply = server.client.images.generate(prompt="fox", extra_body=fields)
        assert same(reply.data[0].b64_json, mini("fox", seed=0).images[0])
        assert draw(server).method == "ar"
        server.service.worker.close()
        assert server.http.get("/health").status_code == 503
        with pytest.raises(openai.InternalServerError, match="has stopped"):
            draw(server)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("--max-n", 0), "--max-n must be"),
        (("--api-key", " "), "--api-key is empty"),
        (("-m", "mini", "-m", "mini"), "once"),
        (("-m", "mini", "-m", "mini-lpd", "--size", 64), "one checkpoint"),
        (("--method", "code"), "does not suit"),
        (("--log-level", "loud"), "Unknown log level"),
        (("--allow-origin", "example.com"), "is no origin"),
        (("--allow-origin", "https://example.com/page"), "is no origin"),
        (("--batch-size", 0), "batch_size"),
    ],
)
def test_mistakes_on_the_command_line(vargen, arguments, message):
    assert message in vargen("serve", "--port", 0, *arguments, status=2).err


def test_a_port_in_use(vargen, server):
    assert "Change --host or" in vargen("serve", "--port", server.http.base_url.port, status=2).err


@pytest.mark.parametrize(("options", "warned"), [((), True), (("--api-key", "k"), False)])
def test_a_public_host_without_a_key_gets_a_warning(vargen, monkeypatch, options, warned):
    monkeypatch.setattr(sys.modules["vargen.cli.serve"], "LOOPBACK", ())
    failed = vargen("serve", "--port", 0, "--method", "code", *options, status=2)
    assert ("Set --api-key" in failed.err) == warned
