"""The `constrain info` subcommand."""

import argparse
from typing import Any

from constrain.api import loading
from constrain.cli.arguments import EXIT_SUCCESS
from constrain.results import get_library_version


def add_subcommand(subparsers: Any) -> None:
    description = "show the devices, whether layers can be offloaded, and a model's metadata"
    parser = subparsers.add_parser("info", help=description, description=description)
    parser.add_argument("model", nargs="?", help="a GGUF file, a directory or org/repo[:QUANT]")
    parser.set_defaults(run=_run_info)


def _run_info(args: argparse.Namespace) -> int:
    properties = {"constrain": get_library_version(), **loading.get_build_info()}
    if args.model is not None:
        properties |= loading.model_metadata(args.model)
    for name, value in properties.items():
        escaped_value = value.replace("\n", "\\n")
        print(f"{name}: {escaped_value}")
    return EXIT_SUCCESS
