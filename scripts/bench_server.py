"""Measures what `vargen serve` costs over the Python API, on loopback.

    python scripts/bench_server.py [--model mini] [--only throughput sharing ...]

Python and the server take turns on the same prompts and seeds. The clients are threads of this
process, so their work comes out of the same cores.
"""

from __future__ import annotations

import argparse
import http.client
import json
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Any
from urllib.parse import urlsplit

import psutil

from vargen import VargenPipeline

PARTS = ("throughput", "latency", "sharing", "memory", "evictions")


class Server:
    """A running `vargen serve`, with one kept connection for each client thread."""

    def __init__(self, port: int, pid: int, clients: int) -> None:
        self.port, self.process = port, psutil.Process(pid)
        self._pool, self._own = ThreadPoolExecutor(clients), threading.local()

    def post(self, body: dict[str, Any]) -> int:
        if not hasattr(self._own, "connection"):
            self._own.connection = http.client.HTTPConnection("127.0.0.1", self.port)
        headers = {"Content-Type": "application/json"}
        self._own.connection.request("POST", "/v1/images/generations", json.dumps(body), headers)
        reply = self._own.connection.getresponse()
        reply.read()
        return reply.status

    def draw(self, bodies: Sequence[dict[str, Any]]) -> None:
        """Each client sends its next request when it has its last reply."""
        if failed := set(self._pool.map(self.post, bodies)) - {200}:
            raise SystemExit(f"The server answered {failed}.")


@contextmanager
def serving(options: argparse.Namespace) -> Iterator[Server]:
    command = [sys.executable, "-m", "vargen", "serve", "--port", "0", "--model", options.model]
    command += ["--batch-size", str(options.clients)]
    command += ["--method", options.method] if options.method else []
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        try:
            assert process.stdout
            if not (port := urlsplit(process.stdout.readline().decode().strip()).port):
                raise SystemExit(f"The server did not start. Try: {' '.join(command)}")
            yield Server(port, process.pid, options.clients)
        finally:
            process.terminate()


def requests(pipe: VargenPipeline, count: int, first: int = 0) -> list[dict[str, Any]]:
    examples = pipe.model.examples
    return [{"prompt": examples[i % len(examples)], "seed": i} for i in range(first, first + count)]


def seconds(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def spread(values: Sequence[float]) -> dict[str, float]:
    low, median, high = statistics.quantiles(values, method="inclusive")
    return {"median": round(median, 3), "q1": round(low, 3), "q3": round(high, 3)}


def throughput(pipe: VargenPipeline, server: Server, options: argparse.Namespace) -> object:
    """Images a second: one offline call with a lane for each client, against the clients."""
    bodies = requests(pipe, options.images)
    prompts = [body["prompt"] for body in bodies]
    offline = partial(pipe, prompts, seed=0, method=options.method, batch_size=options.clients)
    turns = [
        (options.images / seconds(offline), options.images / seconds(partial(server.draw, bodies)))
        for _ in range(options.rounds + 1)
    ][1:]
    return {
        "offline_images_per_second": spread([ours for ours, _ in turns]),
        "server_images_per_second": spread([served for _, served in turns]),
        "ratio": spread([served / ours for ours, served in turns]),
    }


def latency(pipe: VargenPipeline, server: Server, options: argparse.Namespace) -> object:
    """Milliseconds for one image: a Python call, against one client's request."""
    turns = [
        (
            1000 * seconds(partial(pipe, **body, method=options.method)),
            1000 * seconds(partial(server.post, body)),
        )
        for body in requests(pipe, options.singles + 5)
    ][5:]
    return {
        "python_ms": spread([ours for ours, _ in turns]),
        "server_ms": spread([served for _, served in turns]),
        "added_ms": spread([served - ours for ours, served in turns]),
    }


def sharing(pipe: VargenPipeline, server: Server, options: argparse.Namespace) -> object:
    """Milliseconds for a request alone, and while another client's costly images are drawn."""
    alone: list[float] = []
    beside: list[float] = []
    with ThreadPoolExecutor(1) as other:
        for body in requests(pipe, options.rounds + 1):
            alone += [1000 * seconds(partial(server.post, body)) for _ in range(3)]
            costly = other.submit(server.draw, [body | {"method": options.costly}])
            time.sleep(0.05)
            while not costly.done():
                beside.append(1000 * seconds(partial(server.post, body)))
            costly.result()
    usual = statistics.median(alone)
    return {
        "alone_ms": spread(alone),
        "beside_ms": spread(beside),
        "ratio": spread([taken / usual for taken in beside]),
        "worst_ratio": round(max(beside) / usual, 2),
    }


def evictions(pipe: VargenPipeline, server: Server, options: argparse.Namespace) -> object:
    """The server's resident megabytes over 100 requests that each need a new scheduler."""
    sizes = {}
    for k, body in enumerate(requests(pipe, 100), 1):
        server.draw([body | {"method": f"lantern:k={k}"}])
        if k % 10 == 0:
            sizes[k] = round(server.process.memory_info().rss / 1e6, 1)
    return {"resident_mb": sizes}


def memory(pipe: VargenPipeline, server: Server, options: argparse.Namespace) -> object:
    """The server's resident megabytes after each tenth of the requests.

    Some are streamed, some are resized, and some get a warning that no other gets.
    """
    sizes, part = {}, options.requests // 10
    for done in range(0, part * 10, part):
        bodies = requests(pipe, part, done)
        for body in bodies[::10]:
            body |= {"stream": True, "partial_images": 1}
        for body in bodies[1::10]:
            body["size"] = "{1}x{0}".format(*(2 * n * pipe.model.scale for n in pipe.model.grid))
        for body in bodies[2::50] if hasattr(pipe.model, "vocabulary") else ():
            body["prompt"] += f" zq{body['seed']}"
        server.draw(bodies)
        sizes[done + part] = round(server.process.memory_info().rss / 1e6, 1)
    return {"resident_mb": sizes}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="mini")
    parser.add_argument("--method", help="By default the model's.")
    parser.add_argument("--costly", default="lantern++:window=58", help="The other's method.")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--clients", type=int, default=16)
    parser.add_argument("--images", type=int, default=64, help="In a round of throughput.")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--singles", type=int, default=40, help="Requests that are timed alone.")
    parser.add_argument("--requests", type=int, default=5000, help="For the memory test.")
    given = parser.parse_args()
    pipeline = VargenPipeline.from_pretrained(given.model)
    with serving(given) as running:
        for measure in (throughput, latency, sharing, memory, evictions):
            if measure.__name__ in given.only:
                print(json.dumps({measure.__name__: measure(pipeline, running, given)}), flush=True)
