"""Use of review corrections in a later run: draft migration and threshold calibration."""

import stat
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from constrain.constraints.json_schema import JsonConstraint
from constrain.extraction.runs import corrections, edits, stored_output
from constrain.extraction.runs.corrections import Correction
from constrain.extraction.runs.record_matching import RecordIdentity
from constrain.utils.json_pointer import parse_pointer

_MAX_FALSE_POSITIVE_RATE = 0.2
_MIN_FIELDS_PER_CLASS = 10
"""A reliable threshold requires this many correct fields and this many incorrect fields."""


class ConfidenceThreshold(NamedTuple):
    doubt_below: float
    report: str


def _iterate_corrected_records(
    output_path: Path, constraint: JsonConstraint
) -> Iterator[tuple[dict[str, Any], Correction]]:
    """Yield each record of `output_path` that has a non-stale correction, with that correction."""
    corrections_path = corrections.get_corrections_path(output_path)
    if not (corrections_path.exists() and output_path.is_file()):
        return
    records = list(stored_output.read_records(output_path, constraint))
    identities = list(map(RecordIdentity.from_record, records))
    matches, _ = corrections.match_corrections(
        corrections.read_corrections(corrections_path, constraint), identities, lambda _: None
    )
    for index, match in matches.items():
        if not match.is_stale:
            yield records[index], match.correction


def migrate_drafts(output_path: Path, constraint: JsonConstraint) -> None:
    """Append each legacy draft to the corrections file as field edits.

    This must run before the records are replaced, because the edited fields are derived by
    comparing a draft with its record.
    """
    for record, correction in list(_iterate_corrected_records(output_path, constraint)):
        if correction.legacy_first_value is not None:
            file_mode = stat.S_IMODE(output_path.stat().st_mode) | stat.S_IWUSR
            migrated_draft = correction.migrate_draft(record["value"])._replace(text=None)
            corrections.append_correction(
                corrections.get_corrections_path(output_path), migrated_draft, file_mode
            )


def _iterate_field_outcomes(
    record: dict[str, Any], correct_value: Any
) -> Iterator[tuple[float, bool]]:
    """Yield `(minimum confidence, is_incorrect)` for each top-level field of `record`."""
    incorrect_fields = {
        parse_pointer(pointer)[:1] for pointer in edits.diff_values(record["value"], correct_value)
    }
    min_confidences: dict[tuple[str, ...], float] = {}
    for pointer, confidence in (record.get("confidence") or {}).items():
        field = parse_pointer(pointer)[:1]
        min_confidences[field] = min(confidence, min_confidences.get(field, 1))
    for field, confidence in min_confidences.items():
        yield confidence, field in incorrect_fields or () in incorrect_fields


def calibrate_threshold(
    output_paths: Iterable[Path], constraint: JsonConstraint
) -> ConfidenceThreshold | None:
    """Return the `doubt_below` threshold that flags the most errors in the approved records.

    The threshold flags at most `_MAX_FALSE_POSITIVE_RATE` of the correct fields. The result is
    None if `output_paths` have too few approved fields.
    """
    outcomes = [
        outcome
        for output_path in dict.fromkeys(path.resolve() for path in output_paths)
        for record, correction in _iterate_corrected_records(output_path, constraint)
        if correction.stage == "ok"
        for outcome in _iterate_field_outcomes(record, correction.fields[""])
    ]
    correct_confidences = sorted(
        confidence for confidence, is_incorrect in outcomes if not is_incorrect
    )
    incorrect_confidences = [confidence for confidence, is_incorrect in outcomes if is_incorrect]
    if min(len(correct_confidences), len(incorrect_confidences)) < _MIN_FIELDS_PER_CLASS:
        return None
    max_threshold = correct_confidences[int(len(correct_confidences) * _MAX_FALSE_POSITIVE_RATE)]
    true_positives = [
        confidence for confidence in incorrect_confidences if confidence < max_threshold
    ]
    # Use the lowest threshold that still flags those errors.
    threshold = min(
        confidence
        for confidence in correct_confidences
        if confidence > max(true_positives, default=0) or confidence == max_threshold
    )
    false_positive_count = sum(confidence < threshold for confidence in correct_confidences)
    report = (
        f"flagging fields with confidence below {threshold:.2f}: in the checked records, "
        f"this flags {len(true_positives)} of {len(incorrect_confidences)} incorrect fields "
        f"and {false_positive_count} of {len(correct_confidences)} correct fields"
    )
    return ConfidenceThreshold(threshold, report)
