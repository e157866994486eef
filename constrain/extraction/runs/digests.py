"""Digests of a record's input and original value, used to detect changes and manual edits."""

import hashlib
import json
import re
from typing import Any, NamedTuple

from constrain.extraction.documents.document_reader import DocumentFile
from constrain.extraction.rows.columns import InputRow

DIGEST_PATTERN = re.compile(r"([0-9a-f]{16}):([0-9a-f]{6}):([0-9a-f]{6})")
UNKNOWN_TEXT_DIGEST = "0" * 16
UNKNOWN_VALUE_DIGEST = "0" * 6


def hash_json(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, default=str).encode()).hexdigest()


class RecordDigest(NamedTuple):
    """The three SHA-256 prefixes in the `digest` key of a record."""

    text_digest: str
    """The digest of the text or, for a document, of the file's bytes."""
    passthrough_digest: str
    value_digest: str
    """The digest of the extracted value. A mismatch indicates a manual edit."""

    @classmethod
    def from_row(cls, row: InputRow, value: Any = None) -> RecordDigest:
        text_digest = row.file.digest[:16] if row.file else compute_text_digest(row.text)
        is_document_loaded = row.file is not None and row.text is not None
        passthrough_cells = {
            name: None
            if isinstance(cell, DocumentFile) or (is_document_loaded and cell is row.text)
            else cell
            for name, cell in row.passthrough_cells.items()
        }
        return cls(text_digest, hash_json(passthrough_cells)[:6], compute_value_digest(value))

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> RecordDigest | None:
        """Parse the `digest` key of `record`. Return None if it is missing or malformed."""
        match = DIGEST_PATTERN.fullmatch(str(record.get("digest")))
        return cls(*match.groups()) if match else None

    def __str__(self) -> str:
        return ":".join(self)


def compute_text_digest(text: str | None) -> str:
    return hash_json(text or "")[:16]


def compute_value_digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:6]
