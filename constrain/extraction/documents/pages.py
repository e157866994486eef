"""Assembly of page phrases into a `Document`. A form feed terminates each page."""

from collections.abc import Iterable

from constrain import InvalidInput
from constrain.extraction.documents.document import BoundingBox, Document, WordProvenance
from constrain.extraction.documents.lines import Phrase, Word, group_into_lines
from constrain.extraction.documents.page_layout import LayoutRow, split_into_blocks
from constrain.extraction.limits import MAX_TEXT_CHARACTERS

_PARAGRAPH_GAP_RATIO = 1.0
"""A vertical gap of more than this multiple of the text height starts a new paragraph."""


class PagedDocumentBuilder:
    def __init__(self, source_name: str) -> None:
        self._source_name = source_name
        self.skipped_parts: list[str] = []
        self._fragments: list[str] = []
        self._words: list[WordProvenance] = []
        self._character_count = 0
        self._page_number = 0
        self._hyphenated_word: Word | None = None
        """The last word of the previous line, if it is hyphenated."""

    def add_page(self, layers: Iterable[list[Phrase]]) -> None:
        """Append one page. Each of `layers` contains the phrases of one text direction.

        Raises `InvalidInput` if the document exceeds `MAX_TEXT_CHARACTERS`.
        """
        self._page_number += 1
        previous_bbox: BoundingBox | None = None
        for phrases in layers:
            for block in split_into_blocks(group_into_lines(phrases)):
                for row in block:
                    cells = list(filter(None, row))
                    bbox = BoundingBox.from_boxes(cell.box for cell in cells)
                    if previous_bbox is not None:
                        gap = bbox.top - previous_bbox.bottom
                        is_new_paragraph = (
                            row is block[0] and gap > _PARAGRAPH_GAP_RATIO * cells[0].height
                        )
                        self._end_line(row[0], "\n\n" if is_new_paragraph else "\n")
                    self._write_row(row)
                    previous_bbox = bbox
        self._end_line(None, "\n\f")
        if self._character_count > MAX_TEXT_CHARACTERS:
            raise InvalidInput(
                f"{self._source_name} exceeds the limit of {MAX_TEXT_CHARACTERS:,} characters"
            )

    def build_document(self) -> Document:
        return Document("".join(self._fragments), self.skipped_parts, self._words)

    def _write_text(self, text: str) -> None:
        self._fragments.append(text)
        self._character_count += len(text)

    def _end_line(self, next_phrase: Phrase | None, terminator: str) -> None:
        """Write `terminator`, unless a hyphenated word continues in `next_phrase`."""
        hyphenated_word = self._hyphenated_word
        self._hyphenated_word = None
        if hyphenated_word is None:
            self._write_text(terminator)
        elif next_phrase is None or terminator != "\n":
            self._write_text(f"-{terminator}")
        elif not (hyphenated_word.text.isalpha() and next_phrase.text[0].islower()):
            # In an identifier or a double-barreled name, the hyphen is part of the word.
            self._write_text("-")

    def _write_row(self, row: LayoutRow) -> None:
        if not any(row[1:]):
            row = row[:1]
        for column_index, cell in enumerate(row):
            if column_index:
                self._write_text(" |" if column_index > 1 or row[0] else "|")
            for word_index, word in enumerate(cell.words if cell else ()):
                self._write_text(" " if column_index or word_index else "")
                start = self._character_count
                self._write_text(word.text)
                self._words.append(
                    WordProvenance(
                        start, self._character_count, self._page_number, word.box, word.confidence
                    )
                )
                is_prose_line_end = len(row) == 1 and cell is not None and word is cell.words[-1]
                if word.is_hyphenated and is_prose_line_end:
                    self._hyphenated_word = word
                elif word.is_hyphenated:
                    self._write_text("-")
