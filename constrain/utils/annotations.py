"""Reads signatures whose annotations may name something that is undefined at run time.

Such a name is one imported under `TYPE_CHECKING`, or a class whose body is still executing.
"""

import inspect
import types
import typing
from annotationlib import Format
from collections.abc import Callable
from typing import Any


def get_signature(function: Callable[..., Any]) -> inspect.Signature:
    """Return the signature of `function`, with a `ForwardRef` for each undefined name."""
    return inspect.signature(function, annotation_format=Format.FORWARDREF)


def get_parameter_types(function: Callable[..., Any]) -> dict[str, Any]:
    """Return the evaluated annotation of each annotated parameter of `function`.

    Raises:
        NameError: A parameter's annotation has an undefined name. The return annotation may.
    """
    hints = typing.get_type_hints(function, include_extras=True, format=Format.FORWARDREF)
    hints.pop("return", None)
    # A second, strict evaluation raises for any ForwardRef that remains, however deeply nested.
    return typing.get_type_hints(types.SimpleNamespace(__annotations__=hints), include_extras=True)
