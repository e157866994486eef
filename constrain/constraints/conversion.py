"""Conversion of schemas, types and parsers to constraints."""

import sys
from collections.abc import Mapping
from typing import Any, overload

from constrain.constraints.base import Constraint
from constrain.constraints.json_schema import is_type, json_schema
from constrain.constraints.text import UNCONSTRAINED, ParserConstraint
from constrain.errors import InvalidConstraint


@overload
def as_constraint[T](
    value: Constraint[T] | type[T],
    *,
    after: str | None = None,
    max_reasoning_tokens: int | None = None,
) -> Constraint[T]: ...
@overload
def as_constraint(
    value: object, *, after: str | None = None, max_reasoning_tokens: int | None = None
) -> Constraint[Any]: ...
def as_constraint(
    value: object, *, after: str | None = None, max_reasoning_tokens: int | None = None
) -> Constraint[Any]:
    """Convert `value` to a constraint, or raise `InvalidConstraint` if its type is unsupported.

    Args:
        value: A constraint, a schema dict, a Python type or a `CharacterLevelParser`. With
            `max_reasoning_tokens`, it can be None for unconstrained text.
        after: A marker, such as "Answer:". The text before it is unconstrained reasoning.
        max_reasoning_tokens: The token limit for the model's reasoning or the text before `after`.
    """
    enforcer_module = sys.modules.get("lmformatenforcer")
    if value is None and max_reasoning_tokens is not None:
        value = UNCONSTRAINED
    elif isinstance(value, getattr(enforcer_module, "CharacterLevelParser", ())):
        value = ParserConstraint(value)
    elif isinstance(value, Mapping) or is_type(value):
        value = json_schema(value)
    elif isinstance(value, str):
        raise InvalidConstraint(
            "a bare string is ambiguous: wrap it in constrain.regex, constrain.grammar, "
            "constrain.json_schema or constrain.choice"
        )
    if not isinstance(value, Constraint):
        raise InvalidConstraint(
            f"a value of type {type(value).__name__} is not a constraint; pass a Constraint, a "
            "schema dict, a Pydantic class or a CharacterLevelParser"
        )
    return value.apply_reasoning_options(after, max_reasoning_tokens)
