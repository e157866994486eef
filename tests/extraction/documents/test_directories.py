"""Tests of documents and directories as inputs, with a model that echoes the text."""

import io
import shutil
import zipfile
from pathlib import Path

import pytest

from support import sample_documents
from support.cli_fixtures import parse_json_lines
from support.sample_documents import requires_ocr

pytestmark = pytest.mark.filterwarnings("always")

EMAIL_HEADERS = "From: Zoë <zoe@example.org>\nSubject: Café\n\n"
HTML_PAGE = (
    "<style>p{}</style><script>run()</script><h1>Café&nbsp;5</h1><table><tr><td>a<td>b</table>"
)
TRACKED_CHANGE_XML = (
    "<w:del><w:r><w:delText>old</w:delText></w:r></w:del><w:ins><w:r><w:t>new</w:t></w:r></w:ins>"
)


def create_zip_bomb():
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("word/document.xml", bytes(101 << 20))
    return buffer.getvalue()


READABLE_FILES = {
    "a.pdf": (lambda: sample_documents.create_pdf("Café", "Two"), "Café\n\fTwo"),
    "no-suffix": (lambda: sample_documents.create_pdf("Café"), "Café"),
    "a.docx": (
        lambda: sample_documents.create_docx("Is ", [("a", "b")], "Top", TRACKED_CHANGE_XML),
        "Top\n\nIs new\na | b",
    ),
    "a.HTML": (lambda: HTML_PAGE.encode("utf-16"), "Café 5\n\na | b"),
    "ru.html": (lambda: '<meta charset="windows-1251">привет'.encode("cp1251"), "привет"),
    "a.md": (lambda: "# Café\r\nTwo".encode("utf-8-sig"), "# Café\nTwo"),
    "a.eml": (
        lambda: sample_documents.create_email("Olé", "<p>Olé too", charset="iso-8859-1"),
        f"{EMAIL_HEADERS}Olé too",
    ),
    "html.eml": (lambda: sample_documents.create_email("", "<p>Olé"), f"{EMAIL_HEADERS}Olé"),
    "attached.eml": (
        lambda: sample_documents.create_email(
            "See", attachments=[("b.pdf", sample_documents.create_pdf("Bill"))]
        ),
        f"{EMAIL_HEADERS}See\n\nAttachment: b.pdf\nBill",
    ),
}
UNREADABLE_FILES = {
    "a.png": (sample_documents.create_png, "OCR found no text"),
    "scan.pdf": (lambda: sample_documents.create_pdf(None), "OCR found no text"),
    "cut.pdf": (lambda: sample_documents.create_pdf("a")[:400], "damaged"),
    "locked.pdf": (lambda: sample_documents.create_pdf("a", password="secret"), "password"),
    "cut.docx": (lambda: sample_documents.create_docx("a")[:900], "damaged"),
    "empty.docx": (bytes, "damaged"),
    "bomb.docx": (create_zip_bomb, "unpacks to 101 MB"),
    "old.doc": (lambda: b"\xd0\xcf\x11\xe0" + bytes(99), "old or encrypted"),
    "plain.eml": (lambda: b"Just words", "no mail headers"),
    "a.bin": (lambda: bytes(range(256)), "is not text"),
}


@pytest.fixture
def input_directory(tmp_path):
    (tmp_path / "in").mkdir()
    return tmp_path / "in"


@pytest.mark.parametrize("name", READABLE_FILES)
def test_document_text_is_extracted_from_file_and_directory(run_extract, input_directory, name):
    create_content, expected_text = READABLE_FILES[name]
    (input_directory / name).write_bytes(create_content())
    for input_path in ("in", f"in/{name}"):
        (record,) = parse_json_lines(run_extract(input_path)[1])
        assert (record["id"], record["value"]) == (name, {"name": expected_text})


@requires_ocr
def test_unreadable_files_produce_error_records(run_extract, input_directory):
    for name, (create_content, _) in UNREADABLE_FILES.items():
        (input_directory / name).write_bytes(create_content())
    (input_directory / "dangling").symlink_to(input_directory / "nowhere")
    errors = {record["id"]: record["error"] for record in parse_json_lines(run_extract("in")[1])}
    expected_errors = {name: message for name, (_, message) in UNREADABLE_FILES.items()} | {
        "dangling": "broken link"
    }
    assert errors.keys() == expected_errors.keys()
    assert {
        name: error for name, error in errors.items() if expected_errors[name] not in error
    } == {}


@requires_ocr
def test_skipped_document_parts_produce_warnings(run_extract, input_directory):
    (input_directory / "a.pdf").write_bytes(sample_documents.create_pdf(None, "Two"))
    (input_directory / "b.eml").write_bytes(
        sample_documents.create_email("See", attachments=[("c.png", sample_documents.create_png())])
    )
    pdf_record, email_record = parse_json_lines(run_extract("in")[1])
    assert "page 1" in pdf_record["doubts"][""] and "c.png" in email_record["doubts"][""]
    assert (pdf_record["status"], pdf_record["pages"]) == ("doubtful", {"/name": 2})


def test_directory_walk_skips_symlink_cycles_and_output_file(
    run_extract, input_directory, tmp_path
):
    (tmp_path / "other").mkdir()
    (tmp_path / "other" / "b.txt").write_text("b")
    (input_directory / "more").symlink_to(tmp_path / "other")
    (input_directory / "up").symlink_to(input_directory)
    for _ in range(2):
        assert run_extract("in", "-o", "in/out.jsonl")[0] == 0
    assert [
        record["id"] for record in parse_json_lines((input_directory / "out.jsonl").read_text())
    ] == ["more/b.txt"]


def test_resume_from_state_format_1_adds_skipped_documents(run_extract, input_directory, tmp_path):
    """The stored state file must remain readable, unmodified, in all future releases."""
    (input_directory / "a.pdf").write_bytes(sample_documents.create_pdf("New"))
    (input_directory / "b.txt").write_text("b")
    (input_directory / "c.txt").write_text("c")
    state_path = Path(__file__).parents[2] / "data" / "state-format-1-folder.json"
    shutil.copy(state_path, tmp_path / "out.constrain-state")
    (tmp_path / "out").write_text(
        '{"id": "b.txt", "status": "ok", "value": {"name": "old"}, "error": null}\n'
    )
    assert run_extract("in", "-o", "out")[0] == 0
    records = parse_json_lines((tmp_path / "out").read_text())
    assert [record["value"]["name"] for record in records] == ["New", "old", "c"]
    assert "resuming after 3 rows" in run_extract("in", "-o", "out")[2]


def test_email_with_trailing_whitespace_in_headers_is_decoded(run_extract, tmp_path):
    headers = "Content-Type: text/plain; charset=utf-8 \nContent-Transfer-Encoding: base64 \n"
    (tmp_path / "a.eml").write_text(f"{headers}\nWm/Dqw==\n")
    assert parse_json_lines(run_extract("a.eml")[1])[0]["value"] == {"name": "Zoë"}
