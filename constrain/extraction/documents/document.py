"""The `Document` type: extracted text with word positions and a list of skipped parts."""

import bisect
from collections.abc import Iterable, Iterator
from typing import NamedTuple, Self

_MIN_OCR_CONFIDENCE = 0.9
"""A word with lower OCR confidence gets a warning. A higher threshold detects more recognition
errors, and flags more correct words."""


class BoundingBox(NamedTuple):
    left: float
    top: float
    right: float
    bottom: float

    @classmethod
    def from_boxes(cls, boxes: Iterable[BoundingBox]) -> BoundingBox:
        """Return the smallest box that encloses all `boxes`."""
        lefts, tops, rights, bottoms = zip(*boxes, strict=True)
        return cls(min(lefts), min(tops), max(rights), max(bottoms))

    def contains_center(self, other: BoundingBox) -> bool:
        """Return True if the center of `other` is inside this box."""
        is_within_width = self.left <= (other.left + other.right) / 2 <= self.right
        return is_within_width and self.top <= (other.top + other.bottom) / 2 <= self.bottom

    def scale_to(self, outer_box: BoundingBox) -> BoundingBox:
        """Map this box from fractions of `outer_box` to the coordinates of that box."""
        left, right = (
            outer_box.left + x * (outer_box.right - outer_box.left) for x in (self.left, self.right)
        )
        top, bottom = (
            outer_box.top + y * (outer_box.bottom - outer_box.top) for y in (self.top, self.bottom)
        )
        return BoundingBox(left, top, right, bottom)


class WordProvenance(NamedTuple):
    """The character span, page number, bounding box and OCR confidence of one word."""

    start: int
    end: int
    page: int
    box: BoundingBox
    """In fractions of the page's width and height."""
    confidence: float


class Document(str):
    """The text of a file, as a `str` with metadata that `extract` uses for boxes and warnings."""

    unread: tuple[str, ...]
    """A message for each part that the reader skipped. `extract` adds them to `Record.doubts`."""
    places: tuple[WordProvenance, ...]
    """The position of each word of a PDF or an image, in text order."""

    def __new__(
        cls, text: str, unread: Iterable[str] = (), places: Iterable[WordProvenance] = ()
    ) -> Self:
        document = super().__new__(cls, text)
        document.unread = tuple(dict.fromkeys(unread))
        document.places = tuple(places)
        return document

    def _iterate_words_in_span(self, span: tuple[int, int]) -> Iterator[WordProvenance]:
        index = bisect.bisect_right(self.places, span[0], key=lambda word: word.end)
        while index < len(self.places) and self.places[index].start < span[1]:
            yield self.places[index]
            index += 1

    def box_of(self, span: tuple[int, int]) -> BoundingBox | None:
        """Return the bounding box of the words of `span` on its first page, or None if unknown."""
        words = list(self._iterate_words_in_span(span))
        if not words or not words[0].page:
            return None
        bbox = BoundingBox.from_boxes(word.box for word in words if word.page == words[0].page)
        return BoundingBox(*(round(edge, 4) for edge in bbox))

    def doubts_at(self, span: tuple[int, int]) -> list[str]:
        """Return a warning for the words of `span` that have low OCR confidence, in a list."""
        uncertain_words = [
            word
            for word in self._iterate_words_in_span(span)
            if word.confidence < _MIN_OCR_CONFIDENCE
        ]
        quoted_words = ", ".join(repr(self[word.start : word.end]) for word in uncertain_words)
        return [f"OCR was unsure of {quoted_words}"] if uncertain_words else []


def join_documents(parts: Iterable[str], separator: str = "\n\n") -> Document:
    """Concatenate `parts` into one document, retaining skipped parts and OCR confidences.

    Page numbers are reset to 0 because they do not apply to the result, so it has no boxes.
    """
    texts = []
    skipped_parts: list[str] = []
    words: list[WordProvenance] = []
    offset = 0
    for part in parts:
        text = part.replace("\f", "\n").rstrip()
        if isinstance(part, Document):
            skipped_parts += part.unread
            words += [
                word._replace(start=word.start + offset, end=word.end + offset, page=0)
                for word in part.places
            ]
        if text:
            texts.append(text)
            offset += len(text) + len(separator)
    return Document(separator.join(texts), skipped_parts, words)
