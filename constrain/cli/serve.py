"""The `constrain serve` subcommand."""

import argparse
import os
from typing import Any

from constrain.api import loading
from constrain.cli import arguments
from constrain.cli.arguments import create_integer_parser
from constrain.errors import import_optional_module

_API_KEY_VARIABLE = "CONSTRAIN_API_KEY"


def add_subcommand(subparsers: Any) -> None:
    description = "serve a model to OpenAI clients"
    parser = subparsers.add_parser("serve", help=description, description=description)
    add_argument = parser.add_argument
    add_argument(
        "--host",
        default="127.0.0.1",
        help="a non-loopback address requires an API key (default: %(default)s)",
    )
    add_argument(
        "--port",
        type=create_integer_parser(0),
        default=8000,
        help="0 selects a free port (default: %(default)s)",
    )
    add_argument(
        "--api-key", metavar="KEY", help=f"default: ${_API_KEY_VARIABLE}, which ps does not show"
    )
    add_argument(
        "--max-queue",
        type=create_integer_parser(1),
        default=256,
        metavar="N",
        help="maximum number of running and queued outputs (default: %(default)s)",
    )
    add_argument(
        "--batch-size",
        type=create_integer_parser(1),
        metavar="N",
        help="outputs decoded concurrently (default: 16)",
    )
    add_argument(
        "--max-body-mb",
        type=create_integer_parser(1),
        default=4,
        metavar="N",
        help="maximum size of a request body, in MiB (default: %(default)s)",
    )
    arguments.add_load_arguments(parser.add_argument_group("model"), loading.DEFAULT_MODEL)
    parser.set_defaults(run=_run_serve)


def _run_serve(args: argparse.Namespace) -> int:
    server = import_optional_module("constrain_server", "server")
    environment_api_key = os.environ.get(_API_KEY_VARIABLE) or None
    settings = server.Settings(
        host=args.host,
        port=args.port,
        api_key=environment_api_key if args.api_key is None else args.api_key,
        max_queue=args.max_queue,
        batch_size=args.batch_size,
        max_body_bytes=args.max_body_mb << 20,
    )
    model_name = args.model or loading.DEFAULT_MODEL
    llm = loading.load(model_name, **arguments.get_load_options(args))
    # Do not expose the server's directory structure to clients.
    served_model_name = (
        os.path.basename(os.path.abspath(model_name)) if os.path.exists(model_name) else model_name
    )
    server.serve(llm, served_model_name, settings)
    return arguments.EXIT_SUCCESS
