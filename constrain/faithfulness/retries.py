"""Detects a retry that only complies with a limit instead of correcting a distorted value.

After an error that 250 exceeds the maximum, a model often answers 100. That is valid, but no more
accurate than the truncated value.
"""

import re
from collections.abc import Iterator
from decimal import Decimal
from typing import Any

from constrain.faithfulness.equivalence import is_equivalent
from constrain.results import Spoil
from constrain.utils.json_pointer import parse_pointer
from constrain.utils.numbers import find_numbers, is_possible_sequence, parse_number

_MISSING = object()


def is_unfaithful_retry(distortion: Spoil, answer: Any, prompt: str) -> bool:
    """Return True if `answer`, the retry's JSON value or text, does not correct `distortion`."""
    retry_value = _resolve_pointer(distortion.pointer, answer)
    expected = distortion.meant
    if isinstance(expected, list | dict):
        return _is_unfaithful_resize(distortion, retry_value, prompt)
    if isinstance(retry_value, str) and _is_reformatted(str(expected), retry_value):
        return False
    if _occurs_in_prompt(expected, prompt, include_digit_groups=True):
        return True
    if retry_value not in (_MISSING, None) and _occurs_in_prompt(retry_value, prompt):
        return False
    if retry_value == distortion.written:
        return True
    number = parse_number(str(retry_value))
    return number is not None and float(number) in distortion.bounds


def _is_unfaithful_resize(distortion: Spoil, retry_value: Any, prompt: str) -> bool:
    if not _occurs_in_prompt(distortion.meant, prompt, include_digit_groups=True):
        return False
    was_truncated = len(distortion.meant) == len(distortion.written)
    # A retry cannot drop items that the prompt lists, and can add only items in the prompt.
    return was_truncated or retry_value is _MISSING or not _occurs_in_prompt(retry_value, prompt)


def _is_reformatted(expected: str, retry_value: str) -> bool:
    """Return True if the texts are one value in two formats, such as 2018-06-24 and 24/06/2018."""
    groups = sorted(map(int, re.findall("[0-9]{1,99}", expected)))
    has_same_groups = groups == sorted(map(int, re.findall("[0-9]{1,99}", retry_value)))
    is_numeric = (
        len(groups) > 1 and parse_number(expected) is None and not re.search(r"[^\W\d]", expected)
    )
    return (is_numeric and has_same_groups) or is_equivalent(expected, retry_value)


def _occurs_in_prompt(value: Any, prompt: str, *, include_digit_groups: bool = False) -> bool:
    """Return True if `prompt` contains each scalar of `value`, ignoring sign, case and spacing.

    With `include_digit_groups`, 300 also occurs in 10,20,300, which is a number or a list.
    """
    if isinstance(value, list | dict):
        members = value.values() if isinstance(value, dict) else value
        return all(
            _occurs_in_prompt(member, prompt, include_digit_groups=include_digit_groups)
            for member in members
        )
    if value is None or isinstance(value, bool):
        return True
    text = str(value)
    number = parse_number(text)
    if number is not None and abs(number) in _find_magnitudes(prompt, include_digit_groups):
        return True
    can_match_as_text = number is None or is_possible_sequence(text)
    return can_match_as_text and _normalize_text(text) in _normalize_text(prompt)


def _find_magnitudes(text: str, include_digit_groups: bool) -> Iterator[Decimal]:
    for number in find_numbers(text):
        yield abs(number.value)
        if include_digit_groups and is_possible_sequence(number.numeral):
            yield from map(Decimal, re.findall("[0-9]+", number.numeral))


def _normalize_text(text: str) -> str:
    return " ".join(text.casefold().split())


def _resolve_pointer(pointer: str, value: Any) -> Any:
    for key in parse_pointer(pointer):
        if isinstance(value, list):
            value = dict(zip(map(str, range(len(value))), value, strict=True))
        value = value.get(key, _MISSING) if isinstance(value, dict) else _MISSING
    return value
