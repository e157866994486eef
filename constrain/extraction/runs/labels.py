"""Readers for labelled data: few-shot examples, and expected values for measuring accuracy."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from constrain import InvalidInput
from constrain.constraints.json_schema import JsonConstraint
from constrain.extraction.documents.text_decoding import emit_input_warning
from constrain.extraction.rows.columns import ColumnSelection, InputRow
from constrain.extraction.rows.reader_options import ReaderOptions
from constrain.extraction.rows.sources import FileSource
from constrain.extraction.runs import corrections, stored_output
from constrain.extraction.runs.corrections import Correction
from constrain.extraction.runs.formats import normalize_id
from constrain.extraction.runs.record_matching import RecordIdentity

type Examples = list[tuple[str, Any]]


def _is_extraction_output(path: Path, expected_column: str) -> bool:
    """Return True if `path` has the columns of an extraction output and no `expected_column`."""
    try:
        first_row = next(FileSource(str(path), ReaderOptions("value")).iter_rows(), {})
    except InvalidInput:
        # The caller reports the error when it reads the file as an ordinary table.
        return False
    return {"id", "status", "value"} <= first_row.keys() and expected_column not in first_row


def read_examples(
    path: Path, constraint: JsonConstraint, text_column: str | None, expected_column: str | None
) -> Examples:
    """Return the (text, value) pairs in a table, an extraction output or a corrections file.

    If `path` is a reviewed output, its corrections are read instead. Raises `InvalidInput` if
    the required columns are missing or a row has no text.
    """
    if corrections.get_corrections_path(path).exists():
        return _read_correction_examples(corrections.get_corrections_path(path), constraint)
    if path.is_file() and corrections.is_corrections_file(path):
        return _read_correction_examples(path, constraint)
    if _is_extraction_output(path, expected_column or "expected"):
        return _read_output_examples(path, constraint, text_column or "text")
    errors = []
    for column in dict.fromkeys(filter(None, (text_column, "text"))):
        for value_column in dict.fromkeys(filter(None, (expected_column, "expected", "value"))):
            try:
                rows = list(
                    ColumnSelection(column, expected_column=value_column).read_rows(
                        FileSource(str(path), ReaderOptions(column))
                    )
                )
            except InvalidInput as error:
                errors.append(error)
                continue
            for row_number, row in enumerate(rows, start=1):
                if row.error or not row.text:
                    raise InvalidInput(f"{path}, row {row_number}: {row.error or 'no text'}")
            return [(row.text or "", row.expected_value) for row in rows]
    cause = next((error for error in errors if "has no column" not in str(error)), None)
    raise cause or InvalidInput(f"{path} needs the columns 'text' and 'value' or 'expected'")


def _read_correction_examples(path: Path, constraint: JsonConstraint) -> Examples:
    """Return the latest approved value of each text, and warn about unusable corrections."""
    all_corrections = corrections.read_corrections(path, constraint)
    latest_corrections = {
        correction.text_digest or (normalize_id(correction.id), correction.occurrence): correction
        for correction in all_corrections
    }
    approved_corrections = [
        correction for correction in latest_corrections.values() if correction.stage == "ok"
    ]
    if draft_count := sum(
        correction.stage == "draft" for correction in latest_corrections.values()
    ):
        emit_input_warning(
            f"{path} has {draft_count} edited records that are not marked as right; "
            "they are not used as examples"
        )
    if missing_text_count := sum(not correction.text for correction in approved_corrections):
        emit_input_warning(
            f"{path} has {missing_text_count} corrections without a text; "
            "they are not used as examples"
        )
    return [
        (correction.text, correction.fields[""])
        for correction in approved_corrections
        if correction.text
    ]


def _read_output_examples(path: Path, constraint: JsonConstraint, column: str) -> Examples:
    """Return the records with status "ok", reading missing texts from the run's input."""
    records = list(stored_output.read_records(path, constraint))
    texts = [record.get(column) or record.get("text") for record in records]
    ok_flags = [record["status"] == "ok" for record in records]
    has_missing_texts = any(is_ok and not text for is_ok, text in zip(ok_flags, texts, strict=True))
    rows = (
        stored_output.find_input_rows(path, records) if has_missing_texts else [None] * len(records)
    )
    examples = []
    for record, text, row in zip(records, texts, rows, strict=True):
        if record["status"] != "ok":
            continue
        if not text and row is not None:
            if RecordIdentity.from_record(record).text_digest not in (
                None,
                RecordIdentity.from_row(row).text_digest,
            ):
                raise InvalidInput(
                    f"the text of record {record['id']} has changed since {path} was written; "
                    "rerun the extraction with --update"
                )
            text = row.load_text().text
        if not text:
            raise InvalidInput(
                f"{path} has no text for record {record['id']}; "
                f"rerun the extraction with --keep {column}"
            )
        examples.append((str(text), record["value"]))
    return examples


def read_expected_values(
    paths: Sequence[Path], constraint: JsonConstraint, rows: Sequence[InputRow]
) -> dict[int, Any]:
    """Return the approved values in `paths` by index into `rows`.

    For a path that is a reviewed output, its corrections are read instead.
    """
    all_corrections: list[Correction] = []
    for path in paths:
        corrections_path = corrections.get_corrections_path(path)
        all_corrections += corrections.read_corrections(
            corrections_path if corrections_path.exists() else path, constraint
        )
    identities = [RecordIdentity.from_row(row.copy_unloaded()) for row in rows]
    matches, _ = corrections.match_corrections(
        all_corrections, identities, lambda index: rows[index].copy_unloaded()
    )
    if stale_ids := [
        normalize_id(match.correction.id) for match in matches.values() if match.is_stale
    ]:
        emit_input_warning(
            f"the expected values for the ids {', '.join(stale_ids[:5])} are ignored, "
            "because they were created for different texts"
        )
    return {
        index: correction.fields[""]
        for index, (correction, is_stale) in matches.items()
        if correction.stage == "ok" and not is_stale
    }
