"""Row readers for JSON Lines, JSON arrays and Parquet."""

import contextlib
import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import IO, Any

import ijson

from constrain import InvalidInput
from constrain.errors import import_optional_module
from constrain.extraction.documents.tables import MalformedRow

_PARQUET_BATCH_SIZE = 256


def _convert_item_to_rows(item: Any, text_column: str, is_only_item: bool) -> list[dict[str, Any]]:
    if item is None or isinstance(item, str):
        return [{text_column: item}]
    if not isinstance(item, dict):
        reason = f"the row is a JSON {type(item).__name__}, not an object or a string"
        return [MalformedRow({}, reason, json.dumps(item, default=str, ensure_ascii=False))]
    return (is_only_item and _transpose_columns(item)) or [item]


def _transpose_columns(item: dict[str, Any]) -> list[dict[str, Any]] | None:
    """Return the rows of a column-oriented table (the pandas default), or None if not one."""
    columns = list(item.values())
    if not columns or not all(isinstance(column, dict | list) and column for column in columns):
        return None
    labels = [
        list(column) if isinstance(column, dict) else list(range(len(column))) for column in columns
    ]
    is_indexed = len(columns) > 1 or all(str(label).isdecimal() for label in labels[0])
    if not is_indexed or any(column_labels != labels[0] for column_labels in labels):
        return None
    return [{name: cells[label] for name, cells in item.items()} for label in labels[0]]


def read_json_lines(file: IO[str], text_column: str) -> Iterator[dict[str, Any]]:
    """Yield the rows of a JSON Lines `file`, with a `MalformedRow` for each invalid line."""
    # Only a single-line file can be a column-oriented table.
    leading_lines = list(itertools.islice(file, 2))
    is_only_item = not "".join(leading_lines[1:]).strip()
    for line_number, line in enumerate(itertools.chain(leading_lines, file), start=1):
        # Concatenated files retain their byte order marks and end-of-file characters.
        if line := line.lstrip("\ufeff").strip().strip("\x1a"):
            try:
                yield from _convert_item_to_rows(
                    json.loads(line, strict=False), text_column, is_only_item
                )
            except (ValueError, RecursionError) as error:
                reason = getattr(error, "msg", error)
                yield MalformedRow({}, f"line {line_number} is not valid JSON: {reason}", line)


def is_single_array(prefix: str) -> bool:
    """Return True if a file that starts with `prefix` is one array, not one array per line."""
    first_line, *remainder = prefix.strip().split("\n", 1)
    has_lines_of_arrays = first_line.rstrip().endswith("]") and "".join(
        remainder
    ).lstrip().startswith("[")
    return prefix.startswith("[") and not has_lines_of_arrays


def read_json(
    source_name: str, file: IO[str], text_column: str, is_array: bool
) -> Iterator[dict[str, Any]]:
    """Yield rows from the items of an array if `is_array`, or else from concatenated values."""
    utf8_stream = SimpleNamespace(read=lambda size: file.read(size).encode())
    item_count = 0
    try:
        for item in ijson.items(utf8_stream, "item" if is_array else "", multiple_values=True):
            item_count += 1
            yield from _convert_item_to_rows(
                item, text_column, is_only_item=not is_array and item_count == 1
            )
    except ijson.JSONError as error:
        reason = (
            error.args[0].decode(errors="replace")
            if isinstance(error.args[0], bytes)
            else str(error)
        )
        constant_match = re.search("NaN|Infinity", reason)
        reason = reason.splitlines()[0]
        if constant_match:
            reason += f" JSON has no {constant_match[0]}; write null, or save it as JSON Lines"
        raise InvalidInput(
            f"{source_name} is not valid JSON after row {item_count}: {reason}"
        ) from None


def read_parquet(source_name: str, file: IO[bytes]) -> Iterator[dict[str, Any]]:
    parquet = import_optional_module("pyarrow.parquet", "parquet")
    with _translate_parquet_errors(source_name):
        table = parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        for batch in table.iter_batches(_PARQUET_BATCH_SIZE):
            yield from _convert_batch_to_rows(batch)


def read_parquet_parts(directory: Path, part_paths: list[Path]) -> Iterator[dict[str, Any]]:
    """Yield the rows of a partitioned table. A subdirectory such as year=2026 adds a column."""
    dataset = import_optional_module("pyarrow.dataset", "parquet")
    with _translate_parquet_errors(str(directory)):
        table = dataset.dataset(
            list(map(str, part_paths)),
            format="parquet",
            partitioning="hive",
            partition_base_dir=str(directory),
        )
        for batch in table.to_batches(batch_size=_PARQUET_BATCH_SIZE, use_threads=False):
            yield from _convert_batch_to_rows(batch)


@contextlib.contextmanager
def _translate_parquet_errors(source_name: str) -> Iterator[None]:
    pyarrow = import_optional_module("pyarrow", "parquet")
    try:
        yield
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
        raise InvalidInput(f"{source_name} is not a readable Parquet table: {error}") from None


def _convert_batch_to_rows(batch: Any) -> list[dict[str, Any]]:
    columns = [_convert_column_to_cells(column) for column in batch.columns]
    return [dict(zip(batch.column_names, row, strict=True)) for row in zip(*columns, strict=True)]


def _convert_column_to_cells(column: Any) -> list[Any]:
    """Return the cells of an Arrow `column` as Python values.

    Arrow formats temporal values, because `datetime` supports neither nanoseconds nor years after
    9999.
    """
    pyarrow = import_optional_module("pyarrow", "parquet")
    arrow_types = pyarrow.types
    if any(
        is_type(column.type)
        for is_type in (arrow_types.is_timestamp, arrow_types.is_date, arrow_types.is_time)
    ):
        return [cell and _to_iso_format(cell) for cell in column.cast("string").to_pylist()]
    cells: list[Any] = column.to_pylist()
    return cells


def _to_iso_format(text: str) -> str:
    """Convert an Arrow date or time string to the format of `datetime.isoformat`."""
    text = re.sub(r"\.0+\b", "", text.replace(" ", "T"))
    text = re.sub(r"\.(\d{3})\b", r".\g<1>000", text)
    text = re.sub(r"\.(\d{6})000\b", r".\1", text)
    return re.sub(r"([+-]\d\d)(\d\d)$", r"\1:\2", text).replace("Z", "+00:00")
