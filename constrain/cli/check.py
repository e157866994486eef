"""The `constrain check` subcommand."""

import argparse
from typing import Any

from constrain.cli import arguments
from constrain.cli.arguments import EXIT_SUCCESS


def add_subcommand(subparsers: Any) -> None:
    description = "validate a constraint and report how each part is enforced, without a model"
    parser = subparsers.add_parser("check", help=description, description=description)
    group = parser.add_mutually_exclusive_group(required=True)
    file_help = (
        f"{arguments.SCHEMA_HELP}; or a grammar ending in {', '.join(arguments.GRAMMAR_SUFFIXES)}"
    )
    group.add_argument("file", nargs="?", metavar="SCHEMA", help=file_help)
    arguments.add_constraint_arguments(parser, group)
    parser.set_defaults(run=_run_check)


def _run_check(args: argparse.Namespace) -> int:
    constraint = arguments.build_constraint(args)
    assert constraint is not None
    print(str(constraint.explain()) or "any JSON value is valid")
    return EXIT_SUCCESS
