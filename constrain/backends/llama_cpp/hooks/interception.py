"""Permanent patches on `Llama`, installed as soon as both constrain and llama_cpp are imported.

Per-activation patches would miss a call that started outside an activation, and concurrent calls
on one context crash the process. This module imports no heavy library until the first call.
"""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

import wrapt

from constrain.backends.llama_cpp.original_methods import COMPLETION_METHOD, ORIGINAL_METHODS

HOOK_NAMES_BY_METHOD = {
    COMPLETION_METHOD: "create_completion",
    **dict.fromkeys(("__call__", "create_completion"), "call_without_default_max_tokens"),
    "create_chat_completion": "create_chat_completion",
    "generate": "generate_tokens",
    **dict.fromkeys(
        ("embed", "eval", "sample", "reset", "save_state", "load_state"), "call_with_context_lease"
    ),
}
"""Maps each patched `Llama` method to the method of `_LlamaMethodHooks` that wraps it."""


def _wrap_method(method: Callable[..., Any], hook_name: str) -> Callable[..., Any]:
    @functools.wraps(method)
    def call_hook(llm: Any, /, *args: Any, **kwargs: Any) -> Any:
        from constrain.backends.llama_cpp.hooks.methods import create_method_hooks

        hooks = create_method_hooks(llm)
        original = functools.partial(method, llm)
        if hooks is None:
            return original(*args, **kwargs)
        return getattr(hooks, hook_name)(original, *args, **kwargs)

    return call_hook


def _patch_llama_class(llama_cpp: ModuleType) -> None:
    llama_class = llama_cpp.Llama
    # A release without one of these methods is not patched, and its models are rejected on use.
    if not ORIGINAL_METHODS and all(hasattr(llama_class, name) for name in HOOK_NAMES_BY_METHOD):
        for name, hook_name in HOOK_NAMES_BY_METHOD.items():
            ORIGINAL_METHODS[name] = getattr(llama_class, name)
            setattr(llama_class, name, _wrap_method(ORIGINAL_METHODS[name], hook_name))


def register_llama_cpp_import_hook() -> None:
    wrapt.register_post_import_hook(_patch_llama_class, "llama_cpp")
