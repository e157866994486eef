"""Graphical content of a PDF page: drawn checkboxes, and images that contain text."""

import ctypes
import hashlib
import itertools
from collections.abc import Iterator
from typing import Any

import pypdfium2
from pypdfium2 import raw

from constrain.extraction.documents import images
from constrain.extraction.documents.document import BoundingBox
from constrain.extraction.documents.lines import Phrase

_CHECKBOX_SIDE_RANGE = (5.5, 15.0)
"""The minimum and maximum side length of a checkbox, in points."""
_MAX_SEGMENT_COUNT = 40
_MIN_CHECK_MARK_RATIO = 0.4
"""The minimum size of a check mark, as a fraction of the checkbox's side length."""


def get_object_bbox(page_object: Any) -> BoundingBox:
    """Return the bounds of `page_object` in page coordinates, with the y axis pointing down."""
    left, bottom, right, top = page_object.get_bounds()
    while (page_object := page_object.container) is not None:
        left, bottom, right, top = page_object.get_matrix().on_rect(left, bottom, right, top)
    return BoundingBox(left, -top, right, -bottom)


def _is_stroked_square(path: Any, bbox: BoundingBox) -> bool:
    fill, stroke = ctypes.c_int(), ctypes.c_int()
    raw.FPDFPath_GetDrawMode(path, fill, stroke)
    width, height = bbox.right - bbox.left, bbox.bottom - bbox.top
    segment_count = raw.FPDFPath_CountSegments(path)
    if not (
        stroke.value
        and 4 <= segment_count <= _MAX_SEGMENT_COUNT
        and abs(width - height) < 0.15 * width
    ):
        return False
    points = []
    for index in range(4):
        x, y = ctypes.c_float(), ctypes.c_float()
        raw.FPDFPathSegment_GetPoint(raw.FPDFPath_GetPathSegment(path, index), x, y)
        points.append((round(x.value, 1), round(y.value, 1)))
    is_axis_aligned = all(
        start[0] == end[0] or start[1] == end[1] for start, end in itertools.pairwise(points)
    )
    return is_axis_aligned and len({x for x, _ in points}) == len({y for _, y in points}) == 2


def find_checkboxes(page: pypdfium2.PdfPage) -> Iterator[tuple[BoundingBox, bool]]:
    """Yield the bounding box of each small square, and True if it contains a check mark."""
    squares: dict[tuple[int, int], tuple[BoundingBox, bool]] = {}
    check_marks = []
    for path in page.get_objects([raw.FPDF_PAGEOBJ_PATH]):
        bbox = get_object_bbox(path)
        sides = (bbox.right - bbox.left, bbox.bottom - bbox.top)
        if (
            min(sides) < _MIN_CHECK_MARK_RATIO * _CHECKBOX_SIDE_RANGE[0]
            or max(sides) > 1.3 * _CHECKBOX_SIDE_RANGE[1]
        ):
            continue
        segment_count = raw.FPDFPath_CountSegments(path)
        if _CHECKBOX_SIDE_RANGE[0] <= sides[0] <= _CHECKBOX_SIDE_RANGE[1] and _is_stroked_square(
            path, bbox
        ):
            # A single path can draw both the square and its cross.
            squares[round(bbox.left), round(bbox.top)] = (bbox, segment_count > 6)
        elif not (
            4 <= segment_count <= 5 and _is_fill_only(path) and min(sides) > 0.8 * max(sides) > 5.5
        ):
            # The condition excludes a filled square, which is the background of a checkbox.
            check_marks.append(bbox)
    for square, is_crossed in squares.values():
        yield square, is_crossed or any(map(square.contains_center, check_marks))


def _is_fill_only(path: Any) -> bool:
    fill, stroke = ctypes.c_int(), ctypes.c_int()
    raw.FPDFPath_GetDrawMode(path, fill, stroke)
    return not stroke.value


def has_hidden_text(page: pypdfium2.PdfPage) -> bool:
    """Return True if `page` has invisible text, as in a scan that another program ran OCR on."""
    render_modes = map(raw.FPDFTextObj_GetTextRenderMode, page.get_objects([raw.FPDF_PAGEOBJ_TEXT]))
    return raw.FPDF_TEXTRENDERMODE_INVISIBLE in itertools.islice(render_modes, 50)


class CachingImageReader:
    """An OCR reader that caches by image content, so that a repeated logo is recognized once."""

    def __init__(self) -> None:
        self._results_by_digest: dict[bytes, tuple[list[Phrase], list[str]]] = {}

    def recognize_phrases(
        self, image: Any, image_bbox: BoundingBox, image_name: str, skipped_parts: list[str]
    ) -> list[Phrase]:
        """Return the phrases in `image`, located at `image_bbox` in fractions of the page."""
        digest = hashlib.sha256(bytes(image.get_data())).digest()
        if digest not in self._results_by_digest:
            messages: list[str] = []
            self._results_by_digest[digest] = (
                images.recognize_embedded_phrases(
                    lambda: image.get_bitmap(render=True).to_pil(),
                    image.get_px_size(),
                    image_name,
                    messages,
                ),
                messages,
            )
        phrases, messages = self._results_by_digest[digest]
        skipped_parts += messages
        return [
            phrase._replace(
                words=[word._replace(box=word.box.scale_to(image_bbox)) for word in phrase.words]
            )
            for phrase in phrases
        ]
