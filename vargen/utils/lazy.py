"""Costly values that are made on first use, and once, whichever threads ask."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Generic, TypeVar, overload

T = TypeVar("T")


class lazy(Generic[T]):
    """`functools.cached_property` with the lock that it lost in Python 3.12. It can be assigned."""

    def __init__(self, make: Callable[[Any], T]) -> None:
        self.make, self.__doc__ = make, make.__doc__
        self.lock = threading.RLock()

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    @overload
    def __get__(self, instance: None, owner: type) -> lazy[T]: ...
    @overload
    def __get__(self, instance: object, owner: type) -> T: ...
    def __get__(self, instance: object, owner: type) -> Any:
        if instance is None:
            return self
        with self.lock:  # once it is stored, Python finds it without coming here
            if self.name not in vars(instance):
                vars(instance)[self.name] = self.make(instance)
            return vars(instance)[self.name]

    if TYPE_CHECKING:

        def __set__(self, instance: object, value: T) -> None: ...


class Latest(Generic[T]):
    """Holds the values of the latest keys that were asked for, up to `most` of them."""

    def __init__(self, most: int = 1) -> None:
        self._lock, self._most = threading.RLock(), most
        self._held: list[tuple[object, T]] = []

    def get(self, key: object, make: Callable[[], T]) -> T:
        """The held value that has this key, or else a new one, which displaces the oldest."""
        with self._lock:
            self._held.sort(key=lambda pair: pair[0] == key)
            if not self._held or self._held[-1][0] != key:
                del self._held[: len(self._held) // self._most]  # first, to spare memory
                self._held.append((key, make()))
            return self._held[-1][1]
