"""Migration of outputs with state format 1. All knowledge of that format is in this module.

Format 1 records have no digest and can have the status "closed". Release 0.2.0 stored digests in
the sidecar "rows", and the records of an unfinished update in the sidecar "pending". Release 0.1.0
wrote neither sidecar and no `about` key, and read only the plain text files of a directory.
"""

import hashlib
import json
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from constrain.extraction.rows.columns import InputRow
from constrain.extraction.rows.directories import DirectorySource
from constrain.extraction.rows.sources import InputSource
from constrain.extraction.runs import digests, state
from constrain.extraction.runs.digests import RecordDigest
from constrain.extraction.runs.formats import StoredRecord, escape_passthrough_name, normalize_id
from constrain.extraction.runs.journal import Journal, JournalEntry
from constrain.extraction.runs.record_matching import enumerate_occurrences

_TEXT_SUFFIXES = (".txt", ".text", ".md", ".rst", ".eml", ".log")
_COLUMNS_RESERVED_IN_0_2 = ("overruled", "pages", "alternatives")
_COLUMNS_RESERVED_IN_FORMAT_2 = ("doubts", "written", "boxes", "digest")
_DIGEST_LENGTH = 14
_CLOSED_OUTPUT_WARNINGS = {"": "the answer ran out of tokens and was closed, so it may hold filler"}


def migrate_run_metadata(previous_state: state.RunState) -> dict[str, Any]:
    """Return the `about` metadata, with a format 1 `input` path converted to `inputs`."""
    path = previous_state.about.get("input")
    inputs = [{"name": path, "path": path, "from_output": path}] if path else []
    return {"inputs": inputs} | previous_state.about


def migrate_record_status(record: dict[str, Any]) -> dict[str, Any]:
    return (
        record | {"status": "doubtful", "doubts": _CLOSED_OUTPUT_WARNINGS}
        if record["status"] == "closed"
        else record
    )


def rename_conflicting_columns(
    stored_record: StoredRecord, previous_state: state.RunState, passthrough_columns: Iterable[str]
) -> StoredRecord:
    """Escape the passthrough columns whose names became reserved after the record was written."""
    reserved_names = _COLUMNS_RESERVED_IN_FORMAT_2 + (
        () if previous_state.about else _COLUMNS_RESERVED_IN_0_2
    )
    conflicting_names = [
        name
        for name in passthrough_columns
        if name in reserved_names and escape_passthrough_name(name) not in stored_record
    ]
    return {
        escape_passthrough_name(key) if key in conflicting_names else key: cell
        for key, cell in stored_record.items()
    }


def migrate_directory_fingerprint(
    previous_state: state.RunState,
    source: InputSource,
    compute_input_fingerprint: Callable[[str], str],
) -> None:
    """Update a 0.1.0 input fingerprint in place, from the text files to the entire directory.

    The resumed run then processes the remaining documents as pending rows.
    """
    if not previous_state.about and isinstance(source, DirectorySource):
        text_files_fingerprint = compute_input_fingerprint(
            source.compute_fingerprint(suffixes=_TEXT_SUFFIXES)
        )
        if previous_state.made_from.get("input") == text_files_fingerprint:
            previous_state.made_from["input"] = compute_input_fingerprint(
                source.compute_fingerprint()
            )


class OutputMigration:
    """Idempotent migration of one output and its sidecars, safe to rerun after a crash."""

    def __init__(self, output_path: Path, previous_state: state.RunState, journal: Journal) -> None:
        self._output_path = output_path
        self._previous_state = previous_state
        self._journal = journal
        self._row_digests_by_line: dict[str, str] = {}
        self._row_digests_by_id: dict[str, str] = {}
        for line in self._read_sidecar_lines("rows"):
            if list(map(len, parts := line.split(" "))) == [_DIGEST_LENGTH] * 3:
                self._row_digests_by_id[parts[0]] = self._row_digests_by_line[parts[2]] = parts[1]

    def _read_sidecar_lines(self, sidecar_type: str) -> list[str]:
        path = state.get_sidecar_path(self._output_path, sidecar_type)
        return path.read_text("ascii", "replace").splitlines() if path.exists() else []

    def _iterate_pending_records(self) -> Iterator[tuple[tuple[str, int], str, dict[str, Any]]]:
        """Yield the key, the row digest and the record of each line in the "pending" sidecar."""
        for line in self._read_sidecar_lines("pending"):
            try:
                _, key, row_digest, record = json.loads(line)
            except ValueError:
                # A killed process truncated this line, so its row is processed again.
                continue
            yield (key[0], key[1]), row_digest, record

    def migrate_output(
        self, rows: list[InputRow], passthrough_columns: Iterable[str], is_same_input: bool
    ) -> None:
        """Add digests to all records, merge the pending records, and delete the old sidecars."""

        def rename_columns(stored_record: StoredRecord) -> StoredRecord:
            return rename_conflicting_columns(
                stored_record, self._previous_state, passthrough_columns
            )

        stored_entries = self._journal.read_entries(rename_columns)
        keys = enumerate_occurrences([normalize_id(entry.record["id"]) for entry in stored_entries])
        entries = dict(zip(keys, stored_entries, strict=True))
        row_digests = {key: self._get_stored_row_digest(entry) for key, entry in entries.items()}
        for key, pending_row_digest, record in self._iterate_pending_records():
            if key not in entries or not self._is_edited(entries[key]):
                entries[key] = self._journal.create_entry(rename_columns(record))
                row_digests[key] = pending_row_digest
        rows_by_key = dict(
            zip(enumerate_occurrences([normalize_id(row.id) for row in rows]), rows, strict=True)
        )

        rows_by_digest = (
            {} if is_same_input or not any(row_digests.values()) else _index_rows_by_digest(rows)
        )

        migrated_entries = []
        for key, original_entry in entries.items():
            entry = original_entry
            if entry.digest is None:
                row = rows_by_key.get(key)
                row_digest = row_digests[key]
                if not (is_same_input and original_entry.raw_line):
                    is_row_unchanged = row is not None and row_digest == _compute_row_digest(row)
                    row = row if is_row_unchanged else rows_by_digest.get(row_digest or "")
                value_digest = digests.compute_value_digest(entry.record["value"])
                digest = RecordDigest(
                    digests.UNKNOWN_TEXT_DIGEST, digests.UNKNOWN_VALUE_DIGEST, value_digest
                )
                if row is not None:
                    digest = RecordDigest.from_row(row, entry.record["value"])
                if self._is_edited(original_entry):
                    digest = digest._replace(value_digest=digests.UNKNOWN_VALUE_DIGEST)
                entry = self._journal.copy_entry(entry, digest=str(digest))
                if row is None and row_digest is None:
                    entry = self._detach_entry(entry)
            if entry.record["status"] == "closed":
                entry = self._journal.copy_entry(
                    entry, status="doubtful", doubts=_CLOSED_OUTPUT_WARNINGS
                )
            migrated_entries.append(entry)
        self._journal.rewrite_entries(migrated_entries)

        self._previous_state.format = state.STATE_FORMAT_VERSION
        self._previous_state.about = migrate_run_metadata(self._previous_state)
        self._previous_state.write_sidecar(self._output_path)
        for sidecar_type in ("rows", "pending"):
            state.get_sidecar_path(self._output_path, sidecar_type).unlink(missing_ok=True)

    def _detach_entry(self, entry: JournalEntry) -> JournalEntry:
        """Return `entry` with a null id, so that it matches no row and its row is reprocessed."""
        warning = (
            f"this record had the id {normalize_id(entry.record['id'])}, "
            "but the input has changed since it was extracted"
        )
        status = "doubtful" if entry.record["value"] is not None else entry.record["status"]
        return self._journal.copy_entry(entry, id=None, status=status, doubts={"": warning})

    def _get_stored_row_digest(self, entry: JournalEntry) -> str | None:
        """Return the digest that the "rows" sidecar stores for the input row of `entry`."""
        id_digest = digests.hash_json(normalize_id(entry.record["id"]))[:_DIGEST_LENGTH]
        return self._row_digests_by_line.get(
            _compute_line_digest(entry)
        ) or self._row_digests_by_id.get(id_digest)

    def _is_edited(self, entry: JournalEntry) -> bool:
        if entry.raw_line and self._row_digests_by_line:
            return _compute_line_digest(entry) not in self._row_digests_by_line
        return entry.record["status"] in ("error", "empty") and entry.record["value"] is not None


def _compute_line_digest(entry: JournalEntry) -> str:
    return hashlib.sha256(entry.raw_line.encode()).hexdigest()[:_DIGEST_LENGTH]


def _compute_row_digest(row: InputRow) -> str:
    row = row.load_text()
    return digests.hash_json([row.text, row.passthrough_cells, row.error])[:_DIGEST_LENGTH]


def _index_rows_by_digest(rows: list[InputRow]) -> dict[str, InputRow]:
    return {_compute_row_digest(row): row for row in rows}
