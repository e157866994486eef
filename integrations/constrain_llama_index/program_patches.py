"""Patches that make the streams of LlamaIndex's programs retain their activation.

These streams call the LLM on their first iteration. A query with `streaming=True` returns one, and
its activation may have ended by then.
"""

import functools
from collections.abc import Callable
from typing import Any

import wrapt

import constrain


def _call_with_context(method: Callable[..., Any], _: object, args: Any, kwargs: Any) -> Any:
    return constrain.Dispatcher.carry(method(*args, **kwargs))


@functools.cache
def patch_program_streams() -> None:
    """Patch the streaming methods of the program classes, once per process."""
    # The imports are local because this package's adapter must load without LlamaIndex.
    from llama_index.core.program import LLMTextCompletionProgram
    from llama_index.core.response_synthesizers.refine import DefaultRefineProgram

    for program_class in (DefaultRefineProgram, LLMTextCompletionProgram):
        for method_name in ("stream_call", "astream_call"):
            wrapt.wrap_function_wrapper(program_class, method_name, _call_with_context)
