"""The most that a front end accepts. More is refused at once."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from vargen.utils.limits import MAX_PROMPT_CHARACTERS
from vargen.utils.sampling import check_number

SIZE_PIXELS = 4096 * 4096
UPLOAD_PIXELS = 65_000_000  # a phone's photograph


def _limit(default: int | None, help: str) -> Any:
    return field(default=default, metadata={"help": help})


@dataclass(frozen=True)
class Limits:
    """Each has a flag of its name in `vargen serve`."""

    max_body_mb: int = _limit(25, "Megabytes in a request.")
    max_pixels: int | None = _limit(None, "Pixels: 65 million in an upload, 4096x4096 in a size.")
    max_n: int = _limit(10, "Images in a request.")
    max_prompt: int = _limit(4000, "Characters in a prompt.")
    max_window: int = _limit(64, "The widest window in a request.")
    max_queue: int = _limit(128, "Images waiting, running or unsent.")
    max_schedulers: int = _limit(4, "Models and methods that hold a KV cache at once.")

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            most = MAX_PROMPT_CHARACTERS if name == "max_prompt" else 10**8
            if value is not None:
                check_number(f"--{name.replace('_', '-')}", value, 1, most, whole=True)

    def ceilings(self, lags: bool) -> dict[str, int]:
        """The options that a step's memory grows with. With a lag, each open row has a window."""
        return {"window": max(self.max_window // (4 if lags else 1), 1), "k": 1024, "group": 256}
