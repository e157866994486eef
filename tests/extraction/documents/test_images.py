"""Tests of scans and photographs with the real OCR engine."""

import io
import sys

import PIL.Image
import PIL.ImageFilter
import pytest
from reportlab.lib.utils import ImageReader

import constrain
from constrain.extraction.documents import ocr
from support.sample_documents import create_positioned_pdf, create_text_image, save_to_bytes
from support.scripted_model import NAME_SCHEMA, create_echo_model, create_fixed_reply_model

pytestmark = pytest.mark.slow

RECEIPT_IMAGE = create_text_image("Harbour Bakery", "Bread\t4.20", "Total\t12.50")
EXPECTED_LINES = ["Harbour Bakery", "Bread | 4.20", "Total | 12.50"]


def get_nonempty_lines(document):
    return [line for line in document.splitlines() if line]


def create_exif_rotated_jpeg():
    exif = PIL.Image.Exif()
    exif[0x0112] = 6
    return save_to_bytes(RECEIPT_IMAGE.rotate(90, expand=True), "jpeg", exif=exif)


IMAGE_FACTORIES = {
    "askew.webp": lambda: save_to_bytes(
        RECEIPT_IMAGE.rotate(4, PIL.Image.BICUBIC, fillcolor="white"), "webp"
    ),
    "exif.jpg": create_exif_rotated_jpeg,
    "sideways.png": lambda: save_to_bytes(RECEIPT_IMAGE.rotate(270, expand=True), "png"),
    "scanner.tif": lambda: save_to_bytes(
        RECEIPT_IMAGE, "tiff", dpi=(300, 300), compression="tiff_lzw"
    ),
    "upside-down.png": lambda: save_to_bytes(RECEIPT_IMAGE.rotate(180), "png"),
}


@pytest.mark.parametrize("name", IMAGE_FACTORIES)
def test_ocr_handles_rotation_and_image_formats(read_document, name):
    assert get_nonempty_lines(read_document(name, IMAGE_FACTORIES[name]())) == EXPECTED_LINES


def test_multipage_tiff_value_has_page_and_bbox(read_document):
    tiff = save_to_bytes(
        create_text_image("Cover"), "tiff", save_all=True, append_images=[RECEIPT_IMAGE]
    )
    (record,) = constrain.extract(
        create_fixed_reply_model('{"name": "12.50"}'), NAME_SCHEMA, [read_document("a.tif", tiff)]
    )
    left, top, _, _ = record.boxes["/name"]
    assert (record.status, record.pages) == ("ok", {"/name": 2})
    assert (left, top) == pytest.approx((460 / 760, 155 / 420), abs=0.03)


def create_stamped_scan():
    def draw_scan(canvas):
        canvas.drawImage(
            ImageReader(io.BytesIO(save_to_bytes(RECEIPT_IMAGE, "png"))), 0, 400, 595, 330
        )

    return create_positioned_pdf((72, 100, "Received"), draw_callback=draw_scan)


def test_scanned_page_with_text_stamp_uses_ocr(read_document):
    assert get_nonempty_lines(read_document("a.pdf", create_stamped_scan())) == [
        *EXPECTED_LINES,
        "Received",
    ]


def test_low_ocr_confidence_produces_warning(read_document):
    blurred_image = create_text_image("Xq7 Zv9k3 Wj5").filter(PIL.ImageFilter.GaussianBlur(4.2))
    (record,) = constrain.extract(
        create_echo_model(),
        NAME_SCHEMA,
        [read_document("a.png", save_to_bytes(blurred_image, "png"))],
    )
    assert "OCR was unsure" in record.doubts["/name"]


def test_missing_ocr_extra_raises_for_image_and_warns_for_scanned_pdf(read_document, monkeypatch):
    ocr._load_engine.cache_clear()
    monkeypatch.setitem(sys.modules, "rapidocr", None)
    with pytest.raises(constrain.MissingExtra, match="ocr"):
        read_document("a.png", save_to_bytes(RECEIPT_IMAGE, "png"))
    assert "[ocr]" in read_document("a.pdf", create_stamped_scan()).unread[0]


def test_image_over_pixel_limit_raises(read_document):
    with pytest.raises(constrain.InvalidInput, match="limit of 50,000,000"):
        read_document("a.png", save_to_bytes(PIL.Image.new("1", (8000, 8000)), "png"))
