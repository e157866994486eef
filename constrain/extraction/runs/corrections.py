"""Storage of review corrections, which are matched to records by text first and by id second."""

import json
import os
import re
import typing
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

from constrain import InvalidInput
from constrain.constraints.json_schema import JsonConstraint
from constrain.extraction.documents.text_decoding import decode_text
from constrain.extraction.rows.columns import InputRow
from constrain.extraction.runs import digests, edits, stored_output
from constrain.extraction.runs.edits import FieldEdits
from constrain.extraction.runs.formats import normalize_id, normalize_status
from constrain.extraction.runs.record_matching import RecordIdentity, enumerate_occurrences

CORRECTIONS_FORMAT_VERSION = 3
"""Format 2 stores the complete `value` and no `time`. Format 1 also omits `format` and
`text_digest`."""

CorrectionStage = Literal["ok", "draft", "aside", "withdrawn"]
"""In order: approved, edited but not approved, excluded from use, and reverted."""

_MAX_TRUNCATED_TOKEN_LENGTH = len("\\ud83d\\ud83")


class Correction(NamedTuple):
    """The accumulated edits of one record, stored as one line of a corrections file."""

    id: Any
    fields: FieldEdits
    """An approval covers the complete value, so it has the root pointer "" as its only key."""
    stage: CorrectionStage = "ok"
    text_digest: str | None = None
    text: str | None = None
    occurrence: int = 0
    """The number of preceding records with the same id."""
    edit_id: str | None = None
    """The idempotency key that the review page assigned to the edit."""
    timestamp: float = 0
    source_path: Path | None = None
    legacy_first_value: Any = None
    """For a draft in format 1 or 2, the complete value after the first edit."""

    def to_json_line(self) -> bytes:
        line = {"format": CORRECTIONS_FORMAT_VERSION, "id": self.id, "occurrence": self.occurrence}
        line |= {"status": self.stage, "fields": self.fields, "time": self.timestamp}
        line |= {"edit": self.edit_id, "text_digest": self.text_digest, "text": self.text}
        return f"{json.dumps(line)}\n".encode()

    def migrate_draft(self, model_value: Any) -> Correction:
        """Convert `legacy_first_value` to field edits by comparing it with `model_value`."""
        if self.legacy_first_value is None:
            return self
        first_edits = edits.diff_values(model_value, self.legacy_first_value)
        return self._replace(
            fields=edits.merge_edits(first_edits, self.fields), legacy_first_value=None
        )


class CorrectionMatch(NamedTuple):
    """The latest correction of a record."""

    correction: Correction
    is_stale: bool
    """True if the correction matches the record's id but was created for a different text."""


def get_corrections_path(output_path: Path) -> Path:
    return output_path.with_name(f"{output_path.name}.corrections.jsonl")


def list_correction_paths(output_path: Path, extra_paths: Sequence[Path] = ()) -> list[Path]:
    """Return `extra_paths`, followed by the corrections file of `output_path` if it exists.

    Among corrections of one text that have no timestamp, the later file takes precedence.
    """
    default_path = get_corrections_path(output_path)
    external_paths = [path for path in extra_paths if path.resolve() != default_path.resolve()]
    return [*external_paths, default_path] if default_path.exists() else list(extra_paths)


def is_corrections_file(path: Path) -> bool:
    with path.open("rb") as file:
        first_line = re.sub(rb"[^!-~]", b"", file.read(64) + file.readline())
    # `format` is not the first key if another program has sorted the keys.
    return first_line.startswith(b'{"format":') or b'"text_digest":' in first_line


def append_correction(path: Path, correction: Correction, file_mode: int) -> None:
    """Append `correction` to `path` and fsync it. A new file is created with `file_mode`."""
    descriptor = os.open(path, os.O_RDWR | os.O_APPEND | os.O_CREAT, file_mode)
    with open(descriptor, "a+b") as file:
        file.seek(max(file.seek(0, os.SEEK_END) - 1, 0))
        # Terminate the last line first if a killed process left it truncated.
        file.write((b"" if file.read(1) in (b"", b"\n") else b"\n") + correction.to_json_line())
        file.flush()
        os.fsync(descriptor)


def _parse_line(line: str) -> Any:
    """Parse `line` as JSON, or return None if a killed process left it truncated.

    A truncated line is safe to skip, because the review page resends unacknowledged edits.
    """
    try:
        return json.loads(line)
    except json.JSONDecodeError as error:
        is_error_at_end = (
            "Unterminated" in error.msg or error.pos >= len(line) - _MAX_TRUNCATED_TOKEN_LENGTH
        )
        last_field_match = re.search(r'"text": (null|"([^"\\]|\\.)*+")', line)
        if is_error_at_end and '{"format":'.startswith(line[:10]) and not last_field_match:
            return None
        # Only the closing brace is missing.
        if last_field_match and last_field_match.end() == len(line):
            return json.loads(line + "}")
        raise


def _read_correction_entries(path: Path) -> Iterator[dict[str, Any]]:
    """Yield the JSON object on each line of `path`. Raises `InvalidInput` for an invalid line."""
    content = decode_text(str(path), path.read_bytes().rstrip(b"\0"), None)
    for line_number, line in enumerate(content.split("\n"), start=1):
        location = f"{path}, line {line_number}"
        try:
            entry = _parse_line(line.strip()) if line.strip() else None
        except ValueError as error:
            raise InvalidInput(f"{location} is not JSON ({error}); correct or delete it") from None
        if entry is None:
            continue
        if isinstance(entry, dict) and entry.get("format", 1) not in range(
            1, CORRECTIONS_FORMAT_VERSION + 1
        ):
            raise InvalidInput(
                f"{location} has format={entry['format']!r}, but this release reads formats 1 to "
                f"{CORRECTIONS_FORMAT_VERSION}; upgrade constrain"
            )
        has_required_keys = isinstance(entry, dict) and entry.keys() >= {"id", "status"}
        if not has_required_keys or not ("value" in entry or isinstance(entry.get("fields"), dict)):
            raise InvalidInput(
                f"{location} is not a correction: expected an object with 'id', 'status', and "
                "'fields' or 'value'"
            )
        for key in ("time", "occurrence"):
            if not isinstance(entry.get(key) or 0, int | float):
                raise InvalidInput(f"{location}: {key!r} must be a number, not {entry[key]!r}")
        entry = normalize_status(entry)
        if entry["status"] == "ok" and "" not in entry.get("fields", [""]):
            raise InvalidInput(
                f"{location}: status 'ok' requires the complete value under the key '' of 'fields'"
            )
        if entry["status"] not in typing.get_args(CorrectionStage):
            raise InvalidInput(
                f"{location} has the unknown status {entry['status']!r}; expected one of "
                f"{', '.join(typing.get_args(CorrectionStage))}"
            )
        yield entry


def read_corrections(path: Path, constraint: JsonConstraint | None) -> list[Correction]:
    """Return the corrections in `path` in chronological order.

    `path` is a corrections file or a manually corrected output. Raises `InvalidInput` if it is
    missing or malformed.
    """
    if not path.exists():
        raise InvalidInput(f"{path} does not exist")
    is_native_format = (
        is_corrections_file(path)
        or not path.stat().st_size
        or path.name.endswith(".corrections.jsonl")
    )
    corrections = []
    texts_by_digest: dict[str | None, str | None] = {}
    legacy_drafts: dict[Any, tuple[Correction, Any]] = {}
    latest_timestamp = 0.0
    for entry in (
        _read_correction_entries(path)
        if is_native_format
        else stored_output.read_records(path, constraint)
    ):
        if entry["status"] not in typing.get_args(CorrectionStage):
            continue
        digest = entry.get("text_digest") or RecordIdentity.from_record(entry).text_digest
        # A text is stored only with its first correction.
        text = texts_by_digest[digest] = entry.get("text") or (
            digest and texts_by_digest.get(digest)
        )
        # Keep the timestamps monotonic, because the system clock can move backwards.
        latest_timestamp = max(latest_timestamp, entry.get("time") or 0) if is_native_format else 0
        correction = Correction(
            entry["id"],
            entry["fields"] if is_native_format and "fields" in entry else {"": entry["value"]},
            entry["status"],
            digest,
            text,
            int(entry.get("occurrence") or 0),
            entry.get("edit"),
            latest_timestamp,
            path,
        )
        record_key = digest or (normalize_id(correction.id), correction.occurrence)
        previous_draft = legacy_drafts.pop(record_key, None)
        if correction.stage == "draft" and "fields" not in entry:
            correction = _convert_legacy_draft(correction, entry["value"], previous_draft)
            legacy_drafts[record_key] = (correction, entry["value"])
        corrections.append(correction)
    return corrections


def _convert_legacy_draft(
    draft: Correction, value: Any, previous_draft: tuple[Correction, Any] | None
) -> Correction:
    """Derive the edited fields of a format 2 `draft`, which stores only the complete `value`.

    Each line records one edit, so the edit is the difference from the value in `previous_draft`.
    """
    if previous_draft is None:
        return draft._replace(fields={}, legacy_first_value=value)
    fields = edits.merge_edits(
        previous_draft[0].fields, edits.diff_values(previous_draft[1], value)
    )
    return draft._replace(fields=fields, legacy_first_value=previous_draft[0].legacy_first_value)


def _update_match(
    previous_match: CorrectionMatch | None, correction: Correction
) -> CorrectionMatch:
    """Return the match that results from applying `correction` after `previous_match`.

    Corrections within a file are cumulative, so the later one replaces the previous one. A draft
    from a different file is merged with the previous edits instead.
    """
    should_merge = (
        previous_match is not None
        and previous_match.correction.source_path != correction.source_path
        and correction.stage == "draft"
    )
    if (
        previous_match is not None
        and should_merge
        and previous_match.correction.stage != "withdrawn"
    ):
        correction = correction._replace(
            fields=edits.merge_edits(previous_match.correction.fields, correction.fields)
        )
    return CorrectionMatch(correction, False)


def _sort_alphanumerics(text: str | None) -> list[str]:
    """Return a signature of `text` that is independent of the document's reading order."""
    return sorted(filter(str.isalnum, text or ""))


def match_corrections(
    corrections: Sequence[Correction],
    identities: Sequence[RecordIdentity],
    get_row: Callable[[int], InputRow | None],
) -> tuple[dict[int, CorrectionMatch], list[Correction]]:
    """Return the latest correction by record index, and the corrections that match no record.

    `identities` has one item per record, and `get_row` returns the input row for a record index.
    Withdrawn corrections are omitted from both results.
    """
    record_keys = enumerate_occurrences([identity.id for identity in identities])
    index_by_key = {key: index for index, key in enumerate(record_keys)}
    indexes_by_digest: dict[str | None, list[int]] = defaultdict(list)
    for index, identity in enumerate(identities):
        indexes_by_digest[identity.text_digest].append(index)

    def has_same_text(index: int, correction: Correction, digest: str | None) -> bool:
        record_digest = identities[index].text_digest
        if digest is None or digest == record_digest:
            return True
        if correction.text is None:
            return record_digest is None
        is_digest_missing = correction.text_digest is None or record_digest is None
        row = get_row(index) if is_digest_missing else None
        return row is not None and _sort_alphanumerics(row.load_text().text) == _sort_alphanumerics(
            correction.text
        )

    current_matches: dict[int, CorrectionMatch] = {}
    stale_matches: dict[int, CorrectionMatch] = {}
    unmatched_corrections: dict[Any, Correction] = {}
    for correction in sorted(corrections, key=lambda correction: correction.timestamp):
        record_key = (normalize_id(correction.id), correction.occurrence)
        digest = correction.text_digest or (
            None if correction.text is None else digests.compute_text_digest(correction.text)
        )
        record_index = index_by_key.get(record_key)
        if record_index is not None and has_same_text(record_index, correction, digest):
            current_matches[record_index] = _update_match(
                current_matches.get(record_index), correction
            )
        elif digest is not None and indexes_by_digest.get(digest):
            current_matches |= {
                index: _update_match(current_matches.get(index), correction)
                for index in indexes_by_digest[digest]
            }
        elif record_index is not None:
            stale_matches[record_index] = CorrectionMatch(correction, True)
        else:
            unmatched_corrections[record_key, digest] = correction
    latest_matches = stale_matches | current_matches
    active_matches = {
        index: match
        for index, match in latest_matches.items()
        if match.correction.stage != "withdrawn"
    }
    return active_matches, [
        correction
        for correction in unmatched_corrections.values()
        if correction.stage != "withdrawn"
    ]


def get_record_identities(
    records: Sequence[dict[str, Any]], get_row: Callable[[int], InputRow | None]
) -> list[RecordIdentity]:
    """Return the identity of each record. One without a digest uses that of its input row."""
    identities = []
    for index, record in enumerate(records):
        identity = RecordIdentity.from_record(record)
        row = get_row(index) if identity.text_digest is None else None
        identities.append(
            identity
            if row is None
            else identity._replace(text_digest=RecordIdentity.from_row(row).text_digest)
        )
    return identities
