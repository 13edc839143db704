"""Remembering a few results for as long as the object that they were worked out from lives."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

Result = TypeVar("Result")


class Memo:
    """Up to `size` results for each owner. A result must not refer to its owner, which would then never be freed."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._results: WeakKeyDictionary[Any, dict[Hashable, Any]] = WeakKeyDictionary()

    def get(self, owner: object, key: Hashable, make: Callable[[], Result]) -> Result:
        """The result that is known under this key, or else a new one. Threads that race each make their own."""
        results = self._results.setdefault(owner, {})
        result = results.get(key)
        if result is None:
            result = make()
            if len(results) >= self._size:
                results.clear()
            results[key] = result
        return result
