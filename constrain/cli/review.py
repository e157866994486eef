"""The `constrain review` subcommand."""

import argparse
import contextlib
import threading
import webbrowser
from pathlib import Path
from typing import Any

from constrain.cli import output_arguments
from constrain.cli.arguments import EXIT_SUCCESS, print_to_stderr
from constrain.errors import InvalidOption, import_optional_module
from constrain.extraction.review import page
from constrain.extraction.review.review import ReviewService
from constrain.extraction.runs import corrections, state


def add_subcommand(subparsers: Any) -> None:
    description = "check and correct records in a browser, next to their source documents"
    parser = subparsers.add_parser("review", help=description, description=description)
    output_arguments.add_arguments(parser)
    add_argument = parser.add_argument
    add_argument("--port", type=int, help="default: the previous port, or any free port")
    add_argument(
        "--no-browser", action="store_true", help="print the URL without opening a browser"
    )
    add_argument(
        "-o",
        "--output",
        type=Path,
        metavar="FILE",
        help="write a standalone, read-only page instead of serving",
    )
    parser.set_defaults(run=_run_review)


def _run_review(args: argparse.Namespace) -> int:
    if not 0 <= (args.port or 0) < 65536:
        raise InvalidOption(f"--port must be from 0 to 65535, not {args.port}")
    review = ReviewService(output_arguments.resolve_review_files(args))
    if args.output is not None:
        state.write_file_atomically(args.output, [page.render_standalone_page(review).encode()])
        print_to_stderr(
            f"{review.list_records()['totalCount']} records in {args.output}; open it in a browser"
        )
        return EXIT_SUCCESS

    def open_page(url: str) -> None:
        print_to_stderr(f"Review at {url}")
        print_to_stderr(
            f"Corrections are saved to {corrections.get_corrections_path(args.records)}. "
            "Stop with Ctrl-C."
        )
        if not args.no_browser:
            # A terminal browser blocks until it is served, so it must run in another thread.
            threading.Thread(target=webbrowser.open, args=(url,), daemon=True).start()

    server = import_optional_module("constrain.extraction.review.server", "review")
    with contextlib.suppress(KeyboardInterrupt):
        server.serve_review(review, args.records, args.port, open_page)
    return EXIT_SUCCESS
