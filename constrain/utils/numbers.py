"""Parses numerals in English and local formats, such as 1,234.56, 1.234,56 and 1 234,56.

`parse_numeral` returns every valid interpretation, for a caller that selects one from the context.
`parse_number` and `find_numbers` select one by convention: 1,234 is 1234, and 1.234 is 1.234.
"""

import re
import unicodedata
from decimal import Decimal
from typing import NamedTuple

FRACTION_KEY = "/"
"""The key of a fraction's value in the result of `parse_numeral`."""

_SPACE_SEPARATOR = r"[ \u00a0\u202f'’]"
_DIGIT_GROUPS = rf"[1-9][0-9]{{0,2}}(?:{_SPACE_SEPARATOR}[0-9]{{3}})+"
GROUPED_INTEGER = rf"{_DIGIT_GROUPS}(?![0-9])"
"""A regex for an integer whose groups are separated by spaces or apostrophes."""
PARTIAL_GROUP_SEPARATOR = rb"[ ']|\xc2\xa0?|\xe2(?:\x80[\xaf\x99]?)?"
"""The separators of `GROUPED_INTEGER` in UTF-8, and their prefixes, at which a token may end."""

_EXPONENT = r"(?:[eE][-+]?[0-9]{1,3})?"
_FRACTION = re.compile(r"(?:(\d+)[ -]?)??(?:([¼-¾⅐-⅞])|(?<!\d)(\d+)[/⁄](\d+))")
_UNGROUPED = re.compile(rf"(?:[0-9]+(?:\.[0-9]+)?|\.[0-9]+){_EXPONENT}")
_COMMA_GROUPED = r"[1-9][0-9]{0,2}(?:,[0-9]{3})+(?:\.[0-9]+)?"
_INDIAN_GROUPED = r"[1-9][0-9]?(?:,[0-9]{2})+,[0-9]{3}(?:\.[0-9]+)?"
_GROUPED_BY_DECIMAL_SEPARATOR = {
    ".": re.compile(f"{_COMMA_GROUPED}|{_INDIAN_GROUPED}"),
    ",": re.compile(r"[1-9][0-9]{0,2}(?:\.[0-9]{3})+(?:,[0-9]+)?"),
}
_ZERO_PADDED = re.compile(r"(?!0,[0-9]{3}\Z)0[0-9]{0,2}(?:,[0-9]{3})+(?:\.[0-9]+)?")
"""A fixed-width numeral such as 001,234. In 0,125 the comma is the decimal separator."""
_PUNCTUATED = r"[0-9]+(?:[.,][0-9]+)*"
_SPACE_GROUPED = rf"{_DIGIT_GROUPS}(?:[.,][0-9]+)?"
_SIGNED_NUMERAL = re.compile(rf"([-+−]?)((?:{_PUNCTUATED}|\.[0-9]+){_EXPONENT}|{_SPACE_GROUPED})")
_SINGLE_NUMBER = re.compile(
    rf"[-+−]?(?:(?!0,[0-9]{{3}}\Z)(?:[0-9]*[.,])?[0-9]+{_EXPONENT}"
    rf"|{_COMMA_GROUPED}|{_ZERO_PADDED.pattern})"
)
# A hyphen that follows a letter or a digit is not a minus sign.
_SEARCH_PATTERNS = (
    re.compile(rf"(?:(?<!\w)-)?{_PUNCTUATED}"),
    re.compile(rf"(?:(?<!\w)-)?(?<![0-9.,]){_SPACE_GROUPED}(?![.,]?[0-9])"),
)


class NumberMatch(NamedTuple):
    start: int
    numeral: str
    value: Decimal


def parse_numeral(numeral: str) -> dict[str, Decimal]:
    """Return each value of the unsigned `numeral`, keyed by the decimal separator that gives it.

    Digits may be in any script. Whitespace and apostrophes are ignored. A fraction has the key
    `FRACTION_KEY`. The result is empty if no format matches, as for 30.09.2022.
    """
    if numeral.isdecimal():
        return {".": Decimal(numeral)}
    if fraction := _FRACTION.fullmatch(numeral):
        return _parse_fraction(fraction)
    normalized = re.sub(r"\d", lambda digit: str(int(digit[0])), re.sub(r"[\s'’]", "", numeral))
    values = {}
    for decimal_separator, grouped_pattern in _GROUPED_BY_DECIMAL_SEPARATOR.items():
        group_separator = "," if decimal_separator == "." else "."
        if group_separator in normalized and not grouped_pattern.fullmatch(normalized):
            continue
        literal = normalized.replace(group_separator, "").replace(decimal_separator, ".")
        if _UNGROUPED.fullmatch(literal):
            values[decimal_separator] = Decimal(literal)
    return values


def _parse_fraction(fraction: re.Match[str]) -> dict[str, Decimal]:
    integer_part, vulgar_fraction, numerator, denominator = fraction.groups()
    if vulgar_fraction:
        numerator, denominator = unicodedata.normalize("NFKC", vulgar_fraction).split("⁄")
    if not Decimal(denominator):
        return {}
    return {FRACTION_KEY: Decimal(integer_part or 0) + Decimal(numerator) / Decimal(denominator)}


def parse_number(text: str) -> Decimal | None:
    """Return the value of `text`, or None unless all of it is one numeral with an optional sign.

    A fraction gives None, because 4/5 may be a date or a rating.
    """
    match = _SIGNED_NUMERAL.fullmatch(text.replace("−", "-"))
    if match is None:
        return None
    sign, numeral = match.groups()
    values = parse_numeral(numeral.replace(",", "") if _ZERO_PADDED.fullmatch(numeral) else numeral)
    value = values.get(".", values.get(","))
    # Unlike the unary minus, copy_negate does not round to the context's precision.
    return value.copy_negate() if value is not None and sign == "-" else value


def is_possible_sequence(numeral: str) -> bool:
    """Return True if `numeral` may also be a list or an identifier, as 10,20,300 and 1 200 may."""
    return not _SINGLE_NUMBER.fullmatch(numeral)


def find_numbers(text: str) -> list[NumberMatch]:
    """Return the signed numbers in `text`, ordered by their start index.

    A numeral with no valid format, such as 3.11.7, gives one match for each digit group. One with
    spaces, such as 1 200, gives a match for its value and one for each group.
    """
    numbers = []
    for pattern in _SEARCH_PATTERNS:
        for match in pattern.finditer(text):
            if (value := parse_number(match[0])) is not None:
                numbers.append(NumberMatch(match.start(), match[0], value))
            else:
                numbers += (
                    NumberMatch(match.start() + group.start(), group[0], Decimal(group[0]))
                    for group in re.finditer("[^.,]+", match[0])
                )
    return sorted(numbers)
