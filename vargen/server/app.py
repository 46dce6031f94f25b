"""The routes."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from typing import Any

from fastapi import FastAPI, Request
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import RedirectResponse, Response
from starlette.types import Scope

from vargen import __version__
from vargen.pipeline import VargenPipeline
from vargen.server import bodies, schemas
from vargen.server.errors import ApiError, failure
from vargen.server.guard import Guard
from vargen.server.limits import Limits
from vargen.server.pending import PendingRequest
from vargen.server.replies import reply
from vargen.server.served_model import ServedModel, choose_model
from vargen.server.service import Service
from vargen.server.uploads import edit_arguments

MAX_DECODERS = 2  # uploads that are decoded at once; each may take a few hundred megabytes
CLIENT_LEFT = 499  # nobody reads it


def create_app(
    pipelines: Mapping[str, VargenPipeline],
    *,
    methods: Sequence[str] = (),
    api_keys: Sequence[str] = (),
    limits: Limits | None = None,
    batch_size: int | None = None,
) -> FastAPI:
    """The ASGI app for some pipelines, by the names that clients use; the first is the default.

    Args:
        methods: The first that suits a model is its default. Requests may use their drafters.
    """
    service = Service(pipelines, methods, limits or Limits(), batch_size)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        yield
        service.worker.close(finish=False)  # every connection has ended by now

    def refuse(scope: Scope, error: ApiError) -> Response:
        return service.record(scope, error).response()

    async def handle(request: Request, error: Exception) -> Response:
        if isinstance(error, ClientDisconnect):
            return Response(status_code=CLIENT_LEFT)
        if isinstance(error, HTTPException):
            hint = " The base URL ends in /v1; /docs lists the routes." * (error.status_code > 400)
            text = f"{error.detail.rstrip('.')}.{hint}"
            error = ApiError(error.status_code, text, "invalid_request")
        return refuse(request.scope, error if isinstance(error, ApiError) else failure(error))

    app = FastAPI(title="vargen", version=__version__, lifespan=lifespan, redoc_url=None)
    for kind in (ApiError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, handle)
    app.add_middleware(Guard, keys=api_keys, max_body_mb=service.limits.max_body_mb, refuse=refuse)
    app.state.service = service
    _add_image_routes(app, service)
    _add_other_routes(app, service)
    schemas.describe(app, secured=bool(api_keys))
    return app


def _add_image_routes(app: FastAPI, service: Service) -> None:
    documented: dict[str, Any] = {"response_model": schemas.Images}
    decoders = asyncio.Semaphore(MAX_DECODERS)

    @app.post("/v1/images/generations", **documented)
    async def generate(request: Request) -> Response:
        """Draw images for a prompt. With `stream`, the reply is server-sent events."""
        checked = service.check(await bodies.read_generation(request))
        pending = PendingRequest(service, checked, request.receive)
        return await reply(pending, request.scope, "image_generation")

    @app.post("/v1/images/edits", **documented)
    async def edit(request: Request) -> Response:
        """Redraw a part of an image. A raster model sees only what lies above and to the left."""
        service.check_room()
        given, image, mask = await bodies.read_edit(request)
        checked = service.check(given)
        async with decoders:
            service.check_room()
            sizes = checked.native, service.limits.max_pixels
            more, notes = await asyncio.to_thread(
                edit_arguments, image, mask, given.image_task, *sizes
            )
        checked.arguments |= more
        checked.notes += notes
        pending = PendingRequest(service, checked, request.receive)
        return await reply(pending, request.scope, "image_edit")


def _add_other_routes(app: FastAPI, service: Service) -> None:
    def card(served: ServedModel) -> schemas.ModelCard:
        return schemas.ModelCard(
            id=served.name,
            created=service.created,
            size="{}x{}".format(*served.size),
            default_method=str(served.methods[0]),
            methods=served.method_names(),
        )

    cards = {served.name: card(served) for served in service.models}

    @app.get("/v1/models")
    async def models() -> schemas.ModelList:
        """The models that were loaded at the start."""
        return schemas.ModelList(data=list(cards.values()))

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> schemas.ModelCard:
        """One of them."""
        return cards[choose_model(service.models, name).name]

    @app.head("/health", include_in_schema=False)
    @app.get("/health")
    async def health() -> Response:
        """200 while the engine takes work, and otherwise 503."""
        return Response(status_code=200 if service.worker.alive else 503)

    @app.get("/metrics")
    async def metrics() -> Response:
        """For Prometheus."""
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.get("/", include_in_schema=False)
    async def home() -> Response:
        return RedirectResponse("docs")
