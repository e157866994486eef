"""Fuzz tests that read corrupted files in a subprocess with CPU time and memory limits."""

import io
import random
import subprocess
import sys
import zipfile

import docx
import odfdo
import openpyxl
import pptx
import pytest

from support import sample_documents
from support.sample_documents import save_to_bytes

pytestmark = pytest.mark.slow

READER_SCRIPT = """
import pathlib, resource, sys, warnings
import constrain
from constrain.extraction.documents import ocr

resource.setrlimit(resource.RLIMIT_CPU, (90, 90))
resource.setrlimit(resource.RLIMIT_DATA, (3 << 30, 3 << 30))
warnings.simplefilter("ignore")
# Stub out OCR, which receives only decoded pixels and would dominate the run time.
ocr.recognize_phrases = lambda *args, **kwargs: []
for path in sorted(pathlib.Path(sys.argv[1]).iterdir()):
    try:
        constrain.read_document(path)
        print("read")
    except constrain.InvalidInput as error:
        assert path.name in str(error) and not isinstance(error.__cause__, MemoryError), path
        print("rejected")
"""


def create_sample_files():
    image = sample_documents.create_text_image("Total")
    return {
        "pdf": sample_documents.create_pdf("Total 5", "Two"),
        "docx": sample_documents.create_docx("Is", [("a", "b")], "Top"),
        "xlsx": save_to_bytes(openpyxl.Workbook()),
        "pptx": save_to_bytes(pptx.Presentation()),
        "odt": save_to_bytes(odfdo.Document("text")),
        "html": b"<table><tr><td colspan=2>a<td rowspan=3>b</table><ol start=2><li><input value=1>",
        "eml": sample_documents.create_email(
            "See", "<p>See", [("a.docx", save_to_bytes(docx.Document()))]
        ),
        "msg": sample_documents.create_outlook_message("Bill", "Total"),
        "rtf": rb"{\rtf1\ansi Caf\'e9 \u8364? \par}",
        **{suffix: save_to_bytes(image, suffix) for suffix in ("png", "jpeg", "tiff", "webp")},
    }


def corrupt_bytes(data, rng):
    if zipfile.is_zipfile(io.BytesIO(data)) and rng.random() < 0.5:
        # Corrupt a member, or the zip checksum would fail before any XML is parsed.
        buffer = io.BytesIO()
        with zipfile.ZipFile(io.BytesIO(data)) as source, zipfile.ZipFile(buffer, "w") as target:
            corrupted_member = rng.choice(source.namelist())
            for name in source.namelist():
                target.writestr(
                    name,
                    corrupt_bytes(source.read(name) or b" ", rng)
                    if name == corrupted_member
                    else source.read(name),
                )
        return buffer.getvalue()
    if rng.random() < 0.2:
        return data[: rng.randrange(len(data))]
    corrupted_data = bytearray(data)
    for _ in range(rng.choice([1, 3, 20])):
        corrupted_data[rng.randrange(min(len(data), rng.choice([200, len(data)])))] = rng.randrange(
            256
        )
    return bytes(corrupted_data)


def test_damaged_file_is_read_or_raises_invalid_input_with_filename(tmp_path):
    rng = random.Random(0)
    for suffix, data in create_sample_files().items():
        for index in range(20):
            (tmp_path / f"{index}.{suffix}").write_bytes(corrupt_bytes(data, rng))
    process = subprocess.run(
        [sys.executable, "-c", READER_SCRIPT, tmp_path], capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr[-2000:]
    assert set(process.stdout.split()) == {"read", "rejected"}
