"""The fields of requests and replies. The OpenAPI page is made from them."""

from __future__ import annotations

from typing import Annotated, Any, Literal

from fastapi import FastAPI
from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    StringConstraints,
    field_validator,
    model_validator,
)

# OpenAI's options that no model here has, and its names for a user.
IGNORED: tuple[str, ...] = ("quality", "style", "moderation", "complexity", "input_fidelity")
IGNORED += ("user", "safety_identifier")
Word = Annotated[str, StringConstraints(strip_whitespace=True, to_lower=True)]
FLAGS = {"stream", "store", "keep_original"}


class Generation(BaseModel):
    """OpenAI's fields, then vargen's. Sampling defaults come from the model."""

    model_config = ConfigDict(extra="forbid")

    prompt: str | int = Field(description="Text, or a class's name or id.")
    model: str | None = Field(None, description="An id of /v1/models, or one of OpenAI's names.")
    n: int = 1
    size: Word = Field("auto", description="WIDTHxHEIGHT, or auto: the model's or the upload's.")
    response_format: Literal["b64_json", "url"] = Field("b64_json", description="url: a data URL.")
    output_format: Literal["png", "jpeg", "webp"] = "png"
    output_compression: int = Field(100, ge=0, le=100, description="The quality of JPEG and WebP.")
    stream: bool = False
    background: Literal["auto", "opaque", "transparent"] = Field(
        "auto", description="opaque: an edit's transparency becomes white."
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
    def _without_unset(cls, given: dict[str, Any]) -> dict[str, Any]:
        """Clients send null, and forms send nothing, for a field that is not set."""
        for key in (given.keys() & cls.model_fields) - FLAGS:
            if isinstance(given[key], bool):
                raise ValueError(f"{key} cannot be true or false")
        kept = {key: value for key, value in given.items() if key not in IGNORED}
        return {key: x for key, x in kept.items() if x not in (None, "") or key == "prompt"}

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
    seconds: float = Field(description="From its prefill to its pixels, with all else that ran.")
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


def describe(app: FastAPI, prompt: str, secured: bool) -> None:
    """Add the request bodies, which the routes read themselves, to the app's OpenAPI page."""
    page, where = app.openapi(), "#/components/schemas/"  # the app keeps this very object
    edit = Edit.model_json_schema(ref_template=where + "{model}")
    generation = Generation.model_json_schema() | {"examples": [{"prompt": prompt, "seed": 7}]}
    page["components"]["schemas"] |= edit.pop("$defs") | {"Generation": generation, "Edit": edit}
    file = {"type": "string", "format": "binary"}
    fields = {key: schema for key, schema in edit["properties"].items() if key != "images"}
    fields |= {"prompt": fields["prompt"] | {"examples": [prompt]}, "image": file, "mask": file}
    form = {"schema": {"type": "object", "required": ["prompt", "image"], "properties": fields}}
    for route, name in (("generations", "Generation"), ("edits", "Edit")):
        content: dict[str, Any] = {"multipart/form-data": form} if name == "Edit" else {}
        content["application/json"] = {"schema": {"$ref": where + name}}
        operation = page["paths"][f"/v1/images/{route}"]["post"]
        operation["requestBody"] = {"required": True, "content": content}
    if secured:
        page["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
        page["security"] = [{"key": []}]
