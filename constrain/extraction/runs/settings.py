"""The settings of a file run, and the fingerprints that determine whether it can resume."""

import dataclasses
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from constrain import InvalidOption
from constrain.compiler.json_schema.view import find_reachable_views
from constrain.constraints.json_schema import JsonConstraint
from constrain.extraction.pipeline.options import ExtractionSettings
from constrain.extraction.rows.columns import ColumnSelection
from constrain.extraction.rows.reader_options import ReaderOptions
from constrain.extraction.rows.sources import InputSource
from constrain.extraction.runs.digests import hash_json

_UNFINGERPRINTED_OPTIONS = ("max_tokens", "cancel", "tokenizer", "draft")


@dataclass(frozen=True, kw_only=True)
class RunSettings:
    input_names: tuple[str, ...]
    output_path: Path | None
    """None for standard output."""
    reader_options: ReaderOptions
    id_column: str | None
    passthrough_columns: tuple[str, ...]
    expected_sources: tuple[str, ...]
    """The name of an input column with expected values, or the paths of files that contain them."""
    max_row_count: int | None
    output_format: str | None
    overwrite: bool
    update: bool
    retry_failed: bool
    enable_progress_bar: bool
    task_settings: ExtractionSettings
    sampling_options: dict[str, Any]
    auxiliary_input_paths: tuple[Path, ...] = ()
    """Files that the output must not replace."""

    def __post_init__(self) -> None:
        if self.output_format not in (None, "jsonl", "csv"):
            raise InvalidOption(
                f"output_format must be 'jsonl' or 'csv', not {self.output_format!r}"
            )
        if not self.input_names or ("-" in self.input_names and len(self.input_names) > 1):
            raise InvalidOption(
                f"input must be one or more paths, or only '-' for standard input, "
                f"not {list(self.input_names)!r}"
            )
        if self.max_row_count is not None and self.max_row_count < 0:
            raise InvalidOption(f"limit must be 0 or more, not {self.max_row_count}")

    @property
    def is_revision(self) -> bool:
        """True if the run may replace existing records."""
        return self.update or self.retry_failed

    @property
    def is_cancelled(self) -> bool:
        cancel_event = self.sampling_options.get("cancel")
        return cancel_event is not None and bool(cancel_event.is_set())

    @property
    def expected_files(self) -> list[Path]:
        return [Path(name) for name in self.expected_sources if is_data_file_name(name)]

    @property
    def expected_column(self) -> str | None:
        return next((name for name in self.expected_sources if not is_data_file_name(name)), None)

    def compute_input_fingerprint(self, content_fingerprint: str) -> str:
        options = self.reader_options
        parsing_options = [options.format, options.encoding, options.delimiter, not options.quotes]
        return hash_json([content_fingerprint, *parsing_options, options.sheet])

    def compute_fingerprints(
        self,
        constraint: JsonConstraint,
        source: InputSource,
        columns: ColumnSelection,
        is_csv: bool,
    ) -> dict[str, str]:
        """Return the fingerprint of each group of settings, by group name.

        Only user-specified settings are hashed. Derived values, such as the rendered prompt, are
        excluded so that a run can resume after a library upgrade.
        """
        prompt_settings = [self.task_settings.instructions, self.task_settings.examples]
        if self.task_settings.date_order is not None:
            prompt_settings.append(self.task_settings.date_order)
        if self.task_settings.passes > 1:
            prompt_settings.append(self.task_settings.passes)
        sampling_options = sorted(
            option
            for option in self.sampling_options.items()
            if option[0] not in _UNFINGERPRINTED_OPTIONS
        )
        column_settings = [
            columns.text_column,
            columns.id_column,
            columns.passthrough_columns,
            self.task_settings.confidence,
            is_csv,
        ]
        schema = [constraint.schema_identity, constraint.layout.extra_keys, constraint.after]
        return {
            "input": self.compute_input_fingerprint(source.compute_fingerprint()),
            "schema": hash_json(schema),
            "prompt": hash_json(prompt_settings),
            "sampling": hash_json(sampling_options),
            "choice of columns": hash_json(column_settings),
        }

    def create_run_metadata(
        self, constraint: JsonConstraint, columns: ColumnSelection, output_path: Path
    ) -> dict[str, Any]:
        """Return the `about` object of the state file, which review and export read."""
        paths = {name: Path(name).resolve() for name in self.input_names if name != "-"}
        inputs = [
            {
                "name": name,
                "path": str(path),
                "from_output": os.path.relpath(path, output_path.parent),
            }
            for name, path in paths.items()
            if path.is_file() or path.is_dir()
        ]
        return {
            "inputs": inputs,
            "reading": dataclasses.asdict(self.reader_options),
            "id_column": columns.id_column,
            "keep": columns.passthrough_columns,
            "schema": _build_validation_schema(constraint),
        }


def _build_validation_schema(constraint: JsonConstraint) -> Any:
    """Return the JSON Schema of `constraint`, relaxed to match Pydantic's validation.

    Pydantic accepts a time without a UTC offset, although the schema that it generates does not.
    """
    if constraint.value_type is Any:
        return constraint.schema
    replacements = {}
    for view in find_reachable_views(constraint.view):
        if (format_name := view.keywords.get("format")) in ("time", "date-time"):
            alternatives = [
                {"type": "string", "format": name} for name in (format_name, f"{format_name}-local")
            ]
            other_keywords = {
                key: value for key, value in view.keywords.items() if key not in ("type", "format")
            }
            replacements[view.pointer] = other_keywords | {"anyOf": alternatives}
    return constraint.replace_subschemas(replacements).schema if replacements else constraint.schema


def is_data_file_name(name: str) -> bool:
    return Path(name).suffix.lower() in (".jsonl", ".json", ".csv", ".xlsx")
