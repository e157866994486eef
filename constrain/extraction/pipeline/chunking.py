"""Splitting of long texts into overlapping chunks at natural boundaries."""

import bisect
import functools
import itertools
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from semantic_text_splitter import TextSplitter

_OVERLAP_RATIO = 0.1
"""A larger overlap keeps longer passages within one chunk, but more text is processed twice."""
_MAX_CHARACTERS_PER_TOKEN = 16
_SAMPLE_CHARACTERS = 4000
_SIZE_SAFETY_FACTOR = 0.9
"""Chunks are sized in characters, and some have more tokens per character than the sample."""
_BISECTION_RATIO = 0.65
"""With a ratio of 0.5, the overlap and the boundary alignment would produce a third chunk."""
_MIN_COUNT_BY_DELIMITER = {"|": 1, "\t": 1, ";": 2, ",": 2}
"""The number of occurrences of each delimiter that identifies a line as a table row."""
_MIN_TABLE_ROWS = 3
_BOUNDARY_PATTERNS = [re.compile(pattern) for pattern in (r"\n\s*", r"[.!?]\s+|[。！？]", r"\s+")]
"""The boundaries at which an overlap can start, in order of preference."""


class TextChunk(NamedTuple):
    """The range of a document that one prompt contains."""

    document: str
    start: int
    end: int
    header: str = ""
    """The header of the table in which the chunk starts, if any."""

    @classmethod
    def from_document(cls, document: str) -> TextChunk:
        return cls(document, 0, len(document))

    @property
    def is_entire_document(self) -> bool:
        return self.end - self.start == len(self.document)

    @property
    def prompt_text(self) -> str:
        return self.header + self.document[self.start : self.end]


class _Table(NamedTuple):
    start: int
    end: int
    header: str


def _get_row_signature(line: str) -> tuple[str, int] | None:
    """Return a key that all rows of one table share, or None if `line` is not a table row."""
    for delimiter, min_count in _MIN_COUNT_BY_DELIMITER.items():
        delimiter_count = line.count(delimiter)
        if delimiter_count >= min_count:
            # Commas and semicolons also occur in prose, so the rows must have equal counts.
            return delimiter, delimiter_count if min_count > 1 else 0
    return None


def _iterate_tables(document: str) -> Iterator[_Table]:
    start = 0
    for signature, group in itertools.groupby(
        document.splitlines(keepends=True), _get_row_signature
    ):
        lines = list(group)
        end = start + sum(map(len, lines))
        if signature is not None and len(lines) >= _MIN_TABLE_ROWS:
            has_separator_line = not lines[1].strip("|:- \r\n")
            yield _Table(start, end, "".join(lines[: 2 if has_separator_line else 1]))
        start = end


@functools.lru_cache(2)
def _find_tables(document: str) -> list[_Table]:
    """Return the tables of `document`. Cached, because each chunk can be split again."""
    return list(_iterate_tables(document))


def _find_overlap_start(text: str, min_offset: int, max_offset: int) -> int:
    for pattern in _BOUNDARY_PATTERNS:
        match = pattern.search(text, max(min_offset, 0), max_offset)
        if match and match.end() < max_offset:
            return match.end()
    return max_offset


class ChunkSplitter:
    """A splitter whose chunks have at most `max_token_count` tokens."""

    def __init__(self, count_tokens: Callable[[str], int], max_token_count: int) -> None:
        self._count_tokens = count_tokens
        self._max_token_count = max_token_count

    def is_within_token_limit(self, text: str) -> bool:
        if len(text) > self._max_token_count * _MAX_CHARACTERS_PER_TOKEN:
            return False
        is_short = len(text.encode(errors="replace")) < self._max_token_count
        return is_short or self._count_tokens(text) <= self._max_token_count

    def split_chunk(self, chunk: TextChunk) -> list[TextChunk]:
        """Split `chunk` into overlapping chunks within the token limit."""
        sample = chunk.prompt_text[:_SAMPLE_CHARACTERS]
        target_length = (
            _SIZE_SAFETY_FACTOR * self._max_token_count * len(sample) / self._count_tokens(sample)
        )
        return list(self._iterate_chunks(chunk, target_length, _find_tables(chunk.document)))

    def bisect_chunk(self, chunk: TextChunk) -> list[TextChunk]:
        """Split `chunk` into approximately two overlapping halves."""
        target_length = (chunk.end - chunk.start) * _BISECTION_RATIO
        return list(self._iterate_chunks(chunk, target_length, _find_tables(chunk.document)))

    def _iterate_chunks(
        self, parent: TextChunk, target_length: float, tables: list[_Table]
    ) -> Iterator[TextChunk]:
        overlap_length = int(target_length * _OVERLAP_RATIO)
        # TextSplitter's overlap option omits the overlap after a paragraph that exceeds it.
        splitter = TextSplitter(max(int(target_length) - overlap_length, 2))
        # TextSplitter rejects lone surrogates. Replacing each with one "?" preserves the offsets.
        text = parent.document[parent.start : parent.end].encode(errors="replace").decode()
        for offset, segment in splitter.chunk_indices(text):
            start = parent.start + _find_overlap_start(text, offset - overlap_length, offset)
            end = parent.start + offset + len(segment)
            chunk = TextChunk(parent.document, start, end, self._find_table_header(start, tables))
            if end - start <= 2 or self.is_within_token_limit(chunk.prompt_text):
                yield chunk
            else:
                yield from self._iterate_chunks(chunk, (end - start) * _BISECTION_RATIO, tables)

    def _find_table_header(self, offset: int, tables: list[_Table]) -> str:
        """Return the header of the table at `offset`, or "" if there is none or it is too long."""
        index = bisect.bisect_right(tables, offset, key=lambda table: table.start) - 1
        if index < 0:
            return ""
        table = tables[index]
        is_in_table_body = table.start + len(table.header) <= offset < table.end
        is_header_short = len(
            table.header
        ) < self._max_token_count // 2 or self.is_within_token_limit(table.header * 2)
        return table.header if is_in_table_body and is_header_short else ""
