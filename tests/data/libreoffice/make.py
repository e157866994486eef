"""Generate the test files: a letter, a workbook and a presentation, saved by LibreOffice.

    python tests/data/libreoffice/make.py

Each is saved in every supported format. The tests use the PDFs as the reference rendering.
"""

import datetime
import io
import subprocess
import tempfile
from pathlib import Path

import docx
import openpyxl
import PIL.Image
import PIL.ImageDraw
import PIL.ImageFont
import pptx
from pptx.util import Inches

OUTPUT_DIRECTORY = Path(__file__).parent


def create_image(text=""):
    """Return a PNG buffer that shows `text`, or a logo if `text` is empty."""
    image = PIL.Image.new("RGB", (700, 70) if text else (200, 200), "white")
    draw = PIL.ImageDraw.Draw(image)
    draw.text((15, 12), text, "black", PIL.ImageFont.load_default(38))
    if not text:
        draw.ellipse((20, 20, 180, 180), "teal")
    buffer = io.BytesIO()
    image.convert("P").save(buffer, "png")
    return buffer


def write_letter(path):
    document = docx.Document()
    section = document.sections[0]
    section.header.paragraphs[0].text = "Fernhill Trading 4471"
    section.footer.paragraphs[0].text = "Registered in Leeds 90210"
    document.add_picture(create_image(), width=Inches(0.6))
    document.add_heading("Lease for Zoë Müller in Łódź")
    paragraph = document.add_paragraph("Rent: ")
    paragraph.add_run("900").font.strike = True
    paragraph.add_run(" 850 euros, and a fee of $12")
    paragraph.add_run("99").font.superscript = True
    paragraph.add_run(" hidden 777").font.hidden = True
    for text in ("Deposit", "Refunds"):
        document.add_paragraph(text, "List Number")
    table = document.add_table(0, 3)
    for cell_texts in [
        ("Article", "Count", "Price"),
        ("Lamp", "", "39.00"),
        ("Desk", "2", "1,208.50"),
    ]:
        for cell, text in zip(table.add_row().cells, cell_texts, strict=True):
            cell.text = text
    document.add_picture(create_image("VAT number 4827719"), width=Inches(3))
    document.save(path)


def write_ledger(path):
    workbook = openpyxl.Workbook()
    sheet = workbook.active
    for label, value, number_format in [
        ("Discount", 0.125, "0.0%"),
        ("Postcode", 2134, "00000"),
        ("Fee", 1840.5, '"£"#,##0.00'),
        ("Loss", -75.255, "#,##0.00;(#,##0.00)"),
        ("Phone", 5551234567, "(000) 000-0000"),
        ("Sum", "=B3*2", "0.00"),
        ("Due", datetime.date(2027, 3, 4), "yyyy-mm-dd"),
    ]:
        sheet.append([label, value])
        sheet.cell(sheet.max_row, 2).number_format = number_format
    sheet.column_dimensions["B"].width = 24
    sheet["B3"].comment = openpyxl.comments.Comment("Refunded in March", "Clerk")
    sheet.oddFooter.center.text = "Ledger 6612"
    workbook.save(path)


def write_presentation(path):
    presentation = pptx.Presentation()
    slide = presentation.slides.add_slide(presentation.slide_layouts[5])
    slide.shapes.title.text = "Budget 2027"
    table = slide.shapes.add_table(2, 2, Inches(1), Inches(2), Inches(5), Inches(1)).table
    for index, text in enumerate(["Team", "Sum", "Sales", "7,300"]):
        table.cell(*divmod(index, 2)).text = text
    slide.shapes.add_picture(create_image("Reserve 4150"), Inches(1), Inches(4), Inches(4))
    slide.shapes.add_picture(create_image(), Inches(8), Inches(6), Inches(1))
    slide.notes_slide.notes_text_frame.text = "Mention the audit"
    presentation.save(path)


SOURCES = {
    "letter.docx": (
        write_letter,
        ["docx:MS Word 2007 XML", "odt", "rtf", "html:HTML:EmbedImages", "pdf"],
    ),
    "ledger.xlsx": (write_ledger, ["xlsx", "pdf"]),
    "deck.pptx": (write_presentation, ["pptx", "pdf"]),
}

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as source_directory:
        for name, (write_source, formats) in SOURCES.items():
            write_source(Path(source_directory, name))
            for output_format in formats:
                command = [
                    "soffice",
                    "--headless",
                    "--convert-to",
                    output_format,
                    "--outdir",
                    OUTPUT_DIRECTORY,
                ]
                subprocess.run([*command, Path(source_directory, name)], check=True)
