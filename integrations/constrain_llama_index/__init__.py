"""LlamaIndex integration, for `LlamaCPP` and `HuggingFaceLLM`."""

import importlib
from typing import TYPE_CHECKING, Any

import constrain
from constrain_llama_index.format_enforcer import (
    activate_lm_format_enforcer,
    build_lm_format_enforcer_function,
)

if TYPE_CHECKING:
    from constrain_llama_index.llm import ConstrainedLLM
    from constrain_llama_index.program import ConstrainedProgram, refine_program_factory
    from constrain_llama_index.structured_output import structured
    from constrain_llama_index.views import bind

__all__ = [
    "ConstrainedLLM",
    "ConstrainedProgram",
    "activate_lm_format_enforcer",
    "bind",
    "build_lm_format_enforcer_function",
    "refine_program_factory",
    "structured",
]


def __getattr__(name: str) -> Any:
    # The imports are lazy because constrain loads this package's adapter for any unrecognized
    # object, even if LlamaIndex is not installed.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module_by_export = {"ConstrainedLLM": "llm", "bind": "views", "structured": "structured_output"}
    module_name = module_by_export.get(name, "program")
    try:
        return getattr(importlib.import_module(f"{__name__}.{module_name}"), name)
    except ModuleNotFoundError as error:
        raise constrain.MissingExtra(error.name, "llama-index-core") from error
