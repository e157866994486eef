"""Tests that compare files saved by LibreOffice with its PDF rendering of them.

tests/data/libreoffice/make.py generates the files.
"""

import io
import re
import zipfile
from pathlib import Path

import pypdfium2
import pytest

import constrain
from support.sample_documents import requires_ocr

DATA_DIRECTORY = Path(__file__).parents[2] / "data" / "libreoffice"
LETTER_FILENAMES = ["letter.docx", "letter.odt", "letter.rtf", "letter.html"]


@pytest.fixture(scope="module")
def documents():
    return {
        path.name: constrain.read_document(path)
        for path in DATA_DIRECTORY.iterdir()
        if path.stem in ("letter", "ledger", "deck")
    }


def extract_words(text):
    normalized_text = text.translate(str.maketrans("⁰¹²³⁴⁵⁶⁷⁸⁹", "0123456789"))
    return set(re.findall(r"[\w£$%]+(?:[.,-]\w+)*%?", normalized_text))


@pytest.mark.parametrize(
    "name", [*LETTER_FILENAMES, "letter.pdf", "ledger.xlsx", "ledger.pdf", "deck.pptx", "deck.pdf"]
)
def test_document_contains_all_rendered_words_without_skipped_parts(documents, name):
    pdf = pypdfium2.PdfDocument((DATA_DIRECTORY / name).with_suffix(".pdf"))
    rendered_text = " ".join(page.get_textpage().get_text_bounded() for page in pdf)
    assert len(extract_words(rendered_text)) > 5
    assert extract_words(rendered_text) <= extract_words(documents[name])
    assert not documents[name].unread


@pytest.mark.parametrize("name", LETTER_FILENAMES)
def test_letter_preserves_formatting_and_omits_hidden_text(documents, name):
    text = documents[name]
    assert "(struck out: 900)" in text
    assert "$12⁹⁹" in text
    assert re.search(r"2\.\sRefunds", text)
    assert re.search(r"Lamp \| +\| 39.00", text)
    assert "777" not in text


@pytest.mark.parametrize("name", [*LETTER_FILENAMES, "letter.pdf"])
@requires_ocr
def test_embedded_image_text_is_recognized(documents, name):
    assert "4827719" in documents[name]


@requires_ocr
def test_pptx_includes_notes_and_image_text(documents):
    assert "4150" in documents["deck.pptx"]
    assert documents["deck.pptx"].strip().endswith("Mention the audit")


def test_xlsx_includes_cell_comments(documents):
    assert "Refunded in March" in documents["ledger.xlsx"]


@pytest.mark.parametrize(
    ("name", "relationships_part"),
    [
        ("letter.docx", "word/_rels/document.xml.rels"),
        ("deck.pptx", "ppt/slides/_rels/slide1.xml.rels"),
        ("ledger.xlsx", "xl/worksheets/_rels/sheet1.xml.rels"),
    ],
)
def test_unknown_relationship_type_reports_skipped_part(read_document, name, relationships_part):
    relationship_xml = (
        b'<Relationship Id="x" Type="urn:a/hologram" Target="/x.xml"/></Relationships>'
    )
    buffer = io.BytesIO()
    with zipfile.ZipFile(DATA_DIRECTORY / name) as source, zipfile.ZipFile(buffer, "w") as target:
        target.writestr("x.xml", "<x>12</x>")
        for part in source.namelist():
            data = source.read(part)
            if part == relationships_part:
                data = data.replace(b"</Relationships>", relationship_xml)
            target.writestr(part, data)
    assert "hologram" in " ".join(read_document(name, buffer.getvalue()).unread)
