"""Detection of the numbers in a document, with their sign and decimal separator from context."""

import functools
from collections.abc import Iterator
from decimal import Decimal
from typing import NamedTuple

import babel.numbers
import regex
from price_parser import Price

from constrain.compiler.json_schema.verbatim import Span
from constrain.utils.numbers import FRACTION_KEY, parse_numeral

_TEXT_CACHE_SIZE = 4
_MAX_NUMERAL_LENGTH = 100
_NUMBER = regex.compile(
    r"""
      (?:\d++\ ?)?[¼-¾⅐-⅞] | \d++[ -]\d\d?[/⁄]\d\d?(?![\d/]) | \d++⁄\d++
    | \d{1,3}(?:[\u00a0\u202f'’]\d{3})++(?:[.,]\d++)?(?!\d)
    | \d++(?:\.\d++)?[eE][+-]?\d{1,3}\b
    | \d++(?:[.,]\d++)*+ | (?<![\w.,])\.\d++
    """,
    regex.VERBOSE,
)
_COMPOUND_NUMBER = regex.compile(
    r"(?<![\d.,/])(?:\d{1,3}(?: \d{3})+(?:[.,]\d++)?|\d++/\d++)(?![\d/])"
)
"""Numerals such as 1 200 and 4/5, whose components can also be separate numbers."""
_AMOUNT = regex.compile(r"(?<![\d.,])\d++(?:[.,]\d{3})*([.,])\d\d(?![.,]?\d)")
_MINUS_BEFORE = regex.compile(r"(?<![\w%)\-−–])[-−–](?:(?:\p{Sc}|[A-Z]{3}) ?)?$")
_MINUS_AFTER = regex.compile(r"[-−–](?![\w-]| ?\d)")
_CURRENCY_BEFORE = regex.compile(r"(\p{Sc}|\b[A-Z]{3})\s?[-−–]?$")
_CURRENCY_AFTER = regex.compile(r"-?\s?(\p{Sc}|[A-Z]{3}\b)")
_CONTEXT_CHARACTERS = 8
_FRACTION_TOLERANCE = Decimal("0.007")
"""Large enough for 0.33 and 0.66 to match 1/3 and 2/3."""


class SourceNumber(NamedTuple):
    """A numeral in a document, with the characters before and after it."""

    span: Span
    numeral: str
    interpretations: dict[str, Decimal]
    """The magnitude for each possible decimal separator."""
    left_context: str
    right_context: str

    @property
    def has_minus_sign(self) -> bool:
        return bool(
            _MINUS_BEFORE.search(self.left_context) or _MINUS_AFTER.match(self.right_context)
        )

    @property
    def is_parenthesized(self) -> bool:
        """True inside parentheses, which denote a negative amount in accounting, or a remark."""
        return "(" in self.left_context and ")" in self.right_context

    def get_magnitudes(self, document_text: str, is_integer: bool) -> set[Decimal]:
        """Return the possible magnitudes: two if `document_text` does not resolve the separator."""
        magnitudes = set(self.interpretations.values())
        if is_integer:
            magnitudes = {
                magnitude for magnitude in magnitudes if magnitude == magnitude.to_integral_value()
            }
        if len(magnitudes) < 2:
            return magnitudes
        if is_integer:
            # An integer is not written with three decimal places.
            return {max(magnitudes)}
        decimal_separators = (
            _find_decimal_separators(document_text) | self._infer_separator_from_currency()
        )
        return (
            {self.interpretations[decimal_separators.pop()]}
            if len(decimal_separators) == 1
            else magnitudes
        )

    def _infer_separator_from_currency(self) -> set[str]:
        """Return the decimal separator that a currency implies: $1,250 and 1.250 € mean 1250."""
        if "," in self.numeral:
            return {"."} if _is_currency(_CURRENCY_BEFORE.search(self.left_context)) else set()
        return {","} if _is_currency(_CURRENCY_AFTER.match(self.right_context)) else set()

    def has_magnitude(self, magnitude: Decimal, document_text: str, is_integer: bool) -> bool:
        is_fraction = FRACTION_KEY in self.interpretations
        tolerance = _FRACTION_TOLERANCE if is_fraction else 0
        return any(
            abs(candidate - magnitude) <= tolerance
            for candidate in self.get_magnitudes(document_text, is_integer)
        )

    def can_be_misparsed_as(self, magnitude: Decimal) -> bool:
        """Return True if a parsing error can turn this numeral into `magnitude`.

        The errors are truncation at a separator (12 for 12,500) and the wrong decimal separator.
        """
        separators = regex.finditer(r"\D", self.numeral)
        prefixes = [self.numeral[: separator.start()] for separator in separators]
        truncated_values = [
            value for prefix in prefixes for value in parse_numeral(prefix).values()
        ]
        return magnitude in (*truncated_values, *self.interpretations.values())


def _is_currency(match: regex.Match[str] | None) -> bool:
    return match is not None and (len(match[1]) == 1 or babel.numbers.is_currency(match[1]))


# Cached, because every chunk of a long text queries the entire text.
@functools.lru_cache(_TEXT_CACHE_SIZE)
def _find_decimal_separators(text: str) -> set[str]:
    return set(_AMOUNT.findall(text))


def find_source_numbers(text: str, start: int = 0, end: int | None = None) -> list[SourceNumber]:
    """Return the numbers in `text[start:end]`, sorted by span. Their spans can overlap."""
    source_numbers: list[SourceNumber] = []
    for pattern in (_NUMBER, _COMPOUND_NUMBER):
        for match in pattern.finditer(text, start, end):
            source_numbers += _parse_span(text, match.span())
    return sorted(source_numbers, key=lambda number: number.span)


def _parse_span(text: str, span: Span) -> Iterator[SourceNumber]:
    start, end = span
    if end - start <= _MAX_NUMERAL_LENGTH and (interpretations := parse_numeral(text[start:end])):
        left_context = text[max(start - _CONTEXT_CHARACTERS, 0) : start]
        right_context = text[end : end + _CONTEXT_CHARACTERS]
        yield SourceNumber(span, text[start:end], interpretations, left_context, right_context)
    elif not text[start:end].isdecimal():
        # The span is a date or a list, such as 30.09.2022.
        for digit_match in regex.compile(r"\d+").finditer(text, start, end):
            yield from _parse_span(text, digit_match.span())


def parse_amount(source_text: str, document_text: str, is_integer: bool) -> list[Decimal]:
    """Return the possible values of `source_text` in ascending order.

    The list is empty unless the text is one number with at most a sign and a currency.
    """
    source_number = max(
        find_source_numbers(source_text), key=lambda number: len(number.numeral), default=None
    )
    if source_number is None:
        return []
    remainder = f"{source_text[: source_number.span[0]]} {source_text[source_number.span[1] :]}"
    if currency := Price.fromstring(source_text).currency:
        remainder = regex.sub(rf"{regex.escape(currency)}\.?", "", remainder, count=1)
    signs = "".join(remainder.split())
    if signs not in ("", "+", "-", "−", "–", "()"):
        return []
    is_negative = source_number.has_minus_sign or signs == "()"
    if signs not in ("", "+") and not is_negative:
        return []
    return sorted(
        -magnitude if is_negative else magnitude
        for magnitude in source_number.get_magnitudes(document_text, is_integer)
    )
