"""Reference counting that prevents a use-after-free when `Llama.close` runs during a call."""

import contextlib
from collections.abc import Callable, Iterator

from constrain.errors import ModelClosed
from constrain.utils.fork_safety import ForkSafeLock


class ModelLifetime:
    """Counts the active uses of a model. After `close`, new uses fail and the last use frees it."""

    free_model: Callable[[], None]

    def __init__(self) -> None:
        # The lock is reentrant because a signal handler or a finalizer can close the model.
        self._lock = ForkSafeLock()
        self._use_count = 0
        self._is_closed = False

    @contextlib.contextmanager
    def keep_alive(self) -> Iterator[None]:
        """Guard an access to the model's native memory. Raise `ModelClosed` after `close`."""
        with self._lock:
            self._use_count += 1
        try:
            if self._is_closed:
                raise ModelClosed
            yield
        finally:
            with self._lock:
                self._use_count -= 1
                self._free_if_unused()

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            self._free_if_unused()

    def _free_if_unused(self) -> None:
        if self._is_closed and not self._use_count:
            self.free_model()
