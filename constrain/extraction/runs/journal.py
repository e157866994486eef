"""Crash-safe access to the output file, which also serves as the journal of a run's progress."""

import contextlib
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

import filelock

from constrain import CannotResume, InvalidInput, SchemaView
from constrain.extraction.documents import text_decoding
from constrain.extraction.rows.sources import get_file_version
from constrain.extraction.runs import cell_parser, digests, state
from constrain.extraction.runs.digests import RecordDigest
from constrain.extraction.runs.formats import (
    CsvFormat,
    OutputFormat,
    StoredRecord,
    normalize_status,
)

_SYNC_INTERVAL_SECONDS = 2
_REWRITE_INTERVAL_FACTOR = 20
"""The minimum interval between rewrites, as a multiple of the duration of the last rewrite."""


class JournalEntry(NamedTuple):
    """One record in both its stored and its parsed representation."""

    stored_record: StoredRecord
    record: dict[str, Any]
    raw_line: str = ""
    """The source text of the record, if it was read from the file."""

    @property
    def digest(self) -> RecordDigest | None:
        return RecordDigest.from_record(self.record)

    @property
    def is_edited(self) -> bool:
        return self.digest is None or self.digest.value_digest != digests.compute_value_digest(
            self.record["value"]
        )


def write_all(file: IO[bytes], data: bytes) -> None:
    while data:
        data = data[file.write(data) :]
    file.flush()


@contextlib.contextmanager
def lock_output(path: Path) -> Iterator[None]:
    """Hold an exclusive lock for `path`. Raises `CannotResume` if another run holds it."""
    lock = filelock.FileLock(path.with_name(f".{path.name}.constrain-lock"))
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        raise CannotResume(f"another run is writing {path}; wait for that run or stop it") from None
    try:
        yield
    finally:
        lock.release()


class Journal:
    """Reader and writer of an output file. The caller must hold `lock_output(path)`.

    A record that follows all existing ones is appended. Any other change replaces the file
    atomically. The file therefore contains each record once, whenever the process is killed.
    """

    def __init__(self, path: Path, output_format: OutputFormat, schema: SchemaView) -> None:
        self._path = path
        self._output_format = output_format
        self._schema = schema
        self._file_version = get_file_version(path) if path.exists() else None
        self._last_sync_time = time.monotonic()
        self._last_rewrite_seconds = 0.0

    def parse_entry(self, stored_record: StoredRecord, raw_line: str = "") -> JournalEntry:
        if not isinstance(self._output_format, CsvFormat):
            return JournalEntry(stored_record, normalize_status(stored_record), raw_line)
        location = f"record {stored_record['id']}"
        record = cell_parser.parse_record_cells(stored_record, self._schema, location)
        return JournalEntry(stored_record, normalize_status(record), raw_line)

    def create_entry(self, record: dict[str, Any]) -> JournalEntry:
        return JournalEntry(self._output_format.to_stored_record(record), record)

    def copy_entry(self, entry: JournalEntry, /, **changes: Any) -> JournalEntry:
        """Return a copy of `entry` with `changes` applied and all other stored cells unchanged."""
        stored_changes = self._output_format.to_stored_record({"value": None} | changes)
        stored_record = entry.stored_record | {name: stored_changes[name] for name in changes}
        return JournalEntry(stored_record, entry.record | changes, entry.raw_line)

    def read_entries(
        self, transform_record: Callable[[StoredRecord], StoredRecord] = dict
    ) -> list[JournalEntry]:
        """Return all entries, applying `transform_record` to each stored record before parsing.

        Raises `CannotResume` for a malformed line, because skipping it could lose a manual edit.
        """
        # A power failure can leave NUL bytes at the end of the file.
        data = self._path.read_bytes().rstrip(b"\0")
        try:
            content = self._decode_content(data)
            lines = self._output_format.parse_lines(content)
            return [
                self.parse_entry(
                    transform_record(line.stored_record), content[line.start : line.end]
                )
                for line in lines
            ]
        except (ValueError, InvalidInput) as error:
            raise CannotResume(
                f"cannot parse the existing output {self._path}: {error}; repair the file, or "
                f"{state.OVERWRITE_HINT}"
            ) from None

    def _decode_content(self, data: bytes) -> str:
        try:
            return data.decode("utf-8-sig")
        except UnicodeDecodeError as error:
            if error.reason == "unexpected end of data":
                # A killed process left the last UTF-8 sequence incomplete.
                return data.decode("utf-8-sig", "replace")
            return text_decoding.decode_text(str(self._path), self._path.read_bytes(), None)

    def _validate_file_version(self) -> None:
        """Raise `CannotResume` if another process has modified the file."""
        if self._file_version != (get_file_version(self._path) if self._path.exists() else None):
            raise CannotResume(
                f"{self._path} was changed during the run, which stopped to avoid overwriting "
                "the change; the same command resumes the run"
            )

    @property
    def is_rewrite_due(self) -> bool:
        """True if enough time has passed since the last sync to amortize `rewrite_entries`."""
        interval_seconds = max(
            _SYNC_INTERVAL_SECONDS, _REWRITE_INTERVAL_FACTOR * self._last_rewrite_seconds
        )
        return time.monotonic() - self._last_sync_time >= interval_seconds

    def rewrite_entries(self, entries: list[JournalEntry]) -> None:
        """Replace the file atomically with `entries`, unless it already has that content."""
        start_time = time.monotonic()
        self._validate_file_version()
        content = b"".join(
            [
                self._output_format.serialize_header(),
                *(self._output_format.serialize_record(entry.stored_record) for entry in entries),
            ]
        )
        if self._file_version is None or self._path.read_bytes() != content:
            state.write_file_atomically(self._path, [content])
        self._file_version = get_file_version(self._path)
        self._last_sync_time = time.monotonic()
        self._last_rewrite_seconds = self._last_sync_time - start_time

    def append_entry(self, entry: JournalEntry) -> None:
        """Append `entry`. Call `rewrite_entries` first, so that the last line is complete."""
        self._validate_file_version()
        with self._path.open("ab", buffering=0) as file:
            write_all(file, self._output_format.serialize_record(entry.stored_record))
            if time.monotonic() - self._last_sync_time > _SYNC_INTERVAL_SECONDS:
                os.fsync(file.fileno())
                self._last_sync_time = time.monotonic()
        self._file_version = get_file_version(self._path)

    def sync_file(self) -> None:
        with self._path.open("ab") as file:
            os.fsync(file.fileno())
