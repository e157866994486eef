"""Detection of a list or a string in which the model has started to repeat itself."""

import re
from collections import Counter

from constrain.api.jobs.base import Repetition
from constrain.compiler.json_schema.verbatim import Span, find_verbatim_spans
from constrain.decoding.cursor import ReplyCursor
from constrain.utils.json_lexer import JsonToken, iterate_leaves, tokenize_json
from constrain.utils.partial_json import parse_partial_json

_MIN_REPEAT_COUNT = 3
"""A repetition is this many consecutive items that exceed their occurrence count in the text."""
_MIN_UNGROUNDED_REPEAT_BYTES = 160
"""Values such as labels and numbers can repeat legitimately, so they need a longer repetition."""
_STRING_CHECK_INTERVAL_TOKENS = 16
_MAX_PERIOD = 400
_STRING_UNIT = re.compile(r"(?P<number>\d{1,9})|\\u\w{4}|\\?.", re.DOTALL)
"""A number, or one character in JSON string encoding."""


def _find_open_lists(answer: bytes) -> dict[int, list[Span]]:
    """Return the spans of the complete items of each unclosed list in `answer`, by depth."""
    containers: list[tuple[JsonToken, list[Span]]] = []
    for token in tokenize_json(answer)[0]:
        if token.text in b"[{":
            containers.append((token, []))
            continue
        start = containers.pop()[0].start if token.text in b"]}" else token.start
        if containers:
            containers[-1][1].append((start, token.end))
    return {
        depth: item_spans
        for depth, (opening_token, item_spans) in enumerate(containers)
        if opening_token.text == b"["
    }


def _find_periodic_suffix(text: str) -> int | None:
    """Return the offset at which `text` becomes periodic, or None. All numbers compare equal."""
    units = list(_STRING_UNIT.finditer(text))
    normalized_units = ["0" if unit["number"] else unit[0] for unit in units]
    for period in range(1, min(len(normalized_units) // (_MIN_REPEAT_COUNT + 1), _MAX_PERIOD) + 1):
        start = len(normalized_units)
        while (
            start > period and normalized_units[start - 1] == normalized_units[start - 1 - period]
        ):
            start -= 1
        has_enough_repeats = len(normalized_units) - start >= _MIN_REPEAT_COUNT * period
        if has_enough_repeats and len(text) - units[start].start() >= _MIN_UNGROUNDED_REPEAT_BYTES:
            return units[start].start()
    return None


class RepetitionDetector:
    """A `RepetitionFinder` that permits the repetitions that `source_text` itself contains."""

    def __init__(self, source_text: str) -> None:
        self._source_text = source_text
        self._occurrence_counts: dict[bytes, int] = {}

    def __call__(self, cursor: ReplyCursor) -> Repetition | None:
        answer = cursor.answer
        repetition = None
        if b"," in cursor.vocabulary.text_of(cursor.tokens[-1]) and b"[" in answer:
            repetition = self._find_list_repetition(answer)
        if repetition is None and len(cursor.tokens) % _STRING_CHECK_INTERVAL_TOKENS == 0:
            repetition = self._find_string_repetition(answer)
        return repetition

    def find_in_answer(self, answer: bytes) -> Repetition | None:
        return self._find_list_repetition(answer) or self._find_string_repetition(answer)

    def _find_list_repetition(self, answer: bytes) -> Repetition | None:
        for depth, spans in _find_open_lists(answer).items():
            retained_count = self._count_items_before_repetition(
                [answer[start:end] for start, end in spans]
            )
            if retained_count is not None:
                return Repetition(spans[retained_count - 1][1], b"]", depth)
        return None

    def _find_string_repetition(self, answer: bytes) -> Repetition | None:
        _, quote_offset = tokenize_json(answer)
        if answer[quote_offset : quote_offset + 1] != b'"':
            return None
        string_content = answer[quote_offset + 1 :].decode(errors="ignore")
        start = _find_periodic_suffix(string_content)
        if start is None:
            return None
        value = parse_partial_json('"' + string_content)
        repeated_suffix = "".join(value.split())[-_MIN_UNGROUNDED_REPEAT_BYTES:]
        if repeated_suffix and repeated_suffix in "".join(self._source_text.split()):
            return None
        return Repetition(quote_offset + 1 + len(string_content[:start].encode()), b'"')

    def _count_items_before_repetition(self, items: list[bytes]) -> int | None:
        """Return the number of `items` before a trailing repetition, or None if there is none."""
        item_counts = Counter(items)
        retained_count = len(items)
        while retained_count and item_counts[items[retained_count - 1]] > max(
            self._count_occurrences(items[retained_count - 1]), 1
        ):
            retained_count -= 1
            item_counts[items[retained_count]] -= 1
        repeated_items = items[retained_count:]
        is_grounded = all(map(self._count_occurrences, repeated_items))
        is_long = sum(map(len, repeated_items)) >= _MIN_UNGROUNDED_REPEAT_BYTES
        return (
            retained_count
            if len(repeated_items) >= _MIN_REPEAT_COUNT and (is_grounded or is_long)
            else None
        )

    def _count_occurrences(self, item: bytes) -> int:
        """Return the lowest nonzero occurrence count in the text among the strings of `item`."""
        if item not in self._occurrence_counts:
            values = [leaf.value for leaf in iterate_leaves(item)]
            strings = [value for value in values if isinstance(value, str)]
            counts = [
                len(list(find_verbatim_spans(string, self._source_text))) for string in strings
            ]
            self._occurrence_counts[item] = min(filter(None, counts), default=0)
        return self._occurrence_counts[item]
