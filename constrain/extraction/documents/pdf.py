"""PDF reader that uses the text layer of each page, and OCR for pages without one."""

import base64
import contextlib
import re
import threading
import zlib
from collections.abc import Iterator
from typing import Any

import pypdfium2
from pypdfium2 import raw

from constrain import InvalidInput, MissingExtra
from constrain.extraction.documents import ocr
from constrain.extraction.documents.document import BoundingBox, Document
from constrain.extraction.documents.lines import Phrase, Word
from constrain.extraction.documents.pages import PagedDocumentBuilder
from constrain.extraction.documents.pdf_drawings import (
    CachingImageReader,
    find_checkboxes,
    get_object_bbox,
    has_hidden_text,
)
from constrain.extraction.documents.pdf_text import PdfPageText
from constrain.extraction.limits import MAX_DOCUMENT_BYTES, MAX_PAGES

_MAX_STAMP_CHARACTERS = 200
"""A page with at most this much text and a large image is treated as a stamped scan."""
_MIN_SCAN_AREA_RATIO = 0.2
"""The minimum fraction of a page that images cover in a scan."""
_DEFLATE_STREAM_HEADER = re.compile(
    rb"obj\s*<<((?:(?!obj).){0,400}?/FlateDecode(?:(?!obj).){0,400}?)>>\s*stream\r?\n", re.DOTALL
)
_pdfium_lock = threading.RLock()


@contextlib.contextmanager
def _open_pdf(source_name: str, data: bytes) -> Iterator[pypdfium2.PdfDocument]:
    """Open `data` under the PDFium lock.

    Raises `InvalidInput` for a password-protected file, an XFA form or more than `MAX_PAGES` pages.
    """
    with _pdfium_lock:
        try:
            pdf = pypdfium2.PdfDocument(data)
        except pypdfium2.PdfiumError as error:
            if error.err_code == raw.FPDF_ERR_PASSWORD:
                raise InvalidInput(
                    f"{source_name} is password-protected; save it without a password"
                ) from None
            raise
        with contextlib.closing(pdf):
            if pdf.get_formtype() == raw.FORMTYPE_XFA_FULL:
                raise InvalidInput(f"{source_name} is an XFA form; print it to a PDF first")
            if len(pdf) > MAX_PAGES:
                raise InvalidInput(f"{source_name} has more pages than the limit of {MAX_PAGES:,}")
            if pdf.get_formtype() != raw.FORMTYPE_NONE:
                # With an explicit configuration, pypdfium2 does not initialize XFA or JavaScript.
                pdf.init_forms(raw.FPDF_FORMFILLINFO(version=2))
            yield pdf


def _render_to_image(page: pypdfium2.PdfPage) -> Any:
    return (
        page.render(scale=ocr.MAX_IMAGE_SIDE_PIXELS / max(page.get_size())).to_pil().convert("RGB")
    )


def render_page(source_name: str, data: bytes, page_number: int) -> Any:
    with _open_pdf(source_name, data) as pdf:
        return _render_to_image(pdf[page_number - 1])


def read_pdf(source_name: str, data: bytes) -> Document:
    builder = PagedDocumentBuilder(source_name)
    image_reader = CachingImageReader()
    if _has_damaged_stream(data):
        builder.skipped_parts.append(
            "a part of the file is damaged, so some of its text may be missing"
        )
    with _open_pdf(source_name, data) as pdf:
        for index in range(len(pdf)):
            with contextlib.closing(pdf[index]) as page:
                builder.add_page(
                    _extract_layers(
                        page, pdf.formenv, f"page {index + 1}", builder.skipped_parts, image_reader
                    )
                )
        for index in range(pdf.count_attachments()):
            builder.skipped_parts.append(
                f"the attachment {pdf.get_attachment(index).get_name()} was not read"
            )
    return builder.build_document()


def _has_damaged_stream(data: bytes) -> bool:
    """Return True if a compressed stream in `data`, other than an image or a font, is corrupt.

    PDFium processes a page up to the first error and does not report the missing remainder.
    """
    for match in _DEFLATE_STREAM_HEADER.finditer(data) if b"/Encrypt" not in data else ():
        if re.search(rb"/Image|/Length1|/Type1C|/CIDFontType0C|/LZW|/ASCIIHex", match[1]):
            continue
        stream = data[match.end() : data.find(b"endstream", match.end())]
        decompressor = zlib.decompressobj()
        try:
            if b"/ASCII85" in match[1]:
                stream = base64.a85decode(stream.strip().removesuffix(b"~>").removeprefix(b"<~"))
            decompressor.decompress(stream, MAX_DOCUMENT_BYTES)
        except zlib.error, ValueError:
            return True
        if not decompressor.eof and stream.strip() and b"\0\0\xff\xff" not in stream[-8:]:
            return True
    return False


def _extract_layers(
    page: pypdfium2.PdfPage,
    form_handle: Any,
    page_name: str,
    skipped_parts: list[str],
    image_reader: CachingImageReader,
) -> list[list[Phrase]]:
    """Return the phrases of `page` by text direction, from the text layer, OCR or both."""
    page_text = PdfPageText(page)
    character_count = sum(len(word.text) for word in _collect_words(page_text.layers))
    page_text.add_annotation_text(form_handle)
    page_text.add_checkboxes(find_checkboxes(page) if character_count else ())
    words = _collect_words(page_text.layers)
    image_bboxes = {
        image: page_text.normalize_bbox(get_object_bbox(image))
        for image in page.get_objects([raw.FPDF_PAGEOBJ_IMAGE])
    }
    has_large_images = sum(map(_compute_area, image_bboxes.values())) >= _MIN_SCAN_AREA_RATIO
    is_garbled = page_text.unmapped_glyph_count > character_count / 2
    # Text can also be drawn as vector outlines.
    has_only_graphics = not character_count and raw.FPDFPage_CountObjects(page) > 0

    def is_missing_from_text_layer(phrase: Phrase) -> bool:
        return not all(
            any(ocr_word.box.contains_center(word.box) for word in words)
            for ocr_word in phrase.words
        )

    if not (
        is_garbled
        or has_only_graphics
        or (has_large_images and character_count <= _MAX_STAMP_CHARACTERS)
    ):
        if page_text.unmapped_glyph_count:
            skipped_parts.append(
                f"{page_text.unmapped_glyph_count} characters on {page_name} have no Unicode "
                "mapping"
            )
        if not image_bboxes or has_hidden_text(page):
            return page_text.layers
        image_phrases = (
            image_reader.recognize_phrases(
                *image_and_bbox, f"an image on {page_name}", skipped_parts
            )
            for image_and_bbox in image_bboxes.items()
        )
        return page_text.layers + [
            list(filter(is_missing_from_text_layer, phrases)) for phrases in image_phrases
        ]
    try:
        ocr_phrases = ocr.recognize_phrases(_render_to_image(page), page_name, skipped_parts)
    except MissingExtra as error:
        skipped_parts.append(f"{page_name} has no text layer, so it needs OCR: {error}")
        return page_text.layers
    if image_bboxes and not ocr_phrases and not words:
        skipped_parts.append(f"OCR found no text on {page_name}")
    # The text layer is more accurate, so OCR is used only if it finds additional text.
    return (
        [ocr_phrases]
        if is_garbled or not words or any(map(is_missing_from_text_layer, ocr_phrases))
        else page_text.layers
    )


def _collect_words(layers: list[list[Phrase]]) -> list[Word]:
    return [word for phrases in layers for phrase in phrases for word in phrase.words]


def _compute_area(bbox: BoundingBox) -> float:
    return (bbox.right - bbox.left) * (bbox.bottom - bbox.top)
