"""Starts servers on loopback for the tests."""

import base64
import io
import os
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import openai
import uvicorn
from PIL import Image

from vargen.server import process
from vargen.server.app import create_app

KEY = "test-key"


def connect(url):
    http = openai.DefaultHttpxClient(base_url=url.removesuffix("/v1"), trust_env=False, timeout=120)
    client = openai.OpenAI(base_url=url, api_key=KEY, max_retries=0, http_client=http)
    return SimpleNamespace(url=url, client=client, http=http)


@contextmanager
def server_process(log, *arguments, **variables):
    """`vargen serve` as users run it."""
    command = [sys.executable, "-m", "vargen", "serve", "--port", "0", "--device", "cpu"]
    env = os.environ | {name: str(value) for name, value in variables.items()}
    with (
        log.open("w") as errors,
        subprocess.Popen(
            [*command, *arguments], stdout=subprocess.PIPE, stderr=errors, env=env
        ) as running,
    ):
        try:
            url = running.stdout.readline().decode().strip()
            assert url, log.read_text()
            server = connect(url)
            server.process, server.log = running, log
            with server.http:
                yield server
        finally:
            running.kill()


@contextmanager
def server_thread(pipelines, **options):
    """The same app in this process, where a test can hold up or break its engine."""
    app = create_app(pipelines, **options)
    running = uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none"))
    with process.bind("127.0.0.1", 0) as bound:
        bound.listen()
        thread = threading.Thread(target=running.run, args=([bound],), daemon=True)
        thread.start()
        server = connect(process.base_url(bound))
        server.service = app.state.service
        try:
            with server.http:
                yield server
        finally:
            running.should_exit = True
            thread.join(60)


def opened(encoded):
    return Image.open(io.BytesIO(base64.b64decode(encoded)))


def same(encoded, image):
    return np.array_equal(opened(encoded), image)


def png(image):
    data = io.BytesIO()
    image.save(data, "PNG")
    return data.getvalue()


def metric(server, name):
    lines = server.http.get("/metrics").text.splitlines()
    return sum(float(line.split()[-1]) for line in lines if line.startswith(f"vargen:{name}"))


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)
