"""Search for the spans of a chunk that match a string or a number."""

import functools
import re
from decimal import Decimal

from constrain.compiler.json_schema.verbatim import Span, find_verbatim_spans, has_partial_word
from constrain.extraction.pipeline.chunking import TextChunk
from constrain.extraction.pipeline.numbers import SourceNumber, find_source_numbers

_MAX_FUZZY_MATCH_LENGTH = 200
_NUMBER_INTERIOR = re.compile(r"(?<=\d)[.,]\d|(?<=\d[.,])\d")


class SpanFinder:
    """A cached span search in one chunk. All spans are offsets into the entire document."""

    def __init__(self, chunk: TextChunk) -> None:
        self.chunk = chunk
        self.document_text = chunk.document
        self.find_string_spans = functools.cache(self._search_string)
        self.find_number_spans = functools.cache(self._search_number)

    @functools.cached_property
    def numbers(self) -> list[SourceNumber]:
        return find_source_numbers(self.document_text, self.chunk.start, self.chunk.end)

    def _search_string(self, value: str) -> list[Span]:
        """Return the spans of `value` in the chunk, or else in the chunk's table header."""
        chunk = self.chunk
        spans = self._search_string_in_range(value, chunk.start, chunk.end)
        if spans or not chunk.header:
            return spans
        header_start = self.document_text.rfind(chunk.header, 0, chunk.start)
        return self._search_string_in_range(value, header_start, header_start + len(chunk.header))

    def _search_string_in_range(self, value: str, start: int, end: int) -> list[Span]:
        exact_spans = list(
            filter(
                self._is_on_word_boundaries,
                find_verbatim_spans(value, self.document_text, start, end),
            )
        )
        alphanumerics = re.findall(r"[^\W_]", value)
        if exact_spans or not 0 < len(alphanumerics) <= _MAX_FUZZY_MATCH_LENGTH:
            return exact_spans
        # Fall back to a match that ignores case, whitespace and punctuation.
        fuzzy_pattern = re.compile(r"[\W_]{0,5}".join(alphanumerics), re.IGNORECASE)
        spans = (match.span() for match in fuzzy_pattern.finditer(self.document_text, start, end))
        return list(filter(self._is_on_word_boundaries, spans))

    def _is_on_word_boundaries(self, span: Span) -> bool:
        is_inside_number = any(
            _NUMBER_INTERIOR.match(self.document_text, offset) for offset in span
        )
        return not is_inside_number and not has_partial_word(self.document_text, *span)

    def _search_number(self, value: Decimal, is_integer: bool) -> dict[Span, SourceNumber]:
        """Return the numbers equal to `value` by span, or else those with the opposite sign."""
        magnitude_matches = [
            number
            for number in self.numbers
            if number.has_magnitude(abs(value), self.document_text, is_integer)
        ]
        sign_matches = [number for number in magnitude_matches if has_matching_sign(number, value)]
        return {number.span: number for number in sign_matches or magnitude_matches}


def has_matching_sign(number: SourceNumber, value: Decimal) -> bool:
    return (
        not value or number.has_minus_sign == (value < 0) or (value < 0 and number.is_parenthesized)
    )
