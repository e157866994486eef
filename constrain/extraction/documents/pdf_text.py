"""Phrase extraction from the text layer, form fields and annotations of a PDF page."""

import ctypes
import itertools
import math
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import pypdfium2
from pypdfium2 import raw

from constrain.extraction.documents import text_formatting
from constrain.extraction.documents.document import BoundingBox
from constrain.extraction.documents.lines import CELL_GAP_RATIO, Phrase, Word, is_right_to_left

_LINE_END_HYPHENS = "\x02\ufffe\xad"
_PRESENTATION_FORMS = re.compile("[\ufb00-\ufdff\ufe70-\ufefe]+")
_LIGATURES = {unicodedata.normalize("NFKC", chr(code)) for code in range(0xFB00, 0xFEFD)}
_MAX_LABEL_DISTANCE = 40
"""The maximum horizontal distance between a checkbox and its label, in points."""
_FIELD_LINE_HEIGHT = 11
"""In points. The text of a multi-line field is positioned at its top."""
_CHECKABLE_FIELD_TYPES = (raw.FPDF_FORMFIELD_CHECKBOX, raw.FPDF_FORMFIELD_RADIOBUTTON)
_TEXT_FIELD_TYPES = (
    raw.FPDF_FORMFIELD_TEXTFIELD,
    raw.FPDF_FORMFIELD_COMBOBOX,
    raw.FPDF_FORMFIELD_LISTBOX,
)


def _rotate_bbox(bbox: BoundingBox, quarter_turns: int) -> BoundingBox:
    """Rotate `bbox` clockwise about the origin by `quarter_turns` times 90 degrees."""
    for _ in range(quarter_turns % 4):
        bbox = BoundingBox(-bbox.bottom, bbox.left, -bbox.top, bbox.right)
    return bbox


def _decode_glyphs(characters: list[str], bboxes: list[BoundingBox]) -> str:
    """Join `characters` into a word, decoding ligatures and surrogate pairs."""
    text = ""
    for _, group in itertools.groupby(
        zip(characters, bboxes, strict=True), key=lambda pair: pair[1]
    ):
        glyph = "".join(character for character, _ in group)
        # PDFium reverses right-to-left text, including the characters within one glyph.
        is_reversed = len(glyph) > 1 and is_right_to_left(glyph) and glyph not in _LIGATURES
        text += glyph[::-1] if is_reversed else glyph
    # Characters outside the Basic Multilingual Plane arrive as surrogate pairs.
    text = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    return _PRESENTATION_FORMS.sub(lambda match: unicodedata.normalize("NFKC", match[0]), text)


class PdfPageText:
    """The phrases of one page. Boxes use the PDF's origin, with the y axis pointing down."""

    def __init__(self, page: pypdfium2.PdfPage) -> None:
        self._page = page
        self._rotation = page.get_rotation() // 90
        left, bottom, right, top = page.get_bbox()
        self._page_bbox = _rotate_bbox(BoundingBox(left, -top, right, -bottom), self._rotation)
        self._layers: dict[int, list[Phrase]] = defaultdict(list)
        """The phrases, keyed by the clockwise rotation of their text in quarter turns."""
        self._words: list[Word] = []
        self._word_bboxes: list[BoundingBox] = []
        self._word_characters: list[str] = []
        self._character_bboxes: list[BoundingBox] = []
        self._quarter_turns = 0
        self.unmapped_glyph_count = 0
        """The number of glyphs without a Unicode mapping."""
        self._read_characters()

    @property
    def layers(self) -> list[list[Phrase]]:
        """The phrases grouped by text direction, in descending order of word count."""
        layers = self._layers.values()
        return sorted(layers, key=lambda phrases: -sum(len(phrase.words) for phrase in phrases))

    def normalize_bbox(self, bbox: BoundingBox) -> BoundingBox:
        """Convert `bbox` to fractions of the page in its display orientation."""
        left, top, right, bottom = _rotate_bbox(bbox, self._rotation)
        page_bbox = self._page_bbox
        width = page_bbox.right - page_bbox.left
        height = page_bbox.bottom - page_bbox.top
        return BoundingBox(
            (left - page_bbox.left) / width,
            (top - page_bbox.top) / height,
            (right - page_bbox.left) / width,
            (bottom - page_bbox.top) / height,
        )

    def _iterate_characters(self) -> Iterator[tuple[str, int, BoundingBox]]:
        """Yield each character, its rotation in quarter turns, and its upright bounding box."""
        text_page = self._page.get_textpage()
        handle = text_page.raw
        rectangle = raw.FS_RECTF()
        for index in range(text_page.count_chars()):
            code_point = raw.FPDFText_GetUnicode(handle, index)
            character = chr(code_point) if 0 < code_point < 0x110000 else "\ufffd"
            if character.isspace():
                yield character, 0, self._page_bbox
                continue
            if not " " < character < "\x7f" and raw.FPDFText_HasUnicodeMapError(handle, index) == 1:
                self.unmapped_glyph_count += 1
                character = "\ufffd"
            raw.FPDFText_GetLooseCharBox(handle, index, rectangle)
            quarter_turns = round(raw.FPDFText_GetCharAngle(handle, index) / (math.pi / 2)) % 4
            bbox = BoundingBox(rectangle.left, -rectangle.top, rectangle.right, -rectangle.bottom)
            yield (
                character,
                quarter_turns,
                _rotate_bbox(bbox, -quarter_turns) if quarter_turns else bbox,
            )
        text_page.close()

    def _read_characters(self) -> None:
        """Group the page's characters into words and phrases."""
        baseline_bbox: BoundingBox | None = None
        """The bounding box of the last character that was not a superscript."""
        previous_right = 0.0
        is_after_space = False
        for character, quarter_turns, bbox in self._iterate_characters():
            if character.isspace():
                is_after_space |= character not in "\r\n"
                continue
            if character < " " and character not in _LINE_END_HYPHENS:
                continue
            if self._is_overprinted(character, bbox):
                continue
            is_superscript = False
            if baseline_bbox is not None:
                height = max(baseline_bbox.bottom - baseline_bbox.top, 1)
                gap = max(bbox.left - previous_right, baseline_bbox.left - bbox.right)
                vertical_overlap = min(bbox.bottom, baseline_bbox.bottom) - max(
                    bbox.top, baseline_bbox.top
                )
                is_small = bbox.bottom - bbox.top < 0.85 * height
                is_superscript = is_small and baseline_bbox.bottom - bbox.bottom > 0.25 * height
                is_same_line = vertical_overlap >= (
                    0 if is_superscript else min(height, bbox.bottom - bbox.top) / 2
                )
                if (
                    quarter_turns != self._quarter_turns
                    or gap > CELL_GAP_RATIO * height
                    or not is_same_line
                ):
                    self._end_phrase()
                    is_superscript = False
                elif gap > 0.25 * height if is_superscript else is_after_space:
                    self._end_word()
            self._quarter_turns = quarter_turns
            self._word_characters.append(
                text_formatting.to_superscript(character) if is_superscript else character
            )
            self._character_bboxes.append(bbox)
            baseline_bbox = baseline_bbox if is_superscript else bbox
            previous_right = bbox.right
            is_after_space = False
        self._end_phrase()

    def _is_overprinted(self, character: str, bbox: BoundingBox) -> bool:
        """Return True if `character` overprints the previous one to simulate bold type."""
        if self._word_characters[-1:] != [character]:
            return False
        previous_bbox = self._character_bboxes[-1]
        return bbox != previous_bbox and abs(bbox.left - previous_bbox.left) < 0.3 * (
            bbox.right - bbox.left
        )

    def _end_word(self) -> None:
        if not self._word_characters:
            return
        text = "".join(self._word_characters)
        if not text.isascii():
            text = _decode_glyphs(self._word_characters, self._character_bboxes)
        is_hyphenated = text[-1] in _LINE_END_HYPHENS
        bbox = BoundingBox.from_boxes(self._character_bboxes)
        normalized_bbox = self.normalize_bbox(_rotate_bbox(bbox, self._quarter_turns))
        if text := re.sub(f"[{_LINE_END_HYPHENS}]", "", text):
            self._words.append(Word(text, bbox.left, normalized_bbox, is_hyphenated=is_hyphenated))
            self._word_bboxes.append(bbox)
        self._word_characters = []
        self._character_bboxes = []

    def _end_phrase(self) -> None:
        self._end_word()
        if self._words:
            self._layers[self._quarter_turns].append(
                Phrase(self._words, BoundingBox.from_boxes(self._word_bboxes))
            )
        self._words = []
        self._word_bboxes = []

    def add_checkboxes(self, checkboxes: Iterable[tuple[BoundingBox, bool]]) -> None:
        """Add each of `checkboxes` that has an adjacent label and does not overlap any text."""
        text_bboxes = [phrase.box for phrase in self._layers[0]]
        for bbox, is_checked in checkboxes:
            search_area = bbox._replace(
                left=bbox.left - _MAX_LABEL_DISTANCE, right=bbox.right + _MAX_LABEL_DISTANCE
            )
            nearby_bboxes = [
                other
                for other in text_bboxes
                if other.left < search_area.right and search_area.left < other.right
            ]
            label_bboxes = [
                other
                for other in nearby_bboxes
                if other.top < (bbox.top + bbox.bottom) / 2 < other.bottom
            ]
            if label_bboxes and not any(
                other.contains_center(bbox) or bbox.contains_center(other) for other in label_bboxes
            ):
                word = Word(
                    text_formatting.format_checkbox(is_checked),
                    bbox.left,
                    self.normalize_bbox(bbox),
                )
                self._layers[0].append(Phrase([word], bbox))

    def add_annotation_text(self, form_handle: Any) -> None:
        """Add form fields and text annotations. `form_handle` is None if the PDF has no form."""
        for index in range(raw.FPDFPage_GetAnnotCount(self._page)):
            annotation = raw.FPDFPage_GetAnnot(self._page, index)
            rectangle = raw.FS_RECTF()
            raw.FPDFAnnot_GetRect(annotation, rectangle)
            text = _get_annotation_text(annotation, form_handle)
            raw.FPDFPage_CloseAnnot(annotation)
            top, bottom = sorted([-rectangle.top, -rectangle.bottom])
            bbox = BoundingBox(rectangle.left, top, rectangle.right, bottom)
            words = [
                Word(word_text, bbox.left, self.normalize_bbox(bbox)) for word_text in text.split()
            ]
            if bottom - top > 3 * _FIELD_LINE_HEIGHT:
                bbox = bbox._replace(bottom=top + _FIELD_LINE_HEIGHT)
            if words:
                self._layers[0].append(Phrase(words, bbox))


def _get_annotation_text(annotation: Any, form_handle: Any) -> str:
    if raw.FPDFAnnot_GetFlags(annotation) & raw.FPDF_ANNOT_FLAG_HIDDEN:
        return ""
    subtype = raw.FPDFAnnot_GetSubtype(annotation)
    if subtype in (raw.FPDF_ANNOT_FREETEXT, raw.FPDF_ANNOT_TEXT):
        return _read_pdfium_string(raw.FPDFAnnot_GetStringValue, annotation, b"Contents")
    if subtype != raw.FPDF_ANNOT_WIDGET:
        return ""
    if form_handle is None:
        return _read_pdfium_string(raw.FPDFAnnot_GetStringValue, annotation, b"V")
    field_type = raw.FPDFAnnot_GetFormFieldType(form_handle, annotation)
    if field_type in _CHECKABLE_FIELD_TYPES:
        return text_formatting.format_checkbox(raw.FPDFAnnot_IsChecked(form_handle, annotation))
    if field_type not in _TEXT_FIELD_TYPES:
        return ""
    option_indices = range(raw.FPDFAnnot_GetOptionCount(form_handle, annotation))
    selected_indices = [
        index
        for index in option_indices
        if raw.FPDFAnnot_IsOptionSelected(form_handle, annotation, index)
    ]
    labels = [
        _read_pdfium_string(raw.FPDFAnnot_GetOptionLabel, form_handle, annotation, index)
        for index in selected_indices
    ]
    return ", ".join(labels) or _read_pdfium_string(
        raw.FPDFAnnot_GetFormFieldValue, form_handle, annotation
    )


def _read_pdfium_string(getter: Callable[..., int], *arguments: Any) -> str:
    """Call a PDFium `getter` once for the buffer size and once for the UTF-16 string."""
    byte_count = getter(*arguments, None, 0)
    buffer = ctypes.create_string_buffer(byte_count)
    getter(*arguments, ctypes.cast(buffer, ctypes.POINTER(raw.FPDF_WCHAR)), byte_count)
    return buffer.raw.decode("utf-16-le", "replace").rstrip("\0")
