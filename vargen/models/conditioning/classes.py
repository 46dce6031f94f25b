"""Models whose prompt is a class."""

from __future__ import annotations

import re
from abc import abstractmethod
from collections.abc import Sequence
from numbers import Integral

from torch import Tensor

from vargen.models.base import Conditioning, Model, Prefix, Prompt
from vargen.models.conditioning import imagenet
from vargen.models.conditioning.class_names import Lines
from vargen.models.layout import Layout
from vargen.utils.errors import VargenError, nearest, quoted

_DEMO_CLASSES = (207, 360, 387, 974, 88, 979, 417, 279)


class ClassModel(Model):
    """A negative prompt is a class that replaces the null one. 1,000 classes are ImageNet's.

    Attributes:
        prefix_length: Slots that are read before the image.
        class_names: The user's names for its first classes, in place of ImageNet's.
    """

    prefix_length = 1
    class_names: Sequence[str] = ()

    def set_classes(self, count: int) -> None:
        """Say how many classes it has, the null one aside."""
        if count < 1:
            raise VargenError(f"{self.name} has no classes. Check that this is the right file.")
        self.classes, self._named = count, count == imagenet.CLASSES
        shown = _DEMO_CLASSES if self._named else range(min(count, 8))
        self.examples = [self.describe(index) for index in shown]

    def name_classes(self, names: Sequence[str]) -> None:
        """Name a fine-tune's classes. It may have kept more rows than it was tuned on."""
        fewer = len(names) < self.classes
        if len(names) > self.classes or (fewer and isinstance(names, Lines)):
            part = " To name only the first ones, give a JSON list or the training folder." * fewer
            raise VargenError(
                f"There are {len(names)} class names, but {self.name} has {self.classes} classes. "
                f"Give the name of each, in order of id, with no heading.{part}"
            )
        self.class_names, self.examples, self._named = list(names), names[:8], False

    @abstractmethod
    def class_prefix(self, index: int) -> Prefix:
        """What it reads for a class. The null class is number `classes`."""

    def condition(self, prompt: Prompt, negative: str | None, layout: Layout) -> Conditioning:
        wanted = self._class_id(prompt)
        other = self.classes if negative is None or negative == "" else self._class_id(negative)
        return Conditioning(
            self.prefix_length, lambda: (self.class_prefix(wanted), self.class_prefix(other))
        )

    def meanings(self) -> object:
        return list(self.class_names) or None

    def is_one_subject(self, text: str) -> bool:
        rows = imagenet.class_names() if self._named else [self.class_names]
        wanted = imagenet.plain_name(text)
        return any(imagenet.plain_name(name) == wanted for names in rows for name in names)

    def describe(self, prompt: str | int) -> str:
        index = self._class_id(prompt)
        if index < len(self.class_names):
            return self.class_names[index]
        return imagenet.class_names()[index][0] if self._named else str(index)

    def _class_id(self, prompt: Prompt) -> int:
        wanted = f"a class id from 0 to {self.classes - 1}"
        if isinstance(prompt, Tensor):
            raise VargenError(f"{self.name} takes no prompt_embeds. Give {wanted}.")
        if isinstance(prompt, str) and (named := self._find_named(prompt)) is not None:
            return named
        if isinstance(prompt, str) and re.fullmatch(r"\s*-?\d{1,20}\s*", prompt):
            prompt = int(prompt)
        if isinstance(prompt, str) and self._named:
            return imagenet.find_class(prompt)
        whole = isinstance(prompt, Integral) and not isinstance(prompt, bool)
        if not (whole and 0 <= int(prompt) < self.classes):
            near = ", ".join(map(quoted, nearest(str(prompt), self.class_names, 3)))
            other = f"a name such as {near}" if near else "name its classes (--classes)"
            raise VargenError(
                f"{self.name} has no class {quoted(prompt)}. Give {wanted}, or {other}."
            )
        return int(prompt)

    def _find_named(self, prompt: str) -> int | None:
        """The exact name wins; otherwise case, `-` and `_` do not matter."""
        names, plain = list(enumerate(self.class_names)), imagenet.plain_name(prompt)
        ids = [index for index, name in names if name == prompt]
        ids = ids or [index for index, name in names if imagenet.plain_name(name) == plain]
        if len(ids) > 1:
            raise VargenError(f"{quoted(prompt)} names several classes: {ids[:9]}. Give the id.")
        return ids[0] if ids else None
