"""The most that a front end accepts. More is refused at once."""

from __future__ import annotations

from dataclasses import dataclass

from vargen.utils.limits import MAX_PROMPT_CHARACTERS
from vargen.utils.sampling import check_number

SIZE_PIXELS = 4096 * 4096
UPLOAD_PIXELS = 65_000_000  # a phone's photograph


@dataclass(frozen=True)
class Limits:
    """Each has a flag of its name in `vargen serve`.

    Attributes:
        max_body_mb: Of a request, in megabytes.
        max_pixels: Of an uploaded image and of a `size`, in place of the two defaults above.
        max_n: Images in a request.
        max_prompt: Characters in a prompt or a negative prompt.
        max_window: Of a method that a request names.
        max_queue: Images that are waiting, running or being sent, over all requests.
        max_schedulers: Pairs of a model and a method that hold a KV cache at once.
    """

    max_body_mb: int = 25
    max_pixels: int | None = None
    max_n: int = 10
    max_prompt: int = 4000
    max_window: int = 64
    max_queue: int = 128
    max_schedulers: int = 4

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            most = MAX_PROMPT_CHARACTERS if name == "max_prompt" else 10**8
            if value is not None:
                check_number(f"--{name.replace('_', '-')}", value, 1, most, whole=True)

    def ceilings(self, lags: bool) -> dict[str, int]:
        """The options that a step's memory grows with. With a lag, each open row has a window."""
        return {"window": max(self.max_window // (4 if lags else 1), 1), "k": 1024, "group": 256}
