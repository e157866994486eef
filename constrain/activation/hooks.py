"""Reference counting for hooks. All activations of a model share one set of hooks."""

import contextlib
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from constrain.utils.fork_safety import ForkSafeLock

type UninstallCallback = Callable[[], None]

_LEASES_ATTRIBUTE = "_constrain_hook_leases"


def uninstall_noop() -> None:
    """Do nothing. This is the uninstall callback of a model that always checks for activations."""


class _InstalledHooks:
    """The hooks that are installed on one object, with their lease count."""

    def __init__(self, llm: object, uninstall: UninstallCallback) -> None:
        self.llm = llm
        self.uninstall = uninstall
        self.lease_count = 0


_hooks_by_model_id = weakref.WeakValueDictionary[int, _InstalledHooks]()
# Reentrant, because the garbage collector can release a lease at any time.
_lock = ForkSafeLock()
_is_updating = False
_pending_releases: deque[_InstalledHooks] = deque()


class HookLease:
    """Keeps the hooks of `llm` installed until it is released. The first lease calls `install`."""

    def __init__(self, llm: object, install: Callable[[], UninstallCallback]) -> None:
        with _lock_hooks():
            hooks = _hooks_by_model_id.get(id(llm))
            if hooks is None or not hooks.lease_count:
                hooks = _hooks_by_model_id[id(llm)] = _InstalledHooks(llm, install())
            hooks.lease_count += 1
        self._hooks: _InstalledHooks | None = hooks

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        self.release()

    def release(self) -> None:
        with _lock_hooks():
            if self._hooks is not None:
                _pending_releases.append(self._hooks)
                self._hooks = None

    def transfer_to_model(self) -> Callable[[], None]:
        """Store this lease on the model, so that it no longer keeps the model alive.

        Return the function that releases the lease.
        """
        hooks = self._hooks
        assert hooks is not None
        if hooks.uninstall is uninstall_noop or not hasattr(hooks.llm, "__dict__"):
            self.release()
            return uninstall_noop
        vars(hooks.llm).setdefault(_LEASES_ATTRIBUTE, []).append(self)
        lease_reference = weakref.ref(self)
        return lambda: _release_transferred_lease(lease_reference())

    @property
    def llm(self) -> object:
        return self._hooks and self._hooks.llm


def _release_transferred_lease(lease: HookLease | None) -> None:
    if lease is None:
        return
    with _lock_hooks():
        attributes = vars(lease.llm)
        attributes[_LEASES_ATTRIBUTE].remove(lease)
        if not attributes[_LEASES_ATTRIBUTE]:
            del attributes[_LEASES_ATTRIBUTE]
        lease.release()


@contextlib.contextmanager
def _lock_hooks() -> Iterator[None]:
    """Hold the lock, and apply the pending releases when the outermost update ends.

    A release that interrupts another update is thereby deferred until that update is complete.
    """
    global _is_updating
    with _lock:
        if _is_updating:
            yield
            return
        _is_updating = True
        try:
            yield
        finally:
            try:
                _apply_releases()
            finally:
                _is_updating = False


def _apply_releases() -> None:
    while _pending_releases:
        hooks = _pending_releases.popleft()
        hooks.lease_count -= 1
        if not hooks.lease_count:
            hooks.uninstall()


def override_methods(llm: object, **methods: Callable[..., Any]) -> UninstallCallback:
    """Override `methods` on the instance `llm`, and return a function that restores it."""
    attributes = vars(llm)
    previous_attributes = {name: attributes[name] for name in methods if name in attributes}
    attributes.update(methods)

    def restore_methods() -> None:
        for name in methods:
            attributes.pop(name, None)
        attributes.update(previous_attributes)

    return restore_methods
