"""Grouping of a page's phrases into lines and cells."""

import itertools
from collections.abc import Iterable
from typing import NamedTuple

import regex

from constrain.extraction.documents.document import BoundingBox

CELL_GAP_RATIO = 0.7
"""The minimum gap between cells, as a multiple of the text height. A smaller value splits justified
lines, and a larger one merges closely spaced columns."""
PROSE_GAP_RATIO = 1.5
"""The minimum gap between cells of a line that is not part of a table."""
_RIGHT_TO_LEFT = regex.compile(r"[\p{Bidi_Class=R}\p{Bidi_Class=AL}]")
_MAX_NEIGHBOR_COUNT = 8
_LEFT_TO_RIGHT = regex.compile(r"\p{Bidi_Class=L}")


class Word(NamedTuple):
    text: str
    left: float
    """The start coordinate along the direction of the line."""
    box: BoundingBox
    """In fractions of the page, in its display orientation."""
    confidence: float = 1.0
    is_hyphenated: bool = False
    """True if the word is hyphenated at the end of a line and continues on the next."""


class Phrase(NamedTuple):
    """A sequence of adjacent words on one line."""

    words: list[Word]
    box: BoundingBox
    """In a coordinate system that is rotated so that the words are upright."""

    @property
    def height(self) -> float:
        return self.box.bottom - self.box.top

    @property
    def text(self) -> str:
        return " ".join(word.text for word in self.words)


type LayoutLine = list[Phrase]
"""The cells of a line, from left to right."""


def group_into_lines(
    phrases: Iterable[Phrase], gap_ratio: float = CELL_GAP_RATIO
) -> list[LayoutLine]:
    """Group `phrases` into lines from top to bottom, and split each line into cells."""
    rows: list[list[Phrase]] = []
    for phrase in sorted(phrases, key=lambda phrase: phrase.box.top + phrase.box.bottom):
        if rows and _is_on_row(rows[-1], phrase):
            rows[-1].append(phrase)
        else:
            rows.append([phrase])
    return [merge_into_cells(row, gap_ratio) for row in rows]


def _is_on_row(row: list[Phrase], phrase: Phrase) -> bool:
    bbox = phrase.box
    # On a slightly skewed page, only neighboring phrases have the same vertical position.
    nearest = min(row[-_MAX_NEIGHBOR_COUNT:], key=lambda other: abs(other.box.left - bbox.left))
    distance = max(nearest.box.left - bbox.right, bbox.left - nearest.box.right)
    vertical_overlap = min(nearest.box.bottom, bbox.bottom) - max(nearest.box.top, bbox.top)
    height = min(nearest.height, phrase.height)
    is_stacked = distance < -height and vertical_overlap < 0.9 * height
    return vertical_overlap >= height / 2 and not is_stacked


def merge_into_cells(phrases: list[Phrase], gap_ratio: float) -> LayoutLine:
    """Merge the `phrases` of one line whose gap is at most `gap_ratio` times the text height."""
    cells: LayoutLine = []
    for phrase in sorted(phrases, key=lambda phrase: phrase.box.left):
        previous_cell = cells[-1] if cells else None
        if previous_cell is None or phrase.box.left - previous_cell.box.right > gap_ratio * min(
            previous_cell.height, phrase.height
        ):
            cells.append(Phrase(list(phrase.words), phrase.box))
        elif (
            phrase.text != previous_cell.text
            or phrase.box.left > previous_cell.box.left + phrase.height / 3
        ):
            # The condition drops a duplicate at the same position, which simulates bold type.
            previous_cell.words.extend(phrase.words)
            cells[-1] = Phrase(
                previous_cell.words, BoundingBox.from_boxes([previous_cell.box, phrase.box])
            )
    return [cell._replace(words=_sort_in_reading_order(cell)) for cell in cells]


def is_right_to_left(text: str) -> bool:
    """Return True if `text` has more right-to-left than left-to-right characters."""
    right_to_left_count = len(_RIGHT_TO_LEFT.findall(text))
    return right_to_left_count > 0 and right_to_left_count > len(_LEFT_TO_RIGHT.findall(text))


def _sort_in_reading_order(cell: Phrase) -> list[Word]:
    """Return the words of `cell` in logical order, which differs for bidirectional text."""
    if not _RIGHT_TO_LEFT.search(cell.text):
        return cell.words
    is_reversed = is_right_to_left(cell.text)
    opposite_direction = _LEFT_TO_RIGHT if is_reversed else _RIGHT_TO_LEFT
    sorted_words = sorted(cell.words, key=lambda word: word.left, reverse=is_reversed)
    words: list[Word] = []
    for is_opposite_run, run in itertools.groupby(
        sorted_words, lambda word: bool(opposite_direction.search(word.text))
    ):
        words += list(run)[:: -1 if is_opposite_run else 1]
    return words
