"""Image reader for scans, photographs and images embedded in documents."""

import io
import warnings
from collections.abc import Callable
from typing import Any

from constrain import ConstrainError, InvalidInput, MissingExtra
from constrain.errors import import_optional_module
from constrain.extraction.documents import ocr
from constrain.extraction.documents.document import Document
from constrain.extraction.documents.lines import Phrase
from constrain.extraction.documents.pages import PagedDocumentBuilder
from constrain.extraction.limits import MAX_PAGES
from constrain.utils.limits import MAX_IMAGE_PIXELS

_IMAGE_FORMATS = ("PNG", "JPEG", "TIFF", "WEBP", "BMP", "GIF")
_MIN_TEXT_HEIGHT_PIXELS = 12
_MAX_LOGO_SIZE = (300, 600)
"""In pixels, shorter side first. If OCR is not installed, an image is skipped without a warning
unless it exceeds both dimensions."""


def _open_image(image_name: str, data: bytes) -> Any:
    pillow = import_optional_module("PIL.Image", "ocr")
    try:
        with warnings.catch_warnings():
            # MAX_IMAGE_PIXELS is lower than Pillow's limit.
            warnings.simplefilter("ignore", pillow.DecompressionBombWarning)
            return pillow.open(io.BytesIO(data), formats=_IMAGE_FORMATS)
    except pillow.DecompressionBombError:
        raise _create_pixel_limit_error(image_name) from None


def _create_pixel_limit_error(image_name: str) -> InvalidInput:
    return InvalidInput(f"{image_name} has more pixels than the limit of {MAX_IMAGE_PIXELS:,}")


def _load_page(image_name: str, image_file: Any, page_number: int) -> Any:
    """Return page `page_number` upright, on a white background and downscaled for OCR."""
    image_ops = import_optional_module("PIL.ImageOps", "ocr")
    image_file.seek(page_number - 1)
    if image_file.width * image_file.height > MAX_IMAGE_PIXELS:
        raise _create_pixel_limit_error(image_name)
    image = image_ops.exif_transpose(image_file)
    if image.mode.startswith("I"):
        # A direct conversion would clip 16-bit levels to white.
        image = image.convert("I").point(lambda level: level / 256).convert("L")
    # A fax has half the vertical resolution of its horizontal resolution.
    horizontal_dpi, vertical_dpi = map(float, image_file.info.get("dpi", (1, 1)))
    if vertical_dpi and 1.5 < horizontal_dpi / vertical_dpi < 2.5:
        image = image.resize((image.width, image.height * 2))
    return _flatten_image(image)


def _flatten_image(image: Any) -> Any:
    """Downscale `image` to the OCR size limit and composite it on a white background."""
    pillow = import_optional_module("PIL.Image", "ocr")
    image = image.convert("RGBA")
    image.thumbnail((ocr.MAX_IMAGE_SIDE_PIXELS, ocr.MAX_IMAGE_SIDE_PIXELS))
    return pillow.alpha_composite(pillow.new("RGBA", image.size, "white"), image).convert("RGB")


def render_page(source_name: str, data: bytes, page_number: int) -> Any:
    return _load_page(source_name, _open_image(source_name, data), page_number)


def read_image(source_name: str, data: bytes) -> Document:
    """Run OCR on an image file, including every page of a multi-page TIFF."""
    image_file = _open_image(source_name, data)
    page_count = image_file.n_frames if image_file.format == "TIFF" else 1
    if page_count > MAX_PAGES:
        raise InvalidInput(f"{source_name} has more pages than the limit of {MAX_PAGES:,}")
    builder = PagedDocumentBuilder(source_name)
    for page_number in range(1, page_count + 1):
        phrases = ocr.recognize_phrases(
            _load_page(source_name, image_file, page_number),
            f"page {page_number} of {source_name}",
            builder.skipped_parts,
        )
        if not phrases:
            builder.skipped_parts.append(
                f"OCR found no text on page {page_number} of {source_name}"
            )
        builder.add_page([phrases])
    return builder.build_document()


def recognize_embedded_phrases(
    load_image: Callable[[], Any],
    image_size: tuple[int, int],
    image_name: str,
    skipped_parts: list[str],
) -> list[Phrase]:
    """Run OCR on an embedded image, which often contains no text.

    `load_image` is called only if `image_size` is large enough for text. Failures are appended to
    `skipped_parts` instead of being raised.
    """
    if min(image_size) < _MIN_TEXT_HEIGHT_PIXELS or max(image_size) < 3 * _MIN_TEXT_HEIGHT_PIXELS:
        return []
    try:
        if image_size[0] * image_size[1] > MAX_IMAGE_PIXELS:
            raise _create_pixel_limit_error(image_name)
        return ocr.recognize_phrases(
            _flatten_image(load_image()), image_name, skipped_parts, is_full_page=False
        )
    except MissingExtra as error:
        if all(
            side > max_side
            for side, max_side in zip(sorted(image_size), _MAX_LOGO_SIZE, strict=True)
        ):
            skipped_parts.append(f"{image_name} needs OCR: {error}")
    except (InvalidInput, OSError) as error:
        skipped_parts.append(f"{image_name} was not read: {error}")
    return []


def read_embedded_image(image_name: str, data: bytes) -> Document:
    """Return the text of an embedded image, reporting a failure in `Document.unread`."""
    try:
        image_file = _open_image(image_name, data)
    except OSError, ValueError, ConstrainError:
        is_textless_svg = b"<svg" in data[:1000] and b"<text" not in data
        return Document("", [] if is_textless_svg else [f"the image {image_name} was not read"])
    builder = PagedDocumentBuilder(image_name)
    builder.add_page(
        [
            recognize_embedded_phrases(
                lambda: _load_page(image_name, image_file, 1),
                image_file.size,
                image_name,
                builder.skipped_parts,
            )
        ]
    )
    return builder.build_document()
