"""Wrappers for functions of other libraries, installed only while an activation needs them."""

import functools
import types
import weakref
from collections.abc import Callable, Iterable
from typing import Any

from constrain.activation.hooks import HookLease

type AnyCallable = Callable[..., Any]
type Patch = tuple[Any, str, AnyCallable]
"""A class or module, an attribute name, and a wrapper that takes the original and its arguments."""

_patched_functions = weakref.WeakSet[AnyCallable]()


class PatchSet:
    """A group of patches that stay installed while any lease on them is held.

    A tracing library can patch the same functions before or after this class, and can undo its
    patches. These wrappers are therefore regular functions, which such a library does not mistake
    for its proxies. A wrapper that another library has wrapped stays installed, and only forwards
    calls outside an activation.
    """

    def __init__(self, list_patches: Callable[[], Iterable[Patch]]) -> None:
        self._list_patches = list_patches
        self.llm: Any = self

    def hold(self) -> HookLease:
        """Install the patches that are missing, and return a lease on them."""
        lease = HookLease(self, lambda: self._remove_patches)
        for owner, name, wrapper in self._list_patches():
            if not _is_patched(_get_raw_attribute(owner, name)):
                setattr(owner, name, _wrap_function(_get_raw_attribute(owner, name), wrapper))
        return lease

    def _remove_patches(self) -> None:
        for owner, name, _ in self._list_patches():
            while _is_patched(function := _get_raw_attribute(owner, name)):
                setattr(owner, name, function.__wrapped__)


def _is_patched(function: Any) -> bool:
    """Return True if `_wrap_function` created `function`.

    The exact type is checked because a proxy around such a function passes every other test.
    """
    return type(function) is types.FunctionType and function in _patched_functions


def _get_raw_attribute(owner: Any, name: str) -> Any:
    """Return the attribute `name` of `owner`, bypassing descriptors if `owner` defines it."""
    return vars(owner).get(name) or getattr(owner, name)


def _wrap_function(original: Any, wrapper: AnyCallable) -> AnyCallable:
    @functools.wraps(original, updated=())
    def call_wrapper(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    _patched_functions.add(call_wrapper)
    return call_wrapper
