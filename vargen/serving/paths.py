"""Keeps the server's own paths out of what its clients read."""

from __future__ import annotations

import os
import re
from dataclasses import replace

from huggingface_hub import constants

from vargen.acceleration import Method, parse_method
from vargen.models.base import Model
from vargen.models.catalog import find_entry
from vargen.models.causal_lm.model import CausalLM
from vargen.models.drafters.catalog import find_drafter
from vargen.png import Settings
from vargen.utils.files import user_path

PATH_SETTINGS = ("model", "tokenizer", "text_encoder", "classes", "lora")
_DESCRIBED = re.compile(r"from_transformers\((.+)\)", re.DOTALL)  # such a model's name


class PublicNames:
    """Calls each local file or folder `./NAME`, which no reader takes for an alias or a hub id.

    Args:
        hides: If false, every path is its own name.
    """

    def __init__(self, hides: bool) -> None:
        self._hides = hides
        self._names: dict[str, str] = {}  # by path, as it was given
        self._spellings: dict[str, str] = {}

    def add(self, source: object, name: str | None = None) -> None:
        """Hide `source` if it is a path: behind `name`, or else its own last part."""
        source = os.fspath(source) if isinstance(source, os.PathLike) else source
        if not (self._hides and isinstance(source, str)) or source in self._names:
            return
        if name == source or (name and user_path(name).is_absolute()):
            name = None
        if described := _DESCRIBED.fullmatch(source):
            self.add(described[1], name)
            self._names[source] = f"from_transformers({self.public(described[1])})"
            return
        path = user_path(source)
        is_path = path.is_absolute() or os.path.exists(path)  # noqa: PTH110
        if find_entry(source) or find_drafter(source) or not is_path:
            return
        public = first = f"./{name or path.resolve().name}"
        while public in self._names.values():
            public = f"{first}-{len(self._names) + 1}" if public == first else f"{public}+"
        self._names[source] = public
        # A bare name is no secret, and could be any word of a message.
        known = {source, str(path), str(path.absolute()), str(path.resolve())}
        self._spellings |= {one: public for one in known if os.sep in one}

    def add_parts(self, model: Model) -> None:
        """Hide the places of the files that a model may first read, and refuse, in a request."""
        self.add(model.access.cache_dir or constants.HF_HUB_CACHE)
        if isinstance(model, CausalLM):
            self.add(model.description.tokenizer)

    def public(self, source: str) -> str:
        """What clients call it."""
        return self._names.get(source, source)

    def private(self, name: str) -> str:
        """The reverse of `public`."""
        return next((path for path, public in self._names.items() if public == name), name)

    def text(self, message: str) -> str:
        """A warning or an error, without the paths."""
        longest = sorted(self._spellings, key=len, reverse=True)
        pattern = "|".join(map(re.escape, longest)) or "(?!)"
        return re.sub(rf"(?<![\w./])({pattern})", lambda found: self._spellings[found[0]], message)

    def method(self, method: Method) -> str:
        """A method string, without the paths."""
        given = {key: self._names.get(value, value) for key, value in method.given.items()}
        return str(Method(method.kind, given))

    def settings(self, settings: Settings) -> Settings:
        """A picture's settings, without the paths."""
        if not self._names:
            return settings
        values = {key: getattr(settings, key) for key in PATH_SETTINGS}
        hidden: dict = {key: self.public(x) for key, x in values.items() if isinstance(x, str)}
        return replace(settings, **hidden, method=self.method(parse_method(settings.method)))
