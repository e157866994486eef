"""Text recognition with RapidOCR and its bundled models."""

import functools
import math
import statistics
import threading
from typing import Any, NamedTuple

from constrain.errors import import_optional_module
from constrain.extraction.documents.document import BoundingBox
from constrain.extraction.documents.lines import Phrase, Word

MAX_IMAGE_SIDE_PIXELS = 2000
"""The OCR engine downscales an image with a longer side."""
_BOX_MARGIN_RATIO = 0.15
"""The fraction of a box's height that the engine adds as padding above and below the text."""
_MIN_UPRIGHT_SCORE = 0.97
"""Upside-down text scores almost this high. A higher threshold causes more OCR passes."""
_MIN_HORIZONTAL_SCORE = 0.5
_MIN_LINE_ASPECT_RATIO = 3
"""A box with a lower ratio of width to height may be noise or a symbol instead of a line."""
_MIN_READABLE_CONFIDENCE = 0.6
_MIN_SHORT_TEXT_CONFIDENCE = 0.99
_engine_lock = threading.Lock()

type _Corners = list[tuple[float, float]]
"""The corner points of a box, clockwise from the top left."""


@functools.cache
def _load_engine(is_full_page: bool) -> Any:
    import_optional_module("onnxruntime", "ocr")
    # The engine silently drops lines below its score threshold. Retain them to emit a warning.
    settings = {"Global.log_level": "critical", "Global.text_score": 0.0}
    if not is_full_page:
        # By default, the detector upscales a logo to the size of a page.
        settings["Det.limit_type"] = "max"
    engine = import_optional_module("rapidocr", "ocr").RapidOCR(params=settings)
    original_run_ocr_steps = engine.run_ocr_steps

    def run_steps_and_count_unreadable(*arguments: Any) -> Any:
        """Count the unreadable lines before the engine drops those without recognized text."""
        step_results = original_run_ocr_steps(*arguments)
        _, _, recognition, crops = step_results
        lines = zip(crops, recognition.txts or (), recognition.scores or (), strict=False)
        engine.unreadable_line_count = sum(
            crop.shape[1] > _MIN_LINE_ASPECT_RATIO * crop.shape[0]
            and (not text.strip() or score < _MIN_READABLE_CONFIDENCE)
            for crop, text, score in lines
        )
        return step_results

    engine.run_ocr_steps = run_steps_and_count_unreadable
    return engine


class _OcrResult(NamedTuple):
    lines: list[tuple[_Corners, str, Any]]
    unreadable_line_count: int


def _run_ocr(image: Any, is_full_page: bool) -> _OcrResult:
    with _engine_lock:
        engine = _load_engine(is_full_page)
        # Disable per-line rotation. The caller rotates the page, which also corrects line order.
        output = engine(image, return_word_box=True, use_cls=False)
        unreadable_line_count = engine.unreadable_line_count
    if not getattr(output, "txts", None):
        return _OcrResult([], unreadable_line_count)
    lines = zip(
        output.boxes.tolist(), output.txts, output.word_results, output.scores, strict=False
    )
    # In a logo or a photograph, many shapes are recognized as one or two letters.
    retained_lines = [
        line[:3]
        for line in lines
        if line[2] and (is_full_page or line[3] >= _MIN_SHORT_TEXT_CONFIDENCE or len(line[1]) > 2)
    ]
    return _OcrResult(retained_lines, unreadable_line_count)


def _score_orientation(lines: list[tuple[_Corners, str, Any]]) -> float:
    """Return a score from 0 to 1 that is high for horizontal lines with high confidence."""
    total_length = weighted_length = 0.0
    for corners, _, words in lines:
        width = math.dist(corners[0], corners[1])
        height = math.dist(corners[0], corners[3])
        total_length += max(width, height)
        if width >= height:
            weighted_length += width * statistics.mean(confidence for _, confidence, _ in words)
    return weighted_length / total_length if total_length else 1.0


def recognize_phrases(
    image: Any, image_name: str, skipped_parts: list[str], is_full_page: bool = True
) -> list[Phrase]:
    """Return the phrases in `image`, an RGB Pillow image in any of the four orientations.

    The number of unreadable lines is reported in `skipped_parts`.
    """
    results_by_rotation = {0: _run_ocr(image, is_full_page)}
    orientation_score = _score_orientation(results_by_rotation[0].lines)
    if orientation_score < _MIN_UPRIGHT_SCORE:
        for quarter_turns in (2,) if orientation_score > _MIN_HORIZONTAL_SCORE else (1, 2, 3):
            rotated_result = _run_ocr(image.rotate(90 * quarter_turns, expand=True), is_full_page)
            # A result without lines has the maximum score, and would replace one that has text.
            if rotated_result.lines:
                results_by_rotation[quarter_turns] = rotated_result
    quarter_turns = max(
        results_by_rotation,
        key=lambda rotation: _score_orientation(results_by_rotation[rotation].lines),
    )
    lines, unreadable_line_count = results_by_rotation[quarter_turns]
    if unreadable_line_count:
        skipped_parts.append(
            f"OCR could not read {unreadable_line_count} of the lines in {image_name}"
        )
    image_size = image.size[::-1] if quarter_turns % 2 else image.size
    skew = _estimate_skew([corners for corners, _, _ in lines])
    return [
        Phrase(_create_words(text, words, image_size, quarter_turns), _deskew_box(corners, skew))
        for corners, text, words in lines
    ]


def _create_words(
    text: str, word_results: Any, image_size: tuple[int, int], quarter_turns: int
) -> list[Word]:
    """Convert the engine's `word_results` to words with boxes in the unrotated image.

    In scripts without spaces the engine returns one result per character, so results that are
    adjacent in `text` are merged.
    """
    words: list[Word] = []
    position = 0
    for characters, confidence, corners in word_results:
        xs = [x / image_size[0] for x, _ in corners]
        ys = [y / image_size[1] for _, y in corners]
        bbox = BoundingBox(min(xs), min(ys), max(xs), max(ys))
        for _ in range(quarter_turns):
            bbox = BoundingBox(1 - bbox.bottom, bbox.left, 1 - bbox.top, bbox.right)
        word = Word(characters, corners[0][0], bbox, float(confidence))
        if words and text.startswith(characters, position):
            previous_word = words.pop()
            bbox = BoundingBox.from_boxes([previous_word.box, bbox])
            word = Word(
                previous_word.text + characters,
                previous_word.left,
                bbox,
                min(previous_word.confidence, word.confidence),
            )
        position = text.find(characters, position) + len(characters)
        words.append(word)
    return words


def _estimate_skew(lines: list[_Corners]) -> float:
    """Return the median angle of the longest third of `lines`, in radians."""
    lines_by_length = sorted(lines, key=lambda corners: -math.dist(corners[0], corners[1]))
    top_edges = [corners[:2] for corners in lines_by_length[: len(lines) // 3 + 1]]
    angles = [math.atan2(y1 - y0, x1 - x0) for (x0, y0), (x1, y1) in top_edges]
    return statistics.median(angles or [0])


def _deskew_box(corners: _Corners, skew: float) -> BoundingBox:
    """Return the axis-aligned box of `corners`, corrected for `skew` and without padding."""
    xs = [x * math.cos(skew) + y * math.sin(skew) for x, y in corners]
    ys = [y * math.cos(skew) - x * math.sin(skew) for x, y in corners]
    top = (ys[0] + ys[1]) / 2
    bottom = (ys[2] + ys[3]) / 2
    margin = _BOX_MARGIN_RATIO * (bottom - top)
    return BoundingBox(min(xs) + margin, top + margin, max(xs) - margin, bottom - margin)
