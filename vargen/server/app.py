"""The routes."""

from __future__ import annotations

import time
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from functools import partial

from fastapi import FastAPI, Request
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import RedirectResponse, Response

from vargen import __version__
from vargen.acceleration import method_names
from vargen.pipeline import VargenPipeline
from vargen.server import bodies, schemas
from vargen.server.guard import Guard
from vargen.server.replies import Reply
from vargen.server.service import ApiService
from vargen.server.uploads import Uploaded
from vargen.serving.limits import Limits


def create_app(
    pipelines: Mapping[str, VargenPipeline],
    *,
    methods: Sequence[str] = (),
    api_keys: Sequence[str] = (),
    limits: Limits | None = None,
    batch_size: int | None = None,
    allow_origins: Sequence[str] = (),
    show_paths: bool = False,
) -> FastAPI:
    """The ASGI app for some pipelines; see `Service`, and the flags of `vargen serve`."""
    service = ApiService(pipelines, limits or Limits(), methods, batch_size, show_paths=show_paths)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        yield
        service.worker.close()  # every connection has ended by now

    async def refuse(request: Request, error: Exception) -> Response:
        return service.refusal(request.scope, error).response()

    app = FastAPI(title="vargen", version=__version__, lifespan=lifespan, redoc_url=None)
    app.add_exception_handler(HTTPException, refuse)
    app.add_middleware(Guard, service=service, keys=api_keys)
    if allow_origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=allow_origins,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            expose_headers=["x-request-id", "x-should-retry", "retry-after"],
        )
    app.state.service = service

    @app.post("/v1/images/generations", response_model=schemas.Images)
    async def generate(http: Request) -> Response:
        """Draw images for a prompt. With `stream`, the reply is server-sent events."""
        given = await bodies.read_generation(http)
        return Reply(service, given, *service.read(given))

    @app.post("/v1/images/edits", response_model=schemas.Images)
    async def edit(http: Request) -> Response:
        """Redraw a part of an image. A raster model sees only what lies above and to the left."""
        with service.uploading():
            upload = Uploaded(service.limits, *await bodies.read_edit(http))
            asked = service.read(given := upload.given, given.pastes)
            request, size = await service.run_large(partial(upload.prepare, *asked))
            return Reply(service, given, request, size, upload)

    cards = {
        name: schemas.ModelCard(
            id=name,
            created=int(time.time()),
            size="{}x{}".format(*served.size),
            default_method=service.names.method(served.methods[0]),
            methods=method_names(served.pipe.model),
        )
        for name, served in service.models.items()
    }

    @app.get("/v1/models")
    async def models() -> schemas.ModelList:
        """The models that were loaded at the start."""
        return schemas.ModelList(data=list(cards.values()))

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> schemas.ModelCard:
        """One of them."""
        return cards[service.model(name).name]

    @app.head("/health", include_in_schema=False)
    @app.get("/health")
    async def health() -> Response:
        """200 while the server takes work, and otherwise 503."""
        return Response(status_code=503 if service.stopping or service.worker.closed else 200)

    @app.get("/metrics")
    async def metrics() -> Response:
        """For Prometheus."""
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.get("/", include_in_schema=False)
    async def home() -> Response:
        return RedirectResponse("docs")

    examples = service.model(None).pipe.model.examples
    schemas.describe(app, next(iter(examples), "a photograph of a fox"), secured=bool(api_keys))
    return app
