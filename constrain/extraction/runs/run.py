"""Orchestration of one extraction run over files or directories."""

import contextlib
import dataclasses
import itertools
import logging
import sys
import time
from collections import deque
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, Protocol, runtime_checkable

from tqdm import tqdm

from constrain import LLM, InvalidOption
from constrain.constraints.json_schema import JsonConstraint
from constrain.extraction.documents.tables import normalize_column_name
from constrain.extraction.pipeline import examples
from constrain.extraction.pipeline.extract import extract
from constrain.extraction.pipeline.records import create_error_record
from constrain.extraction.rows.columns import ColumnSelection, InputRow
from constrain.extraction.rows.sources import open_source
from constrain.extraction.runs import formats, labels, migration, review_feedback, state
from constrain.extraction.runs.journal import Journal, lock_output, write_all
from constrain.extraction.runs.plan import RunPlan
from constrain.extraction.runs.run_statistics import RunStatistics, Summary
from constrain.extraction.runs.settings import RunSettings

logger = logging.getLogger("constrain.runs")

_UNSUPPORTED_OUTPUT_SUFFIXES = (".xlsx", ".xls", ".parquet", ".tsv", ".gz")
_RETRY_INVARIANT_FINGERPRINTS = ("schema", "choice of columns")


@runtime_checkable
class Model(Protocol):
    """A model whose loading is deferred until the input and the output have been validated."""

    def compute_fingerprint(self) -> str: ...

    def load_model(self) -> LLM: ...


class _RowResult(NamedTuple):
    row_index: int
    row: InputRow
    record: dict[str, Any]


class FileRun:
    """One extraction run, which reads the input rows and writes or resumes the output."""

    def __init__(self, model: Model, constraint: JsonConstraint, settings: RunSettings) -> None:
        self._model = model
        self._constraint = constraint
        self._settings = settings
        self._statistics = RunStatistics()
        self._processed_row_count = 0
        self._confidence_threshold: review_feedback.ConfidenceThreshold | None = None
        self._start_time = time.perf_counter()
        path = settings.output_path
        self._is_resumable = path is not None and (path.is_file() or not path.exists())
        if settings.is_revision and (settings.overwrite or not self._is_resumable):
            raise InvalidOption(
                "--update and --retry-failed require -o FILE and cannot be used with --overwrite"
            )
        examples.validate_examples(constraint, settings.task_settings.examples)
        input_paths = {name: Path(name) for name in settings.input_names}
        is_read_twice = self._is_resumable or bool(settings.expected_files)
        self._source = open_source(input_paths, settings.reader_options, is_read_twice, path)
        # Every record already contains the id, so it is not a passthrough column.
        passthrough_columns = [
            name
            for name in settings.passthrough_columns
            if name != "id" or normalize_column_name(settings.id_column or name) != name
        ]
        self._columns = ColumnSelection(
            settings.reader_options.text_column,
            settings.id_column,
            tuple(passthrough_columns),
            settings.expected_column,
        )
        self._output_format = self._create_output_format()
        self._expected_values: dict[int, Any] = {}
        if settings.expected_files:
            rows = [row.copy_unloaded() for row in self._iterate_rows()]
            self._expected_values = labels.read_expected_values(
                settings.expected_files, constraint, rows
            )

    def _create_output_format(self) -> formats.OutputFormat:
        requested_format = self._settings.output_format
        suffix = self._settings.output_path.suffix.lower() if self._settings.output_path else ""
        if requested_format is None and suffix in _UNSUPPORTED_OUTPUT_SUFFIXES:
            raise InvalidOption(
                f"the output suffix {suffix} is not supported; write a .jsonl or .csv file "
                "and convert it with constrain export"
            )
        if (requested_format or suffix[1:]) != "csv":
            return formats.JsonLinesFormat()
        passthrough_columns = list(
            map(formats.escape_passthrough_name, self._columns.passthrough_columns)
        )
        return formats.CsvFormat(
            self._constraint.field_names,
            passthrough_columns,
            self._settings.task_settings.confidence,
        )

    def _iterate_rows(self) -> Iterator[InputRow]:
        return self._columns.read_rows(self._source)

    def process_rows(self) -> Summary:
        """Extract and write the pending rows, and return a summary of the entire output."""
        row_count = self._count_rows()
        path = self._settings.output_path
        if self._settings.task_settings.doubt_below is None:
            output_paths = [*filter(None, [path]), *self._settings.auxiliary_input_paths]
            self._confidence_threshold = review_feedback.calibrate_threshold(
                output_paths, self._constraint
            )
        if path is None or not self._is_resumable:
            self._extract_to_stream(path, row_count)
        else:
            auxiliary_paths = (
                input_path.resolve() for input_path in self._settings.auxiliary_input_paths
            )
            if self._source.contains_path(path.resolve()) or path.resolve() in auxiliary_paths:
                raise InvalidOption(f"{path} is one of this run's inputs; choose another output")
            path = path.resolve()
            path.parent.mkdir(parents=True, exist_ok=True)
            with lock_output(path):
                self._extract_to_file(path, row_count)
        summary = self._statistics.create_summary(
            self._processed_row_count, time.perf_counter() - self._start_time
        )
        return dataclasses.replace(
            summary, cut=self._confidence_threshold and self._confidence_threshold.report
        )

    def _count_rows(self) -> int | None:
        """Return the row count, or `max_row_count` if the input can be read only once."""
        limit = self._settings.max_row_count
        if not self._source.is_repeatable:
            return limit
        # Reading all rows now reports a malformed input before a long extraction starts.
        return sum(1 for _ in itertools.islice(self._iterate_rows(), limit))

    def _extract_to_stream(self, path: Path | None, row_count: int | None) -> None:
        records = self._extract_records(
            enumerate(itertools.islice(self._iterate_rows(), self._settings.max_row_count))
        )
        stream = path.open("wb", buffering=0) if path else contextlib.nullcontext(sys.stdout.buffer)
        with stream as file:
            write_all(file, self._output_format.serialize_header())
            for row_index, row, record in self._track_progress(records, row_count):
                write_all(
                    file,
                    self._output_format.serialize_record(
                        self._output_format.to_stored_record(record)
                    ),
                )
                self._add_to_statistics(row_index, row, record)

    def _add_to_statistics(self, row_index: int, row: InputRow, record: dict[str, Any]) -> None:
        self._statistics.add_record(
            record, self._expected_values.get(row_index, row.expected_value)
        )

    def _extract_to_file(self, path: Path, row_count: int | None) -> None:
        """Create or resume the output at `path`. The caller must hold its lock."""
        settings = self._settings
        is_csv = isinstance(self._output_format, formats.CsvFormat)
        fingerprints = settings.compute_fingerprints(
            self._constraint, self._source, self._columns, is_csv
        )
        is_new = settings.overwrite or not path.exists() or self._is_empty_output(path)
        if is_new and settings.retry_failed and not settings.update:
            raise InvalidOption(
                f"{settings.output_path} has no records to retry; run without --retry-failed"
            )
        previous_state = None if is_new else state.RunState.from_sidecar(path)
        if previous_state is not None:
            migration.migrate_directory_fingerprint(
                previous_state, self._source, settings.compute_input_fingerprint
            )
            previous_state.validate_fingerprints(
                path, self._select_required_fingerprints(fingerprints)
            )
        fingerprints["model"] = self._model.compute_fingerprint()
        if previous_state is not None:
            previous_state.validate_fingerprints(
                path, self._select_required_fingerprints(fingerprints)
            )

        # Load the model and validate the options before any file is modified.
        row_iterators: list[Iterator[tuple[int, InputRow]]] = []
        records = self._extract_records(itertools.chain.from_iterable(row_iterators))
        review_feedback.migrate_drafts(path, self._constraint)
        journal = Journal(path, self._output_format, self._constraint.view)
        if previous_state is not None and previous_state.format < state.STATE_FORMAT_VERSION:
            is_same_input = previous_state.made_from.get("input") == fingerprints["input"]
            rows = [row.copy_unloaded() for row in self._iterate_rows()]
            migration.OutputMigration(path, previous_state, journal).migrate_output(
                rows, self._columns.passthrough_columns, is_same_input
            )
        plan = RunPlan(journal, [] if is_new else journal.read_entries(), self._iterate_rows())
        journal.rewrite_entries(plan.entries)
        if previous_state is not None and settings.retry_failed:
            # Retain the original fingerprints, so that the original command can still resume.
            updated_fingerprints = {"input": fingerprints["input"]} if settings.update else {}
            fingerprints = previous_state.made_from | updated_fingerprints
        metadata = settings.create_run_metadata(self._constraint, self._columns, path)
        state.RunState(fingerprints, metadata).write_sidecar(path)

        if plan.entries_by_row_index and not settings.is_revision:
            logger.info("resuming after %d rows", len(plan.entries_by_row_index))
        row_iterators.append(self._iterate_pending_rows(plan))
        remaining_row_count = (
            None
            if row_count is None or settings.is_revision
            else max(row_count - len(plan.entries_by_row_index), 0)
        )
        self._write_records(self._track_progress(records, remaining_row_count), plan, journal)

    def _is_empty_output(self, path: Path) -> bool:
        """Return True if `path` contains at most the header.

        A full disk can stop a run after it writes the header and before it writes the state.
        """
        header = self._output_format.serialize_header()
        return path.stat().st_size <= len(header) and header.startswith(path.read_bytes())

    def _select_required_fingerprints(self, fingerprints: dict[str, str]) -> dict[str, str]:
        """Return the subset of `fingerprints` that must equal those of the previous run."""
        if self._settings.retry_failed:
            return {name: fingerprints[name] for name in _RETRY_INVARIANT_FINGERPRINTS}
        update = self._settings.update
        return {
            name: value for name, value in fingerprints.items() if name != "input" or not update
        }

    def _iterate_pending_rows(self, plan: RunPlan) -> Iterator[tuple[int, InputRow]]:
        """Yield the rows to process, and add the unchanged records to the statistics."""
        settings = self._settings
        include_pending = settings.update or not settings.retry_failed
        end_row_index = max(plan.entries_by_row_index, default=-1) + 1
        for row_index, row in enumerate(self._iterate_rows()):
            is_within_limit = settings.max_row_count is None or row_index < settings.max_row_count
            if is_within_limit and plan.should_process_row(
                row_index, include_pending, settings.retry_failed
            ):
                yield row_index, row
            elif row_index in plan.entries_by_row_index:
                self._add_to_statistics(row_index, row, plan.entries_by_row_index[row_index].record)
            elif not is_within_limit and row_index >= end_row_index:
                break
        for entry in plan.orphaned_entries:
            self._statistics.add_record(entry.record, None)

    def _write_records(
        self, records: Iterator[_RowResult], plan: RunPlan, journal: Journal
    ) -> None:
        """Store `records` in `journal`, by appending if possible and otherwise by rewriting."""
        end_row_index = max(plan.entries_by_row_index, default=-1) + 1
        # Inserting a record before existing entries requires a rewrite.
        can_append = not plan.orphaned_entries
        has_unsaved_entries = False
        try:
            for row_index, row, record in records:
                entry = plan.create_entry(row_index, row, record)
                self._add_to_statistics(row_index, row, entry.record)
                can_append = can_append and row_index >= end_row_index
                if can_append:
                    journal.append_entry(entry)
                    continue
                plan.entries_by_row_index[row_index] = entry
                has_unsaved_entries = not journal.is_rewrite_due
                if not has_unsaved_entries:
                    journal.rewrite_entries(plan.entries)
        finally:
            if has_unsaved_entries:
                journal.rewrite_entries(plan.entries)
        journal.sync_file()

    def _extract_records(self, rows: Iterable[tuple[int, InputRow]]) -> Iterator[_RowResult]:
        """Load the model immediately, and return an iterator that extracts `rows` lazily."""
        in_flight_rows: deque[tuple[int, InputRow]] = deque()

        def iterate_texts() -> Iterator[tuple[Any, str | None]]:
            for row_index, row in rows:
                row = row.load_text()
                in_flight_rows.append((row_index, row))
                yield row.id, None if row.error else row.text

        options = dict(self._settings.task_settings) | self._settings.sampling_options
        if self._confidence_threshold is not None:
            options["doubt_below"] = self._confidence_threshold.doubt_below
        # A later run calibrates its threshold on the confidences of the reviewed records.
        options["confidence"] |= self._is_resumable and not isinstance(
            self._output_format, formats.CsvFormat
        )
        records = extract(self._model.load_model(), self._constraint, iterate_texts(), **options)

        def iterate_results() -> Iterator[_RowResult]:
            for record in records:
                row_index, row = in_flight_rows.popleft()
                if self._settings.is_cancelled:
                    # Storing the cancellation error would make the next run skip this row.
                    return
                if row.error:
                    record = create_error_record(row.id, row.text, row.error)
                passthrough_cells = {
                    formats.escape_passthrough_name(name): cell
                    for name, cell in row.passthrough_cells.items()
                }
                yield _RowResult(row_index, row, record.to_dict() | passthrough_cells)

        return iterate_results()

    def _track_progress(
        self, records: Iterator[_RowResult], row_count: int | None
    ) -> Iterator[_RowResult]:
        """Yield `records` while updating the progress bar and the processed row count."""
        self._start_time = time.perf_counter()
        progress_bar = tqdm(
            total=row_count,
            unit="row",
            disable=not self._settings.enable_progress_bar,
            mininterval=0.5 if sys.stderr.isatty() else 30,
            maxinterval=60,
            smoothing=0.02,
            leave=False,
        )
        with progress_bar:
            for result in records:
                yield result
                self._processed_row_count += 1
                progress_bar.update()
