"""Argument definitions of the `constrain extract` subcommand."""

import argparse
from typing import Any, get_args

from constrain.api.loading import EXTRACTION_MODEL
from constrain.cli import arguments, extract_run
from constrain.cli.arguments import create_integer_parser
from constrain.extraction.pipeline.dates import DateOrder
from constrain.extraction.pipeline.options import TASK_OPTION_FIELDS
from constrain.extraction.rows.reader_options import INPUT_FORMATS

_EPILOG = """\
Writes one record per input row, in order: id, status (ok, doubtful, empty or error), value, error.
With -o, rerunning the same command resumes an interrupted run.
Exit status: 0 if every row is ok, 1 if some rows are not, 2 on a fatal error.

example:
  constrain extract in.csv --column text --schema invoice.json --limit 20
  constrain extract invoices/ --fields supplier,date:date,total:number -o out.jsonl
"""


def add_subcommand(subparsers: Any) -> None:
    description = "extract a record that matches a schema from each input text"
    parser = subparsers.add_parser(
        "extract",
        help=description,
        description=description,
        epilog=_EPILOG,
        usage="%(prog)s INPUT... (--schema SCHEMA | --fields FIELDS) [options]",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add_argument = parser.add_argument_group("input").add_argument
    input_help = (
        "a table (CSV, TSV, JSON Lines, JSON, xlsx, Parquet), a document (PDF, image, office "
        "file, HTML, mail, text), a directory of documents, or - for stdin"
    )
    add_argument("input", nargs="+", metavar="INPUT", help=input_help)
    add_argument(
        "--column", metavar="NAME", help="the column that contains the text (default: text)"
    )
    add_argument(
        "--id-column",
        metavar="NAME",
        help="default: the column id if it exists, otherwise the row number",
    )
    add_argument(
        "--limit", type=create_integer_parser(0), metavar="N", help="stop after the first N rows"
    )
    add_argument(
        "--format", choices=INPUT_FORMATS, help="default: detected; 'lines' is one text per line"
    )
    add_argument(
        "--encoding", metavar="NAME", help="default: UTF-8, UTF-16 or Windows-1252, detected"
    )
    add_argument(
        "--delimiter", type=_parse_delimiter, metavar="CHAR", help="default: , ; | or tab, detected"
    )
    add_argument(
        "--no-quotes", action="store_true", help="treat quotes in CSV or TSV as literal text"
    )
    add_argument("--sheet", metavar="NAME", help="the sheet of an xlsx file")
    task_group = parser.add_argument_group("task")
    add_argument = task_group.add_argument
    schema_group = task_group.add_mutually_exclusive_group(required=True)
    schema_group.add_argument("--schema", help=arguments.SCHEMA_HELP)
    schema_group.add_argument(
        "--fields",
        help='such as supplier,total:number "with tax",state:paid|due,items[what,price:number]',
    )
    add_argument(
        "--instructions",
        metavar="TEXT",
        help="text to add to the prompt, or a file that contains it",
    )
    add_argument(
        "--examples",
        action="append",
        default=[],
        metavar="FILE",
        help="a reviewed output, or a table of texts and their expected 'value'; may be repeated",
    )
    for name, help_text in (
        ("chunk_tokens", "maximum tokens per chunk; a longer text is split"),
        ("passes", "extraction passes per text, with successively smaller chunks"),
    ):
        add_argument(
            f"--{name.replace('_', '-')}",
            type=create_integer_parser(1),
            default=TASK_OPTION_FIELDS[name].default,
            metavar="N",
            help=f"{help_text} (default: %(default)s)",
        )
    add_argument(
        "--date-order",
        choices=get_args(DateOrder),
        type=str.upper,
        help="component order of a date such as 03/04/2021, unless its text disambiguates it",
    )
    add_argument(
        "--retries",
        type=create_integer_parser(0),
        default=TASK_OPTION_FIELDS["retries"].default,
        metavar="N",
        help="retries for a value that ran out of tokens or was rejected (default: %(default)s)",
    )
    add_argument(
        "--batch-size",
        type=create_integer_parser(1),
        default=TASK_OPTION_FIELDS["batch_size"].default,
        metavar="N",
        help="rows decoded concurrently (default: %(default)s)",
    )
    arguments.add_schema_arguments(task_group)
    add_argument = parser.add_argument_group("output").add_argument
    add_argument("-o", "--output", metavar="FILE", help="default: standard output")
    add_argument(
        "--output-format",
        choices=("jsonl", "csv"),
        help="default: csv for a .csv file, otherwise jsonl",
    )
    add_argument(
        "--keep",
        action="extend",
        nargs="+",
        default=[],
        metavar="NAME",
        help="input columns to copy",
    )
    add_argument("--confidence", action="store_true", help="add each field's probability")
    add_argument(
        "--doubt-below",
        type=float,
        metavar="P",
        help="flag values whose confidence is below P (default: 0.75, or calibrated on reviews)",
    )
    add_argument(
        "--expected",
        action="append",
        default=[],
        metavar="COLUMN",
        help="compare with this column's JSON, or with a reviewed output; may be repeated",
    )
    add_argument(
        "--update", action="store_true", help="process only the rows that are new or have changed"
    )
    add_argument(
        "--retry-failed", action="store_true", help="process only the rows that are not ok"
    )
    add_argument("--overwrite", action="store_true", help="restart the run, replacing the output")
    add_argument("-q", "--quiet", action="store_true", help="disable the progress bar")
    arguments.add_model_arguments(
        parser,
        default_max_tokens="about 512, increased on retry",
        default_temperature="0",
        default_model=EXTRACTION_MODEL,
    )
    parser.add_argument(
        "--server",
        metavar="URL",
        help="use a server, such as http://localhost:8000/v1; its key is read from OPENAI_API_KEY",
    )
    parser.set_defaults(run=extract_run.run_extraction)


def _parse_delimiter(text: str) -> str:
    if len(delimiter := {"tab": "\t", "\\t": "\t"}.get(text, text)) != 1 or delimiter in '"\r\n':
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a valid delimiter; pass one character or 'tab'"
        )
    return delimiter
