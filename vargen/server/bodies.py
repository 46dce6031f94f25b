"""Reads a request's JSON or form into checked fields and files."""

from __future__ import annotations

import base64
import json
from typing import Any, TypeVar

from pydantic import ValidationError
from starlette.requests import Request

from vargen.server.schemas import Edit, Generation, Upload
from vargen.serving.requests import InvalidField
from vargen.utils.errors import nearest, quoted

Fields = TypeVar("Fields", bound=Generation)

MAX_FORM_FIELDS = 64
_ADVICE = {
    "num_inference_steps": "The method decides the steps: see `method`.",
    "width": "Use size, as WIDTHxHEIGHT.",
    "height": "Use size, as WIDTHxHEIGHT.",
    "file_id": "The server stores no files. Send the image itself.",
    "image": "Send the file to /v1/images/edits as a form, or in JSON as images: [{image_url}].",
}


async def read_generation(request: Request) -> Generation:
    """The JSON of a generation."""
    return _checked(Generation, await _json(request))


async def read_edit(request: Request) -> tuple[Edit, bytes, bytes | None]:
    """An edit's fields, its image and its mask, from a form or from JSON."""
    if request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        given, files = await _form(request)
        edit = _checked(Edit, given)
    else:
        edit = _checked(Edit, await _json(request))
        files = {
            "image": [_from_data_url(one, "images") for one in edit.images],
            "mask": [_from_data_url(edit.mask, "mask")] if edit.mask else [],
        }
    if len(files["image"]) != 1 or len(files["mask"]) > 1:
        counts = f"{len(files['image'])} images and {len(files['mask'])} masks"
        raise InvalidField("image", f"An edit takes one image and at most one mask, not {counts}.")
    return edit, files["image"][0], next(iter(files["mask"]), None)


async def _json(request: Request) -> Any:
    try:
        return json.loads(await request.body())
    except (ValueError, RecursionError) as error:
        message = f"The body is not valid JSON ({str(error)[:100]}). Send an object."
        raise InvalidField(None, message) from error


async def _form(request: Request) -> tuple[dict[str, str], dict[str, list[bytes]]]:
    given: dict[str, str] = {}
    files: dict[str, list[bytes]] = {"image": [], "mask": []}
    try:
        form = await request.form(max_files=MAX_FORM_FIELDS, max_fields=MAX_FORM_FIELDS)
    except (ValueError, LookupError) as error:
        raise InvalidField(None, "The form is damaged. Send it as multipart/form-data.") from error
    try:
        for key, value in form.multi_items():
            name = key.removesuffix("[]")
            if name in files and not isinstance(value, str):
                files[name].append(await value.read())
            elif name in files and value:
                raise InvalidField(name, f"{name} must be a file, not a name or URL. Upload it.")
            elif not isinstance(value, str) or given.setdefault(key, value) != value:
                raise InvalidField(key[:60], f"{quoted(key)} must be one field of text.")
    finally:
        await form.close()
    return given, files


def _from_data_url(upload: Upload, param: str) -> bytes:
    head, _, data = upload.image_url.partition(",")
    if not (head.startswith("data:") and head.endswith(";base64")):
        form = "image_url must be a data URL (data:image/png;base64,...)."
        raise InvalidField(param, f"{form} The server fetches nothing, and opens no file.")
    try:
        return base64.b64decode(data)
    except ValueError:
        raise InvalidField(param, "image_url is not valid base64. Encode the whole file.") from None


def _checked(kind: type[Fields], given: Any) -> Fields:
    if not isinstance(given, dict) or len(given) > MAX_FORM_FIELDS:
        raise InvalidField(None, "The body must be an object of a few fields, such as prompt.")
    try:
        return kind.model_validate(given)
    except ValidationError as error:
        found = error.errors(include_url=False)
        first = next((one for one in found if one["type"] == "extra_forbidden"), found[0])
        param = str(first["loc"][0])[:60] if first["loc"] else None
        if first["type"] == "extra_forbidden":
            name = str(first["loc"][-1])
            close = nearest(name, kind.model_fields, cutoff=0.6)
            hint = _ADVICE.get(name) or (f"Did you mean {close[0]}?" if close else "Omit it.")
            raise InvalidField(param, f"Unknown field {quoted(name)}. {hint}") from error
        reason = first["msg"].removeprefix("Value error, ")
        raise InvalidField(param, f"{param}: {reason}." if param else f"{reason}.") from error
