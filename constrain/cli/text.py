"""The `constrain text` subcommand."""

import argparse
import sys
from typing import Any

from constrain.cli.arguments import EXIT_PARTIAL_FAILURE, EXIT_SUCCESS, print_to_stderr
from constrain.extraction.documents.document_reader import read_document
from constrain.extraction.rows.reader_options import ReaderOptions


def add_subcommand(subparsers: Any) -> None:
    description = "print a document's text as extraction passes it to the model, without a model"
    parser = subparsers.add_parser("text", help=description, description=description)
    parser.add_argument("file", metavar="FILE")
    parser.add_argument("--encoding", metavar="NAME", help="as for constrain extract")
    parser.set_defaults(run=_run_text)


def _run_text(args: argparse.Namespace) -> int:
    document = read_document(args.file, encoding=ReaderOptions(encoding=args.encoding).encoding)
    sys.stdout.buffer.write(f"{document.strip()}\n".encode(errors="backslashreplace"))
    for skipped_part in document.unread:
        print_to_stderr(f"constrain: {skipped_part}")
    return EXIT_PARTIAL_FAILURE if document.unread else EXIT_SUCCESS
