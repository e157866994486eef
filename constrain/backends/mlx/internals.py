"""Access to the private API of mlx-lm, and in-place patching of its functions."""

import functools
import types
from collections.abc import Callable
from typing import Any


def unwrap_tokenizer(tokenizer: Any) -> Any:
    return tokenizer._tokenizer


def _call_wrapper(*args: Any, constrain_wrapper: Any, **kwargs: Any) -> Any:
    return constrain_wrapper(*args, **kwargs)


def wrap_in_place(function: Any, wrapper: Callable[..., Any]) -> Callable[[], None]:
    """Make `function` call `wrapper(original, *args, **kwargs)`. Return the restore function.

    The code object is replaced, because patching the module would not affect programs that import
    the function by name.
    """
    original = types.FunctionType(
        function.__code__, function.__globals__, None, function.__defaults__
    )
    original.__kwdefaults__ = function.__kwdefaults__
    wrapper_defaults = {"constrain_wrapper": functools.partial(wrapper, original)}
    function.__kwdefaults__ = (original.__kwdefaults__ or {}) | wrapper_defaults
    function.__code__ = _call_wrapper.__code__

    def restore_function() -> None:
        function.__code__ = original.__code__
        function.__kwdefaults__ = original.__kwdefaults__

    return restore_function
