"""Selection of the input rows to process, based on the records already in the output."""

from collections.abc import Iterable
from typing import Any

from constrain.extraction.rows.columns import InputRow
from constrain.extraction.runs.digests import RecordDigest
from constrain.extraction.runs.formats import RESERVED_COLUMNS, normalize_id
from constrain.extraction.runs.journal import Journal, JournalEntry
from constrain.extraction.runs.record_matching import RecordIdentity, match_rows_to_records

# Stored in outputs and compared on later runs, so the text must not change.
_SUPERSEDED_EDIT_WARNING = (
    "the text changed after this record was edited; the edit is in its alternatives"
)


class RunPlan:
    """The mapping from input rows to existing journal entries.

    A row is processed if its record is missing or stale or, with `retry_failed`, is not "ok".
    """

    def __init__(
        self, journal: Journal, entries: list[JournalEntry], rows: Iterable[InputRow]
    ) -> None:
        self._journal = journal
        self.entries_by_row_index: dict[int, JournalEntry] = {}
        self._stale_row_indexes: set[int] = set()
        row_summaries = (
            [(row.id, row.has_positional_id, RecordDigest.from_row(row)) for row in rows]
            if entries
            else []
        )
        identities = [
            RecordIdentity(normalize_id(row_id), digest.text_digest)
            for row_id, _, digest in row_summaries
        ]
        entry_index_by_row = match_rows_to_records(
            identities, [RecordIdentity.from_record(entry.record) for entry in entries]
        )
        for row_index, entry_index in sorted(entry_index_by_row.items()):
            row_id, _, digest = row_summaries[row_index]
            entry = entries[entry_index]
            if normalize_id(entry.record["id"]) != normalize_id(row_id):
                entry = journal.copy_entry(entry, id=row_id)
            # A manually added record has no digest.
            if entry.digest is not None and entry.digest[:2] != digest[:2]:
                self._stale_row_indexes.add(row_index)
            self.entries_by_row_index[row_index] = entry

        positional_ids = {
            normalize_id(row_id)
            for row_id, has_positional_id, _ in row_summaries
            if has_positional_id
        }
        matched_entry_indexes = set(entry_index_by_row.values())
        self.orphaned_entries = [
            journal.copy_entry(entry, id=None)
            if normalize_id(entry.record["id"]) in positional_ids
            else entry
            for entry_index, entry in enumerate(entries)
            if entry_index not in matched_entry_indexes
        ]
        """Entries without an input row. Their id is cleared if it is a current row's number."""

    @property
    def entries(self) -> list[JournalEntry]:
        return [
            *(entry for _, entry in sorted(self.entries_by_row_index.items())),
            *self.orphaned_entries,
        ]

    def should_process_row(self, row_index: int, include_pending: bool, retry_failed: bool) -> bool:
        """Return True if the row needs extraction.

        `include_pending` selects rows whose record is missing or stale. `retry_failed` selects
        rows whose record is unedited and not "ok".
        """
        entry = self.entries_by_row_index.get(row_index)
        if entry is None or (row_index in self._stale_row_indexes and include_pending):
            return include_pending
        return retry_failed and entry.record["status"] != "ok" and not entry.is_edited

    def create_entry(self, row_index: int, row: InputRow, record: dict[str, Any]) -> JournalEntry:
        """Return the entry to store for `row`, merging the new `record` with the previous entry.

        A manual edit is preserved: as the value if the text is unchanged, and otherwise as an
        alternative. A failed retry does not replace a previous value.
        """
        previous_entry = self.entries_by_row_index.get(row_index)
        digest = RecordDigest.from_row(row, record["value"])
        if previous_entry is not None and previous_entry.digest is not None:
            is_same_text = previous_entry.digest.text_digest == digest.text_digest
            has_previous_value = previous_entry.record["status"] == "doubtful"
            if (
                row_index not in self._stale_row_indexes
                and has_previous_value
                and record["status"] == "error"
            ):
                return previous_entry
            if previous_entry.is_edited and is_same_text:
                digest = digest._replace(value_digest=previous_entry.digest.value_digest)
                passthrough_cells = {
                    name: cell for name, cell in record.items() if name not in RESERVED_COLUMNS
                }
                return self._journal.copy_entry(
                    previous_entry, **passthrough_cells, digest=str(digest)
                )
            has_edits = _SUPERSEDED_EDIT_WARNING in (previous_entry.record.get("doubts") or {}).get(
                "", ""
            )
            edited_values = list(
                (previous_entry.record.get("alternatives") or {}).get("", ()) if has_edits else ()
            )
            edited_values += [previous_entry.record["value"]] if previous_entry.is_edited else []
            record = _add_edit_alternatives(record, edited_values) if edited_values else record
        entry = self._journal.create_entry(record | {"digest": str(digest)})
        # Preserve the columns that the user added to the output.
        user_cells = {
            name: cell
            for name, cell in (previous_entry.stored_record if previous_entry else {}).items()
            if name not in RESERVED_COLUMNS
            and not name.startswith("value.")
            and name not in entry.stored_record
        }
        return entry._replace(stored_record=entry.stored_record | user_cells)


def _add_edit_alternatives(record: dict[str, Any], edited_values: list[Any]) -> dict[str, Any]:
    """Return `record` with the manually edited values as root alternatives and a warning."""
    warnings = record.get("doubts", {})
    alternatives = record.get("alternatives", {})
    return record | {
        "status": "doubtful" if record["status"] == "ok" else record["status"],
        "doubts": warnings
        | {"": "; ".join(filter(None, [warnings.get(""), _SUPERSEDED_EDIT_WARNING]))},
        "alternatives": alternatives | {"": [*alternatives.get("", ()), *edited_values]},
    }
