"""Builders of small sample documents in their native file formats."""

import io
import struct
import sys
from email.message import EmailMessage

import docx
import PIL.Image
import PIL.ImageDraw
import PIL.ImageFont
import pytest
from reportlab.lib.utils import ImageReader
from reportlab.pdfgen.canvas import Canvas

requires_ocr = pytest.mark.skipif(
    sys.version_info >= (3, 15), reason="onnxruntime has no wheel for Python 3.15"
)


def create_png():
    data = io.BytesIO()
    PIL.Image.new("RGB", (8, 8)).save(data, "png")
    return data.getvalue()


def create_pdf(*pages, password=None):
    """Return a PDF with one page per string in `pages`. None gives an image-only page."""
    data = io.BytesIO()
    canvas = Canvas(data, encrypt=password)
    for page in pages:
        if page is None:
            canvas.drawImage(ImageReader(io.BytesIO(create_png())), 0, 0)
        for line_index, line in enumerate((page or "").splitlines()):
            canvas.drawString(72, 750 - 14 * line_index, line)
        canvas.showPage()
    canvas.save()
    return data.getvalue()


def create_docx(paragraph, table=(), header=None, extra_xml=None):
    document = docx.Document()
    paragraph_element = document.add_paragraph(paragraph)
    if extra_xml:
        namespace = docx.oxml.ns.nsdecls("w")
        for child in docx.oxml.parse_xml(f"<w:p {namespace}>{extra_xml}</w:p>"):
            paragraph_element._p.append(child)
    if table:
        docx_table = document.add_table(0, len(table[0]))
        for row in table:
            for cell, text in zip(docx_table.add_row().cells, row, strict=True):
                cell.text = text
    if header:
        document.sections[0].header.paragraphs[0].text = header
    data = io.BytesIO()
    document.save(data)
    return data.getvalue()


def create_email(body, html=None, attachments=(), charset="utf-8"):
    message = EmailMessage()
    message["From"] = "Zoë <zoe@example.org>"
    message["Subject"] = "Café"
    message.set_content(body, charset=charset, cte="base64")
    if html:
        message.add_alternative(html, subtype="html")
    for name, data in attachments:
        message.add_attachment(data, "application", "octet-stream", filename=name)
    return message.as_bytes()


def create_positioned_pdf(*placements, draw_callback=None):
    """Return a one-page PDF with each (x, y, text) in `placements`.

    `draw_callback` is called with the canvas, to draw additional content.
    """
    data = io.BytesIO()
    canvas = Canvas(data)
    for x, y, text in placements:
        canvas.drawString(x, y, text)
    if draw_callback:
        draw_callback(canvas)
    canvas.showPage()
    canvas.save()
    return data.getvalue()


def create_text_image(*lines):
    """Return a Pillow image of `lines`. A tab starts a new column."""
    image = PIL.Image.new("RGB", (760, 420), "white")
    drawing = PIL.ImageDraw.Draw(image)
    for line_index, line in enumerate(lines):
        for column, cell in enumerate(line.split("\t")):
            position = (40 + 420 * column, 40 + 56 * line_index)
            drawing.text(position, cell, "black", PIL.ImageFont.load_default(34))
    return image


def save_to_bytes(document, *arguments, **options):
    data = io.BytesIO()
    document.save(data, *arguments, **options)
    return data.getvalue()


def create_outlook_message(subject, body, headers=None):
    """Return an Outlook .msg compound file whose streams are all stored in the mini stream."""
    no_stream, end_of_chain = 0xFFFFFFFF, 0xFFFFFFFE
    strings = {0x007D: headers, 0x1000: body} if headers else {0x0037: subject, 0x1000: body}
    streams = {
        f"__substg1.0_{tag:04X}001F": text.encode("utf-16-le") for tag, text in strings.items()
    }
    property_entries = (struct.pack("<HHI8x", 0x1F, tag, 6) for tag in strings)
    streams["__properties_version1.0"] = bytes(32) + b"".join(property_entries)

    def pack_directory_entry(name, object_type, right_sibling, child, start, size):
        encoded_name = f"{name}\0".encode("utf-16-le")
        return struct.pack(
            "<64sHBBIII36xIQ",
            encoded_name,
            len(encoded_name),
            object_type,
            1,
            no_stream,
            right_sibling,
            child,
            start,
            size,
        )

    def pack_allocation_table(*sector_ids):
        return struct.pack(f"<{len(sector_ids)}I", *sector_ids).ljust(512, b"\xff")

    entries = [pack_directory_entry("Root Entry", 5, no_stream, 1, 3, 64 * len(streams))]
    for index, (name, data) in enumerate(streams.items()):
        assert len(data) <= 64
        entries.append(
            pack_directory_entry(
                name, 2, index + 2 if index < 2 else no_stream, no_stream, index, len(data)
            )
        )
    header = struct.pack(
        "<8s16x5H6x9I",
        b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1",
        0x3E,
        3,
        0xFFFE,
        9,
        6,
        0,
        1,
        1,
        0,
        4096,
        2,
        1,
        end_of_chain,
        0,
    )
    content = b"".join(data.ljust(64, b"\0") for data in streams.values()).ljust(512, b"\0")
    sectors = [
        pack_allocation_table(0xFFFFFFFD, end_of_chain, end_of_chain, end_of_chain),
        b"".join(entries),
        pack_allocation_table(end_of_chain, end_of_chain, end_of_chain),
        content,
    ]
    return (header + bytes(4)).ljust(512, b"\xff") + b"".join(sectors)
