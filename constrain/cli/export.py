"""The `constrain export` subcommand."""

import argparse
from pathlib import Path
from typing import Any

from constrain.cli import output_arguments
from constrain.cli.arguments import EXIT_PARTIAL_FAILURE, EXIT_SUCCESS, print_to_stderr
from constrain.errors import InvalidOption
from constrain.extraction.review import exports, table
from constrain.extraction.review.reviewed_output import ReviewedOutput
from constrain.extraction.runs import state

_OUTPUT_SUFFIXES = (".xlsx", ".csv", ".parquet")


def add_subcommand(subparsers: Any) -> None:
    description = "write extracted records, with their corrections, as a table with typed columns"
    parser = subparsers.add_parser("export", help=description, description=description)
    output_arguments.add_arguments(parser)
    add_argument = parser.add_argument
    add_argument(
        "-o", "--output", type=Path, required=True, metavar="FILE", help=", ".join(_OUTPUT_SUFFIXES)
    )
    add_argument(
        "--explode", metavar="FIELD", help="write one row for each item of this list field"
    )
    add_argument(
        "--trail",
        action="store_true",
        help="add columns for each field's page, source text, doubt and correction",
    )
    parser.set_defaults(run=_run_export)


def _run_export(args: argparse.Namespace) -> int:
    suffix = args.output.suffix.lower()
    if suffix not in _OUTPUT_SUFFIXES:
        raise InvalidOption(f"--output {args.output} must end in {', '.join(_OUTPUT_SUFFIXES)}")
    reviewed_output = ReviewedOutput(output_arguments.resolve_review_files(args))
    reviewed_output.validate_external_corrections()
    records, warnings = reviewed_output.apply_corrections()
    view = reviewed_output.constraint.view if reviewed_output.constraint else None
    if suffix == ".xlsx" and args.explode is None:
        sheets = table.build_sheets(records, view, args.trail)
    else:
        sheets = {"records": table.build_columns(records, view, args.explode, args.trail)}
    if suffix == ".xlsx":
        content = exports.export_xlsx(sheets)
    else:
        content = (exports.export_csv if suffix == ".csv" else exports.export_parquet)(
            sheets["records"]
        )
    state.write_file_atomically(args.output, [content])
    for warning in warnings:
        print_to_stderr(f"constrain: {warning}")
    doubtful_count = sum(record["status"] == "doubtful" for record in records)
    print_to_stderr(
        f"{len(sheets['records'][0].cells)} rows in {args.output}; "
        f"{doubtful_count} records are doubtful"
    )
    return EXIT_PARTIAL_FAILURE if warnings else EXIT_SUCCESS
