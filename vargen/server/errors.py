"""Refusals and failures in OpenAI's form."""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import Any

from starlette.responses import Response

_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error"}


@dataclass(eq=False)
class ApiError(Exception):
    """An error for the client.

    Attributes:
        code: A word for programs, such as `model_not_found`.
        param: The field at fault.
        retry_after: Seconds after which the same request may succeed; None if it never will.
    """

    status: int
    message: str
    code: str
    param: str | None = None
    retry_after: int | None = None

    def body(self) -> dict[str, Any]:
        """The JSON of a reply, or of an event in a stream."""
        kind = _TYPES.get(min(self.status, 500), "invalid_request_error")
        error = {"message": self.message, "type": kind, "param": self.param, "code": self.code}
        return {"error": error}

    def response(self) -> Response:
        """OpenAI's client would try a failure twice more, unless it is told not to."""
        headers = {"x-should-retry": "false"}
        if self.retry_after is not None:
            headers = {"Retry-After": str(self.retry_after), "x-should-retry": "true"}
        if self.status == 401:
            headers["WWW-Authenticate"] = "Bearer"
        return Response(json.dumps(self.body()), self.status, headers, "application/json")
