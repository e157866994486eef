"""Arguments shared by `review` and `export`, which read an output of `extract`."""

import argparse
from pathlib import Path

from constrain.cli import arguments
from constrain.errors import InvalidOption
from constrain.extraction.pipeline.extract import to_json_constraint
from constrain.extraction.review.reviewed_output import ReviewInputs
from constrain.extraction.runs import corrections, stored_output


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_argument = parser.add_argument
    add_argument(
        "records", type=Path, metavar="RECORDS", help="an output file of constrain extract"
    )
    add_argument(
        "--corrections",
        type=Path,
        action="append",
        default=[],
        metavar="FILE",
        help="corrections in addition to those that review saved for RECORDS; may be repeated",
    )
    add_argument("--schema", help="default: the schema in the run's state file")
    add_argument("--overwrite", action="store_true", help="replace the output if it exists")
    add_argument(
        "--input", nargs="+", default=[], help="the paths of the inputs, if they have moved"
    )
    add_argument("--column", metavar="NAME", help="with --input, the text column")
    add_argument("--id-column", metavar="NAME", help="with --input, the id column")
    parser.set_defaults(extra_keys=False, after=None)


def resolve_review_files(args: argparse.Namespace) -> ReviewInputs:
    """Return the `ReviewInputs` for `args`.

    Raises `InvalidOption` if `args.output` is an input file, or exists without `--overwrite`.
    """
    if args.output is not None:
        input_paths = [
            args.records,
            *corrections.list_correction_paths(args.records, args.corrections),
        ]
        input_paths += [
            *stored_output.resolve_input_paths(args.records).values(),
            *map(Path, args.input),
        ]
        if args.output.resolve() in [path.resolve() for path in input_paths]:
            raise InvalidOption(f"{args.output} is one of the inputs; choose another output")
        if args.output.exists() and not args.overwrite:
            raise InvalidOption(f"{args.output} exists; pass --overwrite to replace it")
    schema = (
        to_json_constraint(arguments.build_schema_constraint(args, args.schema))
        if args.schema
        else None
    )
    return ReviewInputs(
        args.records, schema, args.corrections, args.input, args.column, args.id_column
    )
