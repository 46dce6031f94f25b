"""The fields of requests and replies. The OpenAPI page is made from them."""

from __future__ import annotations

from typing import Any, Literal

from fastapi import FastAPI
from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator
from pydantic.json_schema import models_json_schema

# OpenAI's options that no model here has.
IGNORED = ("quality", "style", "moderation", "complexity", "input_fidelity")
IGNORED_IDS = ("user", "safety_identifier")


class Generation(BaseModel):
    """OpenAI's fields, then vargen's. Sampling defaults come from the model."""

    model_config = ConfigDict(
        extra="forbid", json_schema_extra={"examples": [{"prompt": "red apple", "seed": 7}]}
    )

    prompt: str | int = Field(description="Text, or a class's name or id.")
    model: str | None = Field(None, description="An id of /v1/models, or one of OpenAI's names.")
    n: int = 1
    size: str = Field(
        "auto", description="WIDTHxHEIGHT, or auto for the model's own, or an edit's."
    )
    response_format: Literal["b64_json", "url"] = Field("b64_json", description="url: a data URL.")
    output_format: Literal["png", "jpeg", "webp"] = "png"
    output_compression: int = Field(100, ge=0, le=100, description="The quality of JPEG and WebP.")
    stream: bool = False
    background: Literal["auto", "opaque", "transparent"] = Field(
        "auto", description="Not the last."
    )
    store: bool = Field(False, description="It must be false: the server stores nothing.")
    partial_images: int = Field(0, ge=0, le=3, description="Previews of each image in a stream.")

    seed: int | None = Field(None, description="Image i uses seed + i. Omitted or -1: random.")
    method: str | None = Field(None, description="NAME or NAME:key=value,key=value.")
    negative_prompt: str | None = None
    guidance_scale: float | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    guidance_interval: int | None = None
    guidance_power: float | None = None
    second_guidance_scale: float | None = None
    second_temperature: float | None = None
    decoder_steps: int | None = None
    decoder_guidance_scale: float | None = None

    @model_validator(mode="before")
    @classmethod
    def _without_unset(cls, given: Any) -> Any:
        """Clients send null, and forms send nothing, for a field that is not set."""
        if not isinstance(given, dict):
            return given
        for key, value in given.items():
            if (
                isinstance(value, bool)
                and key in cls.model_fields
                and key not in ("stream", "store")
            ):
                raise ValueError(f"{key} cannot be true or false")
        return {
            key: value
            for key, value in given.items()
            if key not in (*IGNORED, *IGNORED_IDS) and (value not in (None, "") or key == "prompt")
        }

    @field_validator("background", "store")
    @classmethod
    def _offered(cls, value: Any) -> Any:
        if value is True:
            raise ValueError("The server stores nothing. Omit it")
        if value == "transparent":
            raise ValueError("No model here draws transparency. Use opaque or auto")
        return value


class Upload(BaseModel):
    """An image inside a JSON request."""

    model_config = ConfigDict(extra="forbid")

    image_url: str = Field(description="A data URL. The server fetches nothing.")


class Edit(Generation):
    """A generation that keeps part of an image. A form sends the files `image` and `mask`."""

    images: list[Upload] = Field([], description="One image.")
    mask: Upload | None = Field(None, description="Transparent, or else white, where to redraw.")
    mask_box: str | list[int] | None = Field(None, description="In place of a mask: L,T,R,B.")
    keep_original: bool = Field(True, description="Paste the redrawn part into the image.")
    image_task: str | None = Field(None, description="For a model with image-to-image prompts.")

    @property
    def pastes(self) -> bool:
        """Whether the reply is the upload, with a part redrawn."""
        return self.keep_original and self.image_task is None


class Drawn(BaseModel):
    """One image, with what it cost."""

    b64_json: str | None = None
    url: str | None = None
    seed: int
    steps: int = Field(description="Forward passes of the model.")
    seconds: float = Field(
        description="From its prefill to its pixels, with all that ran meanwhile."
    )
    queue_seconds: float = Field(description="Its wait before that.")


class Images(BaseModel):
    """The reply, unless it is streamed."""

    created: int
    data: list[Drawn]
    model: str
    method: str
    output_format: str
    size: str
    native_size: str = Field(description="What the model drew, before any resizing to size.")
    warnings: list[str]
    usage: dict[str, Any]


class ModelCard(BaseModel):
    """A model that was loaded at the start."""

    id: str
    object: Literal["model"] = "model"
    created: int
    owned_by: str = "vargen"
    size: str
    default_method: str
    methods: list[str]


class ModelList(BaseModel):
    """The first is the default."""

    object: Literal["list"] = "list"
    data: list[ModelCard]


def describe(app: FastAPI, secured: bool) -> None:
    """Add the request bodies, which the routes read themselves, to the app's OpenAPI page."""
    page = app.openapi()  # the app keeps this very object
    pairs = [(Generation, "validation"), (Edit, "validation")]
    _, found = models_json_schema(pairs, ref_template="#/components/schemas/{model}")  # type: ignore[arg-type]
    page["components"]["schemas"] |= found["$defs"]
    file = {"type": "string", "format": "binary"}
    properties: dict[str, Any] = page["components"]["schemas"]["Edit"]["properties"]
    fields = {key: schema for key, schema in properties.items() if key != "images"}
    form = {"type": "object", "required": ["prompt", "image"]}
    bodies: dict[str, dict[str, Any]] = {
        "generations": {"application/json": {"$ref": "#/components/schemas/Generation"}},
        "edits": {
            "multipart/form-data": form | {"properties": fields | {"image": file, "mask": file}},
            "application/json": {"$ref": "#/components/schemas/Edit"},
        },
    }
    for route, kinds in bodies.items():
        content = {kind: {"schema": schema} for kind, schema in kinds.items()}
        operation = page["paths"][f"/v1/images/{route}"]["post"]
        operation["requestBody"] = {"required": True, "content": content}
    if secured:
        page["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
        page["security"] = [{"key": []}]
