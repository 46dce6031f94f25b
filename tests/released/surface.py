"""Lists vargen's flags, method options and routes. Run at a release, it prints `surface.json`."""

import contextlib
import io
import json
import socket
import sys
from unittest import mock

import typer

from vargen import VargenPipeline
from vargen.cli.app import app


def flags():
    """Each command's flags."""
    root = typer.main.get_command(app)
    return {
        name: sorted(
            flag
            for one in command.params
            for flag in one.opts + one.secondary_opts
            if flag.startswith("-")
        )
        for name, command in {"": root, **root.commands}.items()
    }


def methods():
    """Each method's options."""
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        app(["methods", "--json"], standalone_mode=False)
    listed = map(json.loads, printed.getvalue().splitlines())
    return {method["name"]: sorted(method["options"]) for method in listed}


def demo():
    """The arguments of the demo's routes for programs, in order."""
    from gradio_client import Client

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    found = {}

    def visit(*_):
        info = Client(f"http://127.0.0.1:{port}", verbose=False).view_api(return_format="dict")
        for name in ("/generate", "/race"):
            found[name] = [p["parameter_name"] for p in info["named_endpoints"][name]["parameters"]]

    with mock.patch("vargen.cli.demo._wait", visit):
        app(["demo", "--model", "mini", "--port", str(port)], standalone_mode=False)
    return found


def server():
    """The fields of each route's JSON request and reply, and the names of the metrics."""
    from fastapi.testclient import TestClient

    from vargen.server.app import create_app

    pipe = VargenPipeline.from_pretrained("mini", device="cpu")
    with TestClient(create_app({"mini": pipe}), base_url="http://127.0.0.1") as client:
        page, metrics = client.get("/openapi.json").json(), client.get("/metrics").text

    def fields(schema, path):
        if "$ref" in schema:
            schema = page["components"]["schemas"][schema["$ref"].rpartition("/")[2]]
        for inner in schema.get("anyOf", []) + [schema.get("items")] * ("items" in schema):
            yield from fields(inner, path)
        for name, inner in schema.get("properties", {}).items():
            yield f"{path}.{name}"
            yield from fields(inner, f"{path}.{name}")

    found = {"metrics": [x.split()[2] for x in metrics.splitlines() if "# TYPE vargen:" in x]}
    for path, verbs in page["paths"].items():
        for verb, route in verbs.items():
            parts = {"request": route.get("requestBody", {}), "reply": route["responses"]["200"]}
            found[f"{verb.upper()} {path.partition('{')[0]}"] = [
                field
                for name, part in parts.items()
                for field in fields(
                    part.get("content", {}).get("application/json", {}).get("schema", {}), name
                )
            ]
    return found


if __name__ == "__main__":
    with contextlib.redirect_stdout(sys.stderr):
        surface = {part.__name__: part() for part in (flags, methods, demo, server)}
    print(json.dumps(surface))
