"""Decides whether a restatement is the model's answer or a guess."""

import re
from collections.abc import Iterator
from decimal import Decimal
from typing import NamedTuple

from constrain.faithfulness.alignment import JsonNumber
from constrain.faithfulness.answer_formats import ParsedAnswer
from constrain.faithfulness.equivalence import normalize_alphanumeric
from constrain.utils.numbers import find_numbers, parse_numeral

MIN_SUPPORTED_PROBABILITY = 0.2
"""For a value that another answer supports."""
_MIN_REPEATED_PROBABILITY = 0.5
"""For the mean of two equal answers that have no other support, unless the value is a label."""
_MIN_UNSUPPORTED_PROBABILITY = 0.9
"""For a restatement that has no other support. A guess after a refusal has less."""
_ENDS_WITH_MINUS_SIGN = re.compile(r"(?<!\w)[-−][^\w\s]?\Z")
"""A currency symbol may stand between a sign and its digits."""


class DirectAnswer(NamedTuple):
    parsed: ParsedAnswer
    probability: float


class Evidence(NamedTuple):
    """A restatement, and the model's other answers."""

    restatement: ParsedAnswer
    probability: float | None
    """The restatement's probability, or None if the backend reports none."""
    free_answer: str
    direct_answer: DirectAnswer | None

    @property
    def is_null_contradicted(self) -> bool:
        """True for an uncertain null, if the free answer contains a valid direct answer."""
        if self.restatement.values or self._is_certain or self.direct_answer is None:
            return False
        direct = self.direct_answer.parsed
        return direct.text is not None and self._is_contained(direct)

    def is_supported(self, is_label: bool) -> bool:
        """Return False for a probable guess. A free answer may paraphrase a label."""
        is_contained = self._is_contained(self.restatement)
        if self.probability is None and self.restatement.text is None:
            return is_contained
        if self._is_certain:
            return True
        is_probable = (self.probability or 0) >= MIN_SUPPORTED_PROBABILITY
        direct, direct_probability = self.direct_answer or (ParsedAnswer(None, ()), 0.0)
        if direct.text is not None and direct.text == self.restatement.text:
            mean_probability = (direct_probability + (self.probability or 0)) / 2
            is_repeated = is_label or mean_probability >= _MIN_REPEATED_PROBABILITY
            return is_contained or (is_probable and is_repeated)
        # A free answer that also contains another direct answer does not decide between the two.
        is_ambiguous = direct.values != self.restatement.values and self._is_contained(direct)
        return is_contained and is_probable and not is_ambiguous

    @property
    def _is_certain(self) -> bool:
        return self.probability is None or self.probability >= _MIN_UNSUPPORTED_PROBABILITY

    def _is_contained(self, answer: ParsedAnswer) -> bool:
        values = answer.values
        return bool(values) and all(_contains_value(self.free_answer, value) for value in values)


def _contains_value(text: str, value: str) -> bool:
    """Return True if `text` has the number `value`, or its letters and digits in any layout."""
    if isinstance(value, JsonNumber):
        return Decimal(value) in _iterate_number_values(text)
    characters = normalize_alphanumeric(value)
    pattern = r"[\W_]?".join(map(re.escape, characters)) or re.escape(value)
    return bool(value and re.search(rf"(?<![a-z0-9]){pattern}(?![a-z0-9])", text.casefold()))


def _iterate_number_values(text: str) -> Iterator[Decimal]:
    """Yield the value of each numeral in `text`. An ambiguous one, as 2.400, is an integer."""
    for start, numeral, _ in find_numbers(text):
        digits = numeral.lstrip("-−")
        is_negative = digits != numeral or _ENDS_WITH_MINUS_SIGN.search(text, 0, start)
        if values := parse_numeral(digits).values():
            yield -max(values) if is_negative else max(values)
