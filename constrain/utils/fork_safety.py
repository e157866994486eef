"""Prevents a forked child process from deadlocking on threads that exist only in its parent."""

import ctypes
import os
import threading
import weakref
from collections.abc import Callable
from typing import Any

from constrain.errors import GenerationFailed

_OMP_PAUSE_HARD = 2

_fork_listeners: weakref.WeakSet[Any] = weakref.WeakSet()
_openmp_pause_by_library: dict[str, Callable[[int], int]] = {}


class ForkDuringGeneration(GenerationFailed):
    """A child process used a model that was generating when the process was forked."""

    def __init__(self) -> None:
        super().__init__(
            "this process was forked while the model was generating, so the model's state is "
            'inconsistent. Fork while the model is idle, or use the "spawn" start method and '
            "load the model in each process"
        )


def register_fork_listener(listener: Any) -> None:
    """Call `listener.after_fork()` in each forked child. `listener` is weakly referenced."""
    _fork_listeners.add(listener)


class ForkSafeLock:
    """A reentrant lock that is reset in a forked child if another thread held it."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        register_fork_listener(self)

    def after_fork(self) -> None:
        if self._lock.acquire(blocking=False):
            self._lock.release()
        else:
            self._lock = threading.RLock()

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *_: object) -> None:
        self._lock.release()


def pause_openmp_before_fork(library_path: str) -> None:
    """Stop the OpenMP threads of the library at `library_path`, if it has any, before each fork.

    Otherwise the child would wait for worker threads that exist only in the parent.
    """
    if library_path not in _openmp_pause_by_library:
        pause_openmp = getattr(ctypes.CDLL(library_path), "omp_pause_resource_all", None)
        _openmp_pause_by_library[library_path] = pause_openmp or (lambda pause_kind: 0)


def _pause_openmp_runtimes() -> None:
    for pause_openmp in list(_openmp_pause_by_library.values()):
        pause_openmp(_OMP_PAUSE_HARD)


def _notify_fork_listeners() -> None:
    for listener in list(_fork_listeners):
        listener.after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_pause_openmp_runtimes, after_in_child=_notify_fork_listeners)
