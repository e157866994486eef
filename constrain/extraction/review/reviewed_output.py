"""An extraction output combined with its source texts and its corrections."""

import functools
import stat
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from constrain import InvalidInput
from constrain.constraints.json_schema import JsonConstraint
from constrain.extraction.review import corrected_records, values
from constrain.extraction.rows.columns import InputRow
from constrain.extraction.rows.sources import get_file_version
from constrain.extraction.runs import corrections, edits, stored_output
from constrain.extraction.runs.corrections import Correction, CorrectionMatch, CorrectionStage
from constrain.extraction.runs.formats import normalize_id
from constrain.extraction.runs.record_matching import RecordIdentity, enumerate_occurrences
from constrain.utils.json_pointer import parse_pointer


@dataclass(frozen=True)
class ReviewInputs:
    """The files and overrides that `constrain review` and `constrain export` read."""

    output_path: Path
    schema: JsonConstraint | None = None
    """Overrides the schema in the state file."""
    correction_paths: Sequence[Path] = ()
    """Corrections files to read in addition to the default one of `output_path`."""
    input_names: Sequence[str] = ()
    text_column: str | None = None
    id_column: str | None = None


class ReviewedOutput:
    """A snapshot of an output's records, with reloadable corrections and lazily loaded texts."""

    def __init__(self, review_inputs: ReviewInputs) -> None:
        self.review_inputs = review_inputs
        self._corrections_path = corrections.get_corrections_path(review_inputs.output_path)
        self._output_version = self._get_version(review_inputs.output_path)
        self.constraint = review_inputs.schema or stored_output.read_stored_constraint(
            review_inputs.output_path
        )
        self.records = list(stored_output.read_records(review_inputs.output_path, self.constraint))
        self.record_keys = enumerate_occurrences(
            [normalize_id(record["id"]) for record in self.records]
        )
        self.identities = corrections.get_record_identities(self.records, self._get_row)
        self._texts: dict[int, str] = {}
        self.reload_corrections()

    @staticmethod
    def _get_version(path: Path) -> tuple[int, int, int] | None:
        return get_file_version(path) if path.exists() else None

    @property
    def version(self) -> str:
        """An opaque string that changes when the records or the corrections change."""
        return str((self._output_version, self._corrections_version))

    @property
    def has_new_records(self) -> bool:
        return self._get_version(self.review_inputs.output_path) != self._output_version

    @property
    def has_new_corrections(self) -> bool:
        return self._get_version(self._corrections_path) != self._corrections_version

    def reload_corrections(self) -> None:
        version = self._get_version(self._corrections_path)
        paths = corrections.list_correction_paths(
            self.review_inputs.output_path, self.review_inputs.correction_paths
        )
        all_corrections = [
            correction
            for path in paths
            for correction in corrections.read_corrections(path, self.constraint)
        ]
        self.correction_matches, self.unmatched_corrections = corrections.match_corrections(
            all_corrections, self.identities, self._get_row
        )
        local_corrections = (
            corrections.read_corrections(self._corrections_path, None) if version else []
        )
        self.applied_edit_ids = {correction.edit_id for correction in local_corrections}
        self._saved_text_digests = {
            correction.text_digest for correction in local_corrections if correction.text
        }
        self._corrections_version = version

    @functools.cached_property
    def rows(self) -> list[InputRow | None]:
        """The input row of each record, or None where no row matches."""
        inputs = self.review_inputs
        return stored_output.find_input_rows(
            inputs.output_path,
            self.records,
            inputs.input_names,
            inputs.text_column,
            inputs.id_column,
        )

    def _get_row(self, index: int) -> InputRow | None:
        row = self.rows[index]
        return row and row.copy_unloaded()

    def get_unchanged_row(self, index: int) -> InputRow | None:
        """Return the input row of record `index`, or None if it has changed or is missing."""
        row = self._get_row(index)
        is_current = (
            row is not None
            and RecordIdentity.from_row(row).text_digest == self.identities[index].text_digest
        )
        return row if is_current else None

    def get_text(self, index: int, allow_document_read: bool = True) -> str | None:
        """Return the source text of record `index`, or None if it has changed or is missing.

        If `allow_document_read` is False, a document that is not cached also gives None.
        """
        if index not in self._texts:
            row = self.rows[index]
            if row is not None and row.file is not None and not allow_document_read:
                return None
            row = self.get_unchanged_row(index)
            if row is None:
                return None
            self._texts[index] = str(row.load_text().text or "")
        return self._texts[index]

    def save_correction(self, index: int, value: Any, stage: CorrectionStage, edit_id: str) -> None:
        """Append a correction that sets the record at `index` to `value` and `stage`."""
        view = self.constraint.view if self.constraint else None
        model_value = values.get_initial_value(self.records[index], view)
        correction_match = self.correction_matches.get(index)
        has_correction = correction_match is not None and not correction_match.is_stale
        previous_edits = (
            correction_match.correction.migrate_draft(model_value).fields
            if correction_match and has_correction
            else {}
        )
        # Retain a previous edit even if a later run has extracted the same value.
        fields = {
            pointer: field_value
            for pointer, field_value in previous_edits.items()
            if pointer and values.get_value_at_path(value, parse_pointer(pointer)) == field_value
        }
        fields = {"": value} if stage == "ok" else fields | edits.diff_values(model_value, value)
        digest = self.identities[index].text_digest
        text = self.get_text(index)
        record_id = self.records[index]["id"]
        correction = Correction(
            record_id,
            fields,
            stage,
            digest,
            text,
            self.record_keys[index][1],
            edit_id,
            time.time(),
            self._corrections_path,
        )
        file_mode = stat.S_IMODE(self.review_inputs.output_path.stat().st_mode) | stat.S_IWUSR
        is_text_saved = digest in self._saved_text_digests
        corrections.append_correction(
            self._corrections_path,
            correction._replace(text=None) if is_text_saved else correction,
            file_mode,
        )
        if text:
            self._saved_text_digests.add(digest)
        self.applied_edit_ids.add(edit_id)
        self._corrections_version = self._get_version(self._corrections_path)
        if stage == "withdrawn":
            self.correction_matches.pop(index, None)
        else:
            self.correction_matches[index] = CorrectionMatch(correction, is_stale=False)

    def apply_corrections(self) -> tuple[list[corrected_records.RecordDict], list[str]]:
        """Return the corrected records, and a warning for each correction not fully applied."""
        records = []
        warnings = [
            f"{normalize_id(correction.id)} is not among the records"
            for correction in self.unmatched_corrections
        ]
        for index, record in enumerate(self.records):
            record, warning = corrected_records.apply_correction(
                record, self.correction_matches.get(index), self.constraint
            )
            records.append(record)
            if warning is not None:
                warnings.append(f"{normalize_id(record['id'])}: {warning}")
        return records, warnings

    def validate_external_corrections(self) -> None:
        """Raise `InvalidInput` if a correction in `correction_paths` cannot be applied.

        Otherwise, passing the wrong file would produce an export that appears to be corrected.
        """
        for path in self.review_inputs.correction_paths:
            if path.resolve() == self._corrections_path.resolve():
                continue
            external_corrections = corrections.read_corrections(path, self.constraint)
            matches, unmatched_corrections = corrections.match_corrections(
                external_corrections, self.identities, self._get_row
            )
            for correction in unmatched_corrections:
                raise InvalidInput(
                    f"{path} has a correction for the id {correction.id}, which is not among the "
                    "records; check --corrections"
                )
            for index, correction_match in matches.items():
                is_superseded = self.correction_matches.get(index) != correction_match
                _, warning = corrected_records.apply_correction(
                    self.records[index], correction_match, self.constraint
                )
                if warning and not is_superseded:
                    raise InvalidInput(
                        f"{path}: {normalize_id(self.records[index]['id'])}: {warning}; if this is "
                        "the intended file, resolve the conflict in constrain review with the "
                        "same --corrections"
                    )
