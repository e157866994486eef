"""Readers for an existing, possibly edited output, and for the schema and inputs of its run."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from constrain import InvalidConstraint, InvalidInput, json_schema
from constrain.constraints.json_schema import JsonConstraint
from constrain.extraction.documents.tables import MalformedRow
from constrain.extraction.pipeline.extract import to_json_constraint
from constrain.extraction.rows.columns import ColumnSelection, InputRow
from constrain.extraction.rows.reader_options import ReaderOptions
from constrain.extraction.rows.sources import FileSource, open_source
from constrain.extraction.runs import cell_parser, digests, formats, migration, state
from constrain.extraction.runs.record_matching import RecordIdentity, match_rows_to_records


def _read_state(output_path: Path) -> state.RunState | None:
    return (
        state.RunState.from_sidecar(output_path)
        if state.get_sidecar_path(output_path, "state").exists()
        else None
    )


def read_run_metadata(output_path: Path) -> dict[str, Any]:
    """Return the run's input paths and schema, or an empty dict if the state file is missing."""
    run_state = _read_state(output_path)
    return {} if run_state is None else migration.migrate_run_metadata(run_state)


def read_stored_constraint(output_path: Path) -> JsonConstraint | None:
    """Return the constraint for the schema in the state file, or None if there is none."""
    metadata = read_run_metadata(output_path)
    if "schema" not in metadata:
        return None
    try:
        return to_json_constraint(json_schema(metadata["schema"]))
    except InvalidConstraint as error:
        raise InvalidInput(
            f"the schema of {output_path} references other files ({error}); pass --schema"
        ) from None


def resolve_input_paths(output_path: Path) -> dict[str, Path]:
    """Return the current path of each input, by the name that was passed to the run.

    The path relative to the output takes precedence, because both may have been moved together.
    """
    paths = {}
    for stored_input in read_run_metadata(output_path).get("inputs", ()):
        relocated_path = output_path.resolve().parent / stored_input["from_output"]
        paths[stored_input["name"]] = (
            relocated_path if relocated_path.exists() else Path(stored_input["path"])
        )
    return paths


def find_input_rows(
    output_path: Path,
    records: Sequence[dict[str, Any]],
    input_names: Sequence[str] = (),
    text_column: str | None = None,
    id_column: str | None = None,
) -> list[InputRow | None]:
    """Return the input row for each of `records`, or None where no row matches.

    A row may have changed since the run. `input_names`, `text_column` and `id_column` override
    the values in the state file.
    """
    metadata = read_run_metadata(output_path)
    paths = {name: Path(name) for name in input_names}
    paths = paths or {
        name: path for name, path in resolve_input_paths(output_path).items() if path.exists()
    }
    if not paths:
        return [None] * len(records)
    reader_options = ReaderOptions(
        **metadata.get("reading", {}) | ({"column": text_column} if text_column else {})
    )
    columns = ColumnSelection(reader_options.text_column, id_column or metadata.get("id_column"))
    rows = []
    identities = []
    for row in columns.read_rows(open_source(paths, reader_options, output_path=output_path)):
        identities.append(RecordIdentity.from_row(row))
        rows.append(row.copy_unloaded())
    record_index_by_row = match_rows_to_records(
        identities, list(map(RecordIdentity.from_record, records))
    )
    rows_by_record_index = {
        record_index: rows[row_index] for row_index, record_index in record_index_by_row.items()
    }
    return [rows_by_record_index.get(index) for index in range(len(records))]


def _reject_truncated_csv(path: Path) -> None:
    """Raise `InvalidInput` if `path` is a CSV file whose unterminated last line has no digest."""
    data = path.read_bytes() if path.suffix.lower() == ".csv" else b""
    last_line = data.rpartition(b"\n")[2].decode(errors="ignore").strip("\0\r")
    if last_line and not digests.DIGEST_PATTERN.search(last_line):
        raise InvalidInput(f"{path} ends in the middle of a record; run constrain extract again")


def read_records(path: Path, constraint: JsonConstraint | None) -> Iterator[dict[str, Any]]:
    """Yield the records of a JSON Lines, CSV or xlsx output, migrated to the current format."""
    source = FileSource(str(path), ReaderOptions(column="value"))
    run_state = _read_state(path)
    if source.is_table and run_state is not None and run_state.format == state.STATE_FORMAT_VERSION:
        _reject_truncated_csv(path)
    for row_number, row in enumerate(source.iter_rows(), start=1):
        location = f"{path}, row {row_number}"
        if isinstance(row, MalformedRow):
            raise InvalidInput(f"{location}: {row.reason}")
        if run_state is not None and run_state.format < state.STATE_FORMAT_VERSION:
            row = migration.rename_conflicting_columns(
                row, run_state, run_state.about.get("keep", ())
            )
        if source.is_table:
            row = cell_parser.parse_record_cells(
                row, constraint.view if constraint else None, location
            )
        if "value" not in row:
            raise InvalidInput(
                f"{location} has no 'value' key; pass an output of constrain extract"
            )
        yield migration.migrate_record_status(formats.normalize_status({"id": row_number} | row))
