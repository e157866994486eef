"""Messages that name the schema limit which a value violates."""

import math
from collections.abc import Iterable, Sequence
from decimal import Decimal

from constrain.compiler.json_schema.normalize.ir import NormalizedSchema


def _get_common_reason(reasons: Iterable[str | None]) -> str | None:
    """Return the first of `reasons`, or None if any alternative of the union accepts the value."""
    reason_list = list(reasons)
    return reason_list[0] if all(reason_list) else None


def _format_bound(bound: float) -> str:
    return str(int(bound) if bound == int(bound) else bound)


def get_numeric_bounds(schemas: Sequence[NormalizedSchema]) -> tuple[float, ...]:
    bounds = (bound for schema in schemas for bound, _ in (schema.lower_bound, schema.upper_bound))
    return tuple(filter(math.isfinite, bounds))


def describe_number_violation(
    number: Decimal | None, schemas: Sequence[NormalizedSchema]
) -> str | None:
    if number is None:
        return None
    return _get_common_reason(_check_number_limits(float(number), schema) for schema in schemas)


def _check_number_limits(number: float, schema: NormalizedSchema) -> str | None:
    minimum, is_min_exclusive = schema.lower_bound
    maximum, is_max_inclusive = schema.upper_bound
    if number < minimum or (number == minimum and is_min_exclusive):
        return (
            f"it must be above {_format_bound(minimum)}"
            if is_min_exclusive
            else f"the minimum is {_format_bound(minimum)}"
        )
    if number > maximum or (number == maximum and not is_max_inclusive):
        limit = _format_bound(maximum)
        return f"the maximum is {limit}" if is_max_inclusive else f"it must be below {limit}"
    if schema.is_integer and not number.is_integer():
        return "it must be a whole number"
    for divisor in schema.divisors:
        if Decimal(str(number)) % Decimal(str(divisor)):
            return f"it must be a multiple of {_format_bound(divisor)}"
    return None


def describe_length_violation(
    text: str, is_complete: bool, schemas: Sequence[NormalizedSchema]
) -> str | None:
    """Describe the length limit that `text` violates, or return None if any schema allows it."""
    return _get_common_reason(_check_length_limits(text, is_complete, schema) for schema in schemas)


def _check_length_limits(text: str, is_complete: bool, schema: NormalizedSchema) -> str | None:
    if schema.max_size is not None and len(text) > schema.max_size:
        return f"the maximum length is {schema.max_size}"
    if is_complete and len(text) < schema.min_size:
        return f"the minimum length is {schema.min_size}"
    return None
