"""Equivalence of texts that differ only in formatting, such as punctuation or zero padding."""

import re

from constrain.utils.numbers import find_numbers, is_possible_sequence, parse_number

_SIGN = re.compile(
    r"[<>=!]=|<>|[<>=±≤≥≠~]|(?<=[^\W_])(?:[+#*]+|[-−])(?![-\w])|(?<![\w-])[-−–](?=[^\w\s]?[0-9])"
)
"""Punctuation that changes the meaning of a text: >=, C++, A-, -5."""
_FRACTION = re.compile(r"(?<![0-9.])([0-9]+)\.([0-9]+)(?![0-9]|\.[0-9])")
_ALPHANUMERIC_RUN = re.compile(r"[0-9]+|[^\W0-9_]+")


def _contains_value(text: str, numeral: str) -> bool:
    """Return True if `text` has the value of `numeral`, or each group of one such as 24.06.2018."""
    numbers = find_numbers(text)
    if (value := parse_number(numeral)) is None:
        expected_values = {number.value for number in find_numbers(numeral)}
        return expected_values <= {number.value for number in numbers}
    # A later number in a local format may be unrelated to `numeral`, so only the first one counts.
    return any(
        number.start == numbers[0].start
        or not (is_possible_sequence(numeral) or is_possible_sequence(number.numeral))
        for number in numbers
        if number.value == value
    )


def contains_numeral(generated_text: str, unconstrained_numeral: str) -> bool:
    """Return True if `generated_text` contains `unconstrained_numeral`, in any digit grouping."""
    if _contains_value(generated_text, unconstrained_numeral):
        return True
    if unconstrained_numeral.startswith("-"):
        return False
    groups = re.findall("[0-9]+", generated_text)
    expected_groups = re.findall("[0-9]+", unconstrained_numeral)
    if len(expected_groups) > 1:
        return groups[: len(expected_groups)] == expected_groups
    # For example, 555-1234 contains 5551234, but 12.5 does not contain 125.
    is_one_number = bool(re.match(r"[0-9]+\.[0-9]+(?![.0-9])", generated_text))
    joined_groups = {"".join(groups[:count]) for count in range(2, len(groups) + 1)}
    return expected_groups[0] in joined_groups and not is_one_number


def normalize_alphanumeric(text: str) -> str:
    return "".join(_ALPHANUMERIC_RUN.findall(text)).casefold()


def _split_runs(text: str) -> list[str]:
    return [run.lstrip("0") for run in _ALPHANUMERIC_RUN.findall(text.casefold())]


def _is_sign_dropped(unconstrained_text: str, generated_text: str) -> bool:
    is_point_dropped = any(
        integer + fraction in generated_text
        for integer, fraction in _FRACTION.findall(unconstrained_text)
    )
    generated_signs = [sign.replace("−", "-") for sign in _SIGN.findall(generated_text)]
    return is_point_dropped or any(
        sign.replace("−", "-") not in generated_signs for sign in _SIGN.findall(unconstrained_text)
    )


def is_equivalent(unconstrained_text: str, generated_text: str) -> bool:
    """Return True if the texts differ only in separators, case, zero padding or number format."""
    expected_number = parse_number(unconstrained_text)
    generated_number = parse_number(generated_text)
    if expected_number is not None and generated_number is not None:
        return expected_number == generated_number
    if _is_sign_dropped(unconstrained_text, generated_text):
        return False
    if normalize_alphanumeric(unconstrained_text) == normalize_alphanumeric(generated_text):
        return True
    # For example, 14:30 is equivalent to 14:30:00Z.
    expected_runs = _split_runs(unconstrained_text)
    generated_runs = _split_runs(generated_text)
    added_runs = generated_runs[len(expected_runs) :]
    is_only_padded = all(run in ("", "t", "z") for run in added_runs)
    return (
        bool(expected_runs)
        and generated_runs[: len(expected_runs)] == expected_runs
        and is_only_padded
    )


def is_equivalent_prefix(unconstrained_prefix: str, generated_text: str) -> bool:
    """Like `is_equivalent`, when only a prefix of the unconstrained text is known."""
    if _is_sign_dropped(unconstrained_prefix, generated_text):
        return False
    if unconstrained_prefix[-1:].isalnum():
        return normalize_alphanumeric(generated_text).startswith(
            normalize_alphanumeric(unconstrained_prefix)
        )
    expected_runs = _split_runs(unconstrained_prefix)
    generated_runs = _split_runs(generated_text)
    run_count = len(expected_runs)
    return generated_runs[:run_count] == expected_runs and len(generated_runs) > run_count
