"""Resolution of a decorator's `llm` and `constraint`, each of which may be a factory function."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, TypeGuard

from constrain.constraints.json_schema import is_type
from constrain.errors import InvalidOption
from constrain.utils.annotations import get_signature


def is_function(value: object) -> TypeGuard[Callable[..., Any]]:
    """Return True if `value` is a function, and not a callable model or a class."""
    is_cached = hasattr(type(value), "cache_info")
    is_routine = inspect.isroutine(value) or isinstance(value, functools.partial)
    return (is_routine or is_cached) and not is_type(value)


def resolve_model(llm: Any) -> Any:
    return llm() if is_function(llm) else llm


def create_constraint_resolver(
    constraint: object, function: Callable[..., Any]
) -> Callable[..., object]:
    """Return a function that maps the arguments of a call of `function` to its constraint.

    Raise `InvalidOption` if `constraint` is a function that cannot accept those arguments.
    """
    if not is_function(constraint):
        return lambda *args, **kwargs: constraint
    signature = get_signature(function)
    factory_signature = get_signature(constraint)
    parameter_names = _match_parameter_names(factory_signature, signature.parameters)
    if parameter_names is None and not _accepts_same_arguments(factory_signature, signature):
        raise InvalidOption(
            f"constraint is a function with the parameters {factory_signature}, which must be "
            f"parameters of {getattr(function, '__name__', 'the function')}{signature}"
        )

    def resolve_constraint(*args: Any, **kwargs: Any) -> object:
        bound_arguments = signature.bind(*args, **kwargs)
        bound_arguments.apply_defaults()
        if parameter_names is None:
            return constraint(*bound_arguments.args, **bound_arguments.kwargs)
        return constraint(**{name: bound_arguments.arguments[name] for name in parameter_names})

    return resolve_constraint


def _match_parameter_names(
    factory_signature: inspect.Signature, function_parameters: Mapping[str, Any]
) -> list[str] | None:
    """Return the names of the factory's parameters that are in `function_parameters`.

    Return None if the factory requires another parameter, or has one that cannot be passed by
    keyword.
    """
    for parameter in factory_signature.parameters.values():
        accepts_keyword = parameter.kind in (
            parameter.POSITIONAL_OR_KEYWORD,
            parameter.KEYWORD_ONLY,
        )
        if not accepts_keyword or (
            parameter.name not in function_parameters and parameter.default is parameter.empty
        ):
            return None
    return [name for name in factory_signature.parameters if name in function_parameters]


def _accepts_same_arguments(
    factory_signature: inspect.Signature, function_signature: inspect.Signature
) -> bool:
    """Return True if the factory accepts the arguments of `function_signature`."""
    parameters = function_signature.parameters.values()
    positional = [
        parameter for parameter in parameters if parameter.kind < parameter.VAR_POSITIONAL
    ]
    keywords = {
        parameter.name: parameter
        for parameter in parameters
        if parameter.kind is parameter.KEYWORD_ONLY
    }
    try:
        factory_signature.bind(*positional, **keywords)
    except TypeError:
        return False
    return True
