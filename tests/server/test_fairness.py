"""One client cannot hurt the others, nor keep a real `vargen serve` from stopping."""

import json
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import openai
import pytest
from server_kit import eventually, metric, server_process

pytestmark = pytest.mark.slow
GENERATE = "/v1/images/generations"
# Some megabytes, which is more than the sockets between the two processes hold.
LARGE = {"prompt": "fox", "n": 3, "size": "3000x3000"}


@contextmanager
def slowed(folder, *options):
    plugin = Path(__file__).with_name("slow_plugin.py")
    with server_process(folder / "log", *options, VARGEN_PLUGIN=plugin, NOTES=folder) as server:
        server.hold = folder / "hold"
        yield server


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    options = ("--max-schedulers", "2", "--max-queue", "7", "--batch-size", "2")
    with slowed(tmp_path_factory.mktemp("serve"), *options, "--client-timeout", "4") as server:
        yield server


@pytest.fixture
def server(running):
    yield running
    running.hold.unlink(missing_ok=True)
    eventually(lambda: metric(running, "num_requests") == 0)


def draw(server, n=1, **fields):
    return server.client.images.generate(prompt="fox", n=n, extra_body={"seed": 0} | fields)


def send(server, fields, missing=0, route=GENERATE):
    """A connection that has sent a request, but for its last bytes, and that reads nothing."""
    body = json.dumps(fields)
    head = f"POST {route} HTTP/1.1\r\nHost: a\r\nContent-Length: {len(body)}\r\n\r\n"
    connection = socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    connection.connect(("127.0.0.1", server.http.base_url.port))
    connection.sendall((head + body[: len(body) - missing]).encode())
    return connection


def dropped(server, deed):
    return server.log.read_text().count(f"Dropped a client that did not {deed}")


def test_a_costly_method_gets_its_share_of_time_and_not_of_steps(server):
    server.hold.touch()
    with send(server, {"prompt": "fox", "method": "slow:window=2"}):
        eventually(lambda: server.hold.stat().st_size > 3)
        before = server.hold.stat().st_size
        (quick,) = draw(server).data
        assert server.hold.stat().st_size - before < quick.steps / 4


def test_evicted_decoders_are_freed(server):
    counts = []
    for window, values in ((3, range(1, 3)), (4, range(3, 9))):
        for k in values:
            draw(server, method=f"lantern:k={k},window=2")
        draw(server, method=f"slow:window={window}")
        counts.append(int(server.hold.with_name("caches").read_text()))
    assert counts[0] >= counts[1] > 0


def test_a_stream_that_waits_for_a_scheduler_is_answered_at_once(server):
    server.hold.touch()
    with ExitStack() as others:
        for window in (1, 2):
            others.enter_context(send(server, {"prompt": "fox", "method": f"slow:window={window}"}))
        eventually(lambda: metric(server, "num_requests_running") == 2)
        with pytest.raises(openai.BadRequestError, match="knows no word"):
            server.client.images.generate(prompt="qqq", stream=True)
        with server.http.stream("POST", GENERATE, json={"prompt": "fox", "stream": True}) as reply:
            lines = reply.iter_lines()
            assert next(lines) == ": waiting"
            began = time.monotonic()
            assert metric(server, "num_requests_waiting") == 1
            waited = time.monotonic() - began
            others.close()
            (data,) = [line for line in lines if line.startswith("data: ")]
    assert json.loads(data[6:])["queue_seconds"] > waited


def test_unread_replies_fill_the_queue_until_they_time_out(server):
    aborts, before = metric(server, "request_aborts_total"), dropped(server, "read")
    with send(server, LARGE), send(server, LARGE):
        eventually(lambda: metric(server, 'num_requests_sending{model="mini"}') == 6)
        with pytest.raises(openai.RateLimitError, match="7 images is full"):
            draw(server, n=2)
        eventually(lambda: metric(server, "num_requests") == 0)
        assert dropped(server, "read") == before + 2
    assert metric(server, "request_aborts_total") == aborts + 2
    assert len(draw(server, n=2).data) == 2


def test_uploads_that_are_arriving_count_against_the_queue(server):
    def status():
        return server.http.post("/v1/images/edits", json={}).status_code

    with ExitStack() as uploads:
        for _ in range(7):
            uploads.enter_context(send(server, {"prompt": "fox"}, 1, "/v1/images/edits"))
        eventually(lambda: status() == 429)
    eventually(lambda: status() == 400)


def test_a_long_wait_for_the_server_is_not_the_clients_stall(tmp_path):
    with slowed(tmp_path, "--client-timeout", "0.5") as server, ThreadPoolExecutor(1) as pool:
        server.hold.touch()
        waiting = pool.submit(draw, server, method="slow:window=2")
        with send(server, {"prompt": "fox"}, missing=1):
            eventually(lambda: dropped(server, "send") and server.hold.stat().st_size > 10)
        server.hold.unlink()
        assert waiting.result().data[0].seconds > 1

        server.hold.touch()  # and a second signal does not wait
        with send(server, {"prompt": "fox", "method": "slow:window=2"}):
            eventually(lambda: server.hold.stat().st_size)
            server.process.send_signal(signal.SIGTERM)
            eventually(lambda: server.http.get("/health").status_code == 503)
            server.process.send_signal(signal.SIGTERM)
            assert server.process.wait(60) == 128 + signal.SIGTERM


@pytest.mark.skipif(not hasattr(signal, "SIGHUP"), reason="Windows has no such signals")
@pytest.mark.parametrize(("name", "stall"), [("SIGTERM", "read"), ("SIGHUP", "send")])
def test_a_signal_finishes_accepted_work_and_drops_a_stalled_client(tmp_path, name, stall):
    with slowed(tmp_path, "--client-timeout", "3") as server, ThreadPoolExecutor(1) as pool:
        expected = draw(server, method="slow:window=2").data[0].b64_json
        server.hold.touch()
        accepted = pool.submit(draw, server, method="slow:window=2")
        with send(server, LARGE, missing=stall == "send"):
            eventually(lambda: metric(server, "num_requests") == (4 if stall == "read" else 1))
            server.process.send_signal(getattr(signal, name))
            eventually(lambda: server.http.get("/health").status_code == 503)
            with pytest.raises(openai.InternalServerError, match="is stopping") as refused:
                draw(server)
            assert refused.value.status_code == 503
            server.hold.unlink()
            assert accepted.result().data[0].b64_json == expected
            assert server.process.wait(60) == 0
    assert dropped(server, stall) == 1 and "Traceback" not in server.log.read_text()
