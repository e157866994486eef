"""A bounded cache for values that are keyed by something other than a function's arguments."""

from collections import OrderedDict
from collections.abc import Callable, Hashable

from constrain.utils.fork_safety import ForkSafeLock


class BoundedCache[V]:
    """A thread-safe LRU cache of at most `max_size` values."""

    def __init__(self, max_size: int) -> None:
        self._max_size = max_size
        self._values: OrderedDict[Hashable, V] = OrderedDict()
        # The lock is reentrant because a finalizer can call discard() during get_or_create().
        self._lock = ForkSafeLock()

    def get_or_create(self, key: Hashable, factory: Callable[[], V]) -> V:
        """Return the value for `key`. On a miss, call `factory` without holding the lock."""
        with self._lock:
            if key in self._values:
                self._values.move_to_end(key)
                return self._values[key]
        new_value = factory()
        with self._lock:
            value = self._values.setdefault(key, new_value)
            if len(self._values) > self._max_size:
                self._values.popitem(last=False)
            return value

    def discard(self, key: Hashable) -> None:
        with self._lock:
            self._values.pop(key, None)
