"""Compiles a normalized number schema to an expression for JSON numerals of bounded length."""

import json
import math
from dataclasses import replace
from decimal import Decimal
from fractions import Fraction
from itertools import pairwise

from constrain.compiler.grammar import expressions as ex
from constrain.compiler.grammar.expressions import EMPTY_LANGUAGE, EPSILON, Expr
from constrain.compiler.json_schema.normalize.ir import INFINITY, NormalizedSchema
from constrain.compiler.json_schema.validator import to_exact_fraction
from constrain.utils.limits import ensure_recursion_limit

_MAX_INTEGER_DIGITS = 24
_MAX_FRACTION_DIGITS = 20
_FLOAT_SIGNIFICANT_DIGITS = 15
_MAX_ENUMERATED_MULTIPLES = 500


def _create_digit_class(low: int = 0, high: int = 9) -> Expr:
    return ex.create_character_class(((48 + low, 48 + high),)) if low <= high else EMPTY_LANGUAGE


_TRAILING_ZEROS = ex.create_repeat(ex.create_literal("0"), 0, 2)


def _compile_digit_range(
    low: str, high: str, allow_truncation: bool = False, require_digit: bool = False
) -> Expr:
    """Return an expression for the digit strings from `low` to `high`, which have equal length.

    With `allow_truncation`, trailing zeros are optional. `require_digit` excludes the empty string.
    """
    length = len(low)
    if not low.strip("0") and not high.strip("9"):
        return ex.create_repeat(
            _create_digit_class(), int(require_digit) if allow_truncation else length, length
        )
    if not high.strip("0"):
        return ex.create_repeat(
            _create_digit_class(0, 0), int(require_digit) if allow_truncation else length, length
        )
    # The smallest double has 324 fraction digits, and each adds a level of recursion.
    ensure_recursion_limit(length)
    zeros = "0" * (length - 1)
    nines = "9" * (length - 1)
    low_digit = int(low[0])
    high_digit = int(high[0])
    subranges = [(low_digit, low_digit, low[1:], high[1:] if low_digit == high_digit else nines)]
    if low_digit != high_digit:
        subranges += [
            (low_digit + 1, high_digit - 1, zeros, nines),
            (high_digit, high_digit, zeros, high[1:]),
        ]
    empty_alternative = (
        EPSILON if allow_truncation and not require_digit and not low.strip("0") else EMPTY_LANGUAGE
    )
    return ex.create_alternation(
        empty_alternative,
        *[
            ex.create_sequence(
                _create_digit_class(min_digit, max_digit),
                _compile_digit_range(min_suffix, max_suffix, allow_truncation),
            )
            for min_digit, max_digit, min_suffix, max_suffix in subranges
        ],
    )


def _compile_integer_range(low: int, high: int) -> Expr:
    """Return an expression for the non-negative integers from `low` to `high`, inclusive."""
    if low > high:
        return EMPTY_LANGUAGE
    low_digits = str(low)
    high_digits = str(high)
    if len(low_digits) == len(high_digits):
        return _compile_digit_range(low_digits, high_digits)
    return ex.create_alternation(
        _compile_digit_range(low_digits, "9" * len(low_digits)),
        ex.create_sequence(
            _create_digit_class(1),
            ex.create_repeat(_create_digit_class(), len(low_digits), len(high_digits) - 2),
        ),
        _compile_digit_range("1".ljust(len(high_digits), "0"), high_digits),
    )


def _compile_decimal_range(low: int, high: int, scale: int) -> Expr:
    """Return the numerals with a decimal point from `low` to `high`, in units of `10**-scale`."""
    if low > high:
        return EMPTY_LANGUAGE
    if not scale:
        return ex.create_sequence(_compile_integer_range(low, high), ex.create_literal(".0"))
    all_nines = 10**scale - 1
    low_integer, low_fraction = divmod(low, all_nines + 1)
    high_integer, high_fraction = divmod(high, all_nines + 1)
    subranges = [
        (
            low_integer,
            low_integer,
            low_fraction,
            high_fraction if low_integer == high_integer else all_nines,
        )
    ]
    if low_integer != high_integer:
        subranges += [
            (low_integer + 1, high_integer - 1, 0, all_nines),
            (high_integer, high_integer, 0, high_fraction),
        ]
    return ex.create_alternation(
        *[
            ex.create_sequence(
                _compile_integer_range(min_integer, max_integer),
                ex.create_literal("."),
                _compile_digit_range(
                    f"{min_fraction:0{scale}}", f"{max_fraction:0{scale}}", True, True
                ),
            )
            for min_integer, max_integer, min_fraction, max_fraction in subranges
        ]
    )


def _compile_scientific_range(low: Fraction, high: Fraction) -> Expr:
    """Return scientific notation for the orders of magnitude entirely between `low` and `high`."""
    min_exponent = -99 if low <= 0 else math.floor(_compute_log10(low)) + 1
    max_exponent = min(math.floor(_compute_log10(high) - 1e-9) - 1, 99) if high > 0 else -100

    def compile_exponent_range(first: int, last: int) -> Expr:
        return ex.create_alternation(
            _compile_integer_range(first, last),
            ex.create_sequence(ex.create_literal("0"), _compile_integer_range(first, min(last, 9))),
        )

    positive_exponent = ex.create_sequence(
        ex.create_optional(ex.create_literal("+")),
        compile_exponent_range(max(min_exponent, 0), max_exponent),
    )
    negative_exponent = ex.create_sequence(
        ex.create_literal("-"),
        compile_exponent_range(max(-max_exponent, 1), min(-min_exponent, 99)),
    )
    fraction = ex.create_optional(
        ex.create_literal("."), ex.create_repeat(_create_digit_class(), 1, _MAX_FRACTION_DIGITS)
    )
    return ex.create_sequence(
        _create_digit_class(1),
        fraction,
        ex.create_character_choice("eE"),
        ex.create_alternation(positive_exponent, negative_exponent),
    )


def _compute_log10(value: Fraction) -> float:
    return math.log10(value.numerator) - math.log10(value.denominator)


def _count_fraction_digits(value: Fraction) -> int:
    return next(scale for scale in range(400) if (value * 10**scale).denominator == 1)


def _round_bound_inward(bound: float, is_inclusive: bool, direction: float) -> Fraction:
    """Return the decimal nearest to `bound` that still satisfies it when parsed as a float.

    `direction` is positive infinity for a lower bound, and negative infinity for an upper bound.
    """
    nearest_float = float(max(min(bound, 1e300), -1e300))
    is_out_of_range = nearest_float < bound if direction > 0 else nearest_float > bound
    if is_out_of_range or (nearest_float == bound and not is_inclusive):
        nearest_float = math.nextafter(nearest_float, direction)
    return to_exact_fraction(nearest_float)


def compile_number_literal(value: float, is_integer: bool | None) -> Expr:
    """Return an expression for the JSON numerals of `value`, such as `1` and `1.0`."""
    if value != int(value):
        return ex.create_alternation(
            ex.create_literal(json.dumps(value)), ex.create_literal(f"{Decimal(repr(value)):f}")
        )
    integer_literal = ex.create_literal(str(int(value)))
    if is_integer or abs(value) > 2**53:
        return (
            integer_literal
            if is_integer
            else ex.create_alternation(integer_literal, ex.create_literal(json.dumps(value)))
        )
    return ex.create_sequence(integer_literal, ex.create_optional(ex.create_literal(".0")))


def compile_number(schema: NormalizedSchema) -> tuple[Expr, bool]:
    """Return the numerals of `schema`, and a flag that is True if they enforce `multipleOf`."""
    excluded_numbers = sorted(value.data for value in schema.excluded_values)
    boundaries = [
        (-INFINITY, False),
        *((number, True) for number in excluded_numbers),
        (INFINITY, False),
    ]
    intervals = [
        _IntervalCompiler(
            replace(
                schema,
                lower_bound=max(schema.lower_bound, lower_bound),
                upper_bound=min(schema.upper_bound, (high, not is_exclusive)),
            )
        )
        for lower_bound, (high, is_exclusive) in pairwise(boundaries)
        if max(schema.lower_bound, lower_bound) < min(schema.upper_bound, (high, not is_exclusive))
    ]
    return ex.create_alternation(*[interval.compile_expression() for interval in intervals]), all(
        interval.is_divisor_enforced for interval in intervals
    )


class _IntervalCompiler:
    """Compiles the numerals between the bounds of a schema, ignoring its excluded values."""

    def __init__(self, schema: NormalizedSchema) -> None:
        self._schema = schema
        self.is_divisor_enforced = True
        divisors = [
            *map(to_exact_fraction, schema.divisors),
            *([Fraction(1)] if schema.is_integer else []),
        ]
        self._divisor = None
        if divisors:
            numerator = math.lcm(*(divisor.numerator for divisor in divisors))
            self._divisor = Fraction(
                numerator, math.gcd(*(divisor.denominator for divisor in divisors))
            )
        low, is_low_exclusive = schema.lower_bound
        high, is_high_inclusive = schema.upper_bound
        self._min_decimal = _round_bound_inward(low, not is_low_exclusive, INFINITY)
        self._max_decimal = _round_bound_inward(high, is_high_inclusive, -INFINITY)
        finite_bounds = [
            to_exact_fraction(bound) for bound in (low, high) if abs(bound) != INFINITY
        ]
        self._scale = max([_MAX_FRACTION_DIGITS, *map(_count_fraction_digits, finite_bounds)])
        min_magnitude = int(
            self._min_decimal
            if self._min_decimal > 0
            else -self._max_decimal
            if self._max_decimal < 0
            else 0
        )
        self._max_magnitude = 10 ** max(_MAX_INTEGER_DIGITS, len(str(min_magnitude)) + 1) - 1
        low = max(low, -self._max_magnitude - 1)
        high = min(high, self._max_magnitude + 1)
        self._min_integer = math.floor(low) + 1 if is_low_exclusive else math.ceil(low)
        self._max_integer = math.floor(high) if is_high_inclusive else math.ceil(high) - 1

    def compile_expression(self) -> Expr:
        divisor = self._divisor
        if (
            divisor
            and divisor != 1
            and (self._max_integer - self._min_integer + 2) / divisor <= _MAX_ENUMERATED_MULTIPLES
        ):
            low = min(self._min_decimal, Fraction(self._min_integer))
            high = max(self._max_decimal, Fraction(self._max_integer))
            multipliers = range(math.ceil(low / divisor), math.floor(high / divisor) + 1)
            return ex.create_alternation(
                *[self._compile_multiple(multiplier * divisor) for multiplier in multipliers]
            )
        positive_range = self._compile_unsigned_range(
            max(self._min_integer, 0), self._max_integer, self._min_decimal, self._max_decimal
        )
        if self._min_decimal >= 0 and self._min_integer >= 0:
            return positive_range
        negative_range = self._compile_unsigned_range(
            max(-self._max_integer, 1), -self._min_integer, -self._max_decimal, -self._min_decimal
        )
        return ex.create_alternation(
            positive_range, ex.create_sequence(ex.create_literal("-"), negative_range)
        )

    def _compile_multiple(self, value: Fraction) -> Expr:
        if value.denominator == 1:
            zero_fraction = (
                ex.create_optional(ex.create_literal(".0"), _TRAILING_ZEROS)
                if abs(value) < 2**53
                else EPSILON
            )
            return ex.create_sequence(
                ex.create_literal(str(value)), EPSILON if self._schema.is_integer else zero_fraction
            )
        return ex.create_sequence(
            ex.create_literal(f"{Decimal(repr(float(value))):f}"), _TRAILING_ZEROS
        )

    def _compile_unsigned_range(
        self, min_integer: int, max_integer: int, min_decimal: Fraction, max_decimal: Fraction
    ) -> Expr:
        divisor = self._divisor
        is_integer = self._schema.is_integer
        scale = _count_fraction_digits(divisor) if divisor else self._scale
        integers = (
            EMPTY_LANGUAGE
            if is_integer is False
            else _compile_integer_range(min_integer, min(max_integer, self._max_magnitude))
        )
        # A multiple remains exact after parsing only if a float can represent all its digits.
        scaled_limit = (
            10**_FLOAT_SIGNIFICANT_DIGITS - 1
            if divisor
            else (self._max_magnitude + 1) * 10**scale - 1
        )
        scaled_min = max(math.ceil(min_decimal * 10**scale), 0)
        scaled_max = min(math.floor(max_decimal * 10**scale), scaled_limit)
        decimals = (
            EMPTY_LANGUAGE if is_integer else _compile_decimal_range(scaled_min, scaled_max, scale)
        )
        if divisor is None:
            return ex.create_alternation(
                integers,
                decimals,
                _compile_scientific_range(min_decimal, max_decimal)
                if is_integer is None
                else EMPTY_LANGUAGE,
            )
        return ex.create_intersection(
            ex.create_alternation(integers, ex.create_sequence(decimals, _TRAILING_ZEROS)),
            self._compile_divisibility_test(divisor, scale),
        )

    def _compile_divisibility_test(self, divisor: Fraction, scale: int) -> Expr:
        """Return an expression that tests divisibility by `divisor` on the trailing digits.

        If `divisor` does not divide a small power of ten, clear `is_divisor_enforced` and return
        `ANY_TEXT`.
        """
        digits = ex.create_repeat(_create_digit_class(), 1)
        zeros = ex.create_repeat(ex.create_literal("0"))
        if divisor * 10**scale == 1:
            return ex.ANY_TEXT
        if divisor.numerator == 1 and divisor.denominator <= _MAX_ENUMERATED_MULTIPLES:
            scaled_fractions = (
                int(multiplier * divisor * 10**scale) for multiplier in range(divisor.denominator)
            )
            fraction_literals = [
                ex.create_literal(f"{fraction:0{scale}}".rstrip("0"))
                for fraction in scaled_fractions
            ]
            return ex.create_sequence(
                digits,
                ex.create_optional(
                    ex.create_literal("."), ex.create_alternation(*fraction_literals), zeros
                ),
            )
        for suffix_length in (1, 2, 3) if divisor.denominator == 1 else ():
            if 10**suffix_length % divisor == 0:
                suffixes = range(0, 10**suffix_length, int(divisor))
                long_multiples = ex.create_sequence(
                    digits,
                    ex.create_alternation(
                        *[ex.create_literal(f"{suffix:0{suffix_length}}") for suffix in suffixes]
                    ),
                )
                short_multiples = ex.create_alternation(
                    *[ex.create_literal(str(suffix)) for suffix in suffixes]
                )
                return ex.create_sequence(
                    ex.create_alternation(long_multiples, short_multiples),
                    ex.create_optional(ex.create_literal("."), zeros),
                )
        self.is_divisor_enforced = False
        return ex.ANY_TEXT
