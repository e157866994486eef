"""Drop-in replacements for the two functions of `llama_index.program.lmformatenforcer.utils`."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import constrain
from constrain_llama_index.adapter import (
    LLAMA_CPP_CLASS_PATH,
    is_instance_by_path,
    validate_llm_supported,
)


class _FormatEnforcerFunction(list[Callable[..., Any]]):
    """A hook for either backend: both a list of logits processors and a prefix function."""

    constraint: constrain.Constraint

    def __call__(self, *args: Any) -> Any:
        return self[0](*args)


def build_lm_format_enforcer_function(llm: Any, character_level_parser: Any) -> Callable[..., Any]:
    """Return the `lm_format_enforcer_fn` argument for `activate_lm_format_enforcer`.

    `character_level_parser` is an lm-format-enforcer parser or any constraint.
    """
    validate_llm_supported(llm)
    constraint = constrain.as_constraint(character_level_parser)
    create_hook = (
        constrain.logits_processor
        if is_instance_by_path(llm, LLAMA_CPP_CLASS_PATH)
        else constrain.prefix_allowed_tokens_fn
    )
    enforcer_function = _FormatEnforcerFunction([create_hook(llm, constraint)])
    enforcer_function.constraint = constraint
    return enforcer_function


def activate_lm_format_enforcer(
    llm: Any, lm_format_enforcer_fn: Callable[..., Any]
) -> AbstractContextManager[constrain.Activation]:
    """Return `constrain.activate` for `llm` and the constraint of `lm_format_enforcer_fn`."""
    validate_llm_supported(llm)
    if not isinstance(lm_format_enforcer_fn, _FormatEnforcerFunction):
        raise constrain.InvalidConstraint(
            "lm_format_enforcer_fn must be a result of "
            "constrain_llama_index.build_lm_format_enforcer_function, "
            f"not a {type(lm_format_enforcer_fn).__name__}"
        )
    return constrain.activate(llm, lm_format_enforcer_fn.constraint)
