"""Finds the value that a `FakeModel` restates if its reply is an English sentence.

A real model selects the value itself. These heuristics replace that step, to keep tests short.
"""

import datetime
import re
from collections.abc import Iterator

from constrain.constraints.base import Constraint
from constrain.faithfulness.alignment import align_answer

_MAX_VALUE_WORDS = 12
_WORD = re.compile(r"\S+")
_PUNCTUATION = ".,;:!?*`()$"
_NEGATION = re.compile(r"\b(not|never)\b|n't\b", re.IGNORECASE)
_NUMBER = re.compile(r"-?[0-9]+(?:\.[0-9]+)?")
_THOUSANDS_SEPARATOR = re.compile(r"(?<=[0-9]),(?=[0-9]{3}\b)")
_BOOLEANS = {"yes": "true", "no": "false"}
_INPUT_FORMATS = {
    "%B %d, %Y": "%Y-%m-%d",
    "%d %B %Y": "%Y-%m-%d",
    "%I:%M %p": "%H:%M",
    "%I %p": "%H:%M",
}


def find_value(sentence: str, constraint: Constraint) -> str:
    """Return the only value in `sentence` that satisfies `constraint`.

    If there is no unique value, return the text that best explains the resulting error.
    """
    words = _WORD.findall(_THOUSANDS_SEPARATOR.sub("", sentence))
    values = list(dict.fromkeys(_iterate_values(words, constraint)))
    is_yes_or_no = bool(values) and words[0].strip(_PUNCTUATION).lower() in _BOOLEANS
    if is_yes_or_no or (len(values) == 1 and not _NEGATION.search(sentence)):
        return values[0]
    numbers = _NUMBER.findall(" ".join(words))
    return numbers[0] if len(numbers) == 1 and constraint.is_json and not values else sentence


def _iterate_values(words: list[str], constraint: Constraint) -> Iterator[str]:
    """Yield the longest runs of `words` that satisfy `constraint`, without overlaps."""
    start = 0
    while start < len(words):
        end = min(start + _MAX_VALUE_WORDS, len(words))
        while end > start:
            variants = _iterate_phrase_variants(" ".join(words[start:end]))
            values = (align_answer(variant, constraint) for variant in variants)
            if value := next(filter(None, values), None):
                yield value
                break
            end -= 1
        start = max(end, start + 1)


def _iterate_phrase_variants(phrase: str) -> Iterator[str]:
    """Yield `phrase` unchanged, without punctuation, and as a JSON boolean or ISO date or time."""
    yield phrase
    yield (phrase := phrase.strip(_PUNCTUATION))
    if phrase.lower() in _BOOLEANS:
        yield _BOOLEANS[phrase.lower()]
    for input_format, output_format in _INPUT_FORMATS.items():
        try:
            yield datetime.datetime.strptime(phrase, input_format).strftime(output_format)
        except ValueError:
            continue
