"""The `constrain generate` subcommand."""

import argparse
import sys
from typing import Any

from constrain.api import loading
from constrain.api.generation import stream
from constrain.cli import arguments
from constrain.cli.arguments import EXIT_PARTIAL_FAILURE, EXIT_SUCCESS
from constrain.errors import InvalidOption, OutOfTokens, SpoiledValue


def add_subcommand(subparsers: Any) -> None:
    description = "generate one constrained answer to a prompt"
    parser = subparsers.add_parser("generate", help=description, description=description)
    parser.add_argument("prompt", nargs="?", help="default: standard input")
    arguments.add_constraint_arguments(parser, parser.add_mutually_exclusive_group())
    parser.add_argument("--raw", action="store_true", help="do not use the chat template")
    parser.add_argument("--system", metavar="TEXT", help="a system prompt")
    parser.add_argument("--json", action="store_true", help="print the complete result as JSON")
    arguments.add_model_arguments(
        parser, default_max_tokens="the remaining context", default_temperature="0.8"
    )
    parser.set_defaults(run=_run_generate, file=None)


def _run_generate(args: argparse.Namespace) -> int:
    constraint = arguments.build_constraint(args)
    options = arguments.get_sampling_options(args)
    if args.raw and args.system:
        raise InvalidOption("--system requires the chat template and cannot be used with --raw")
    if args.system:
        options["system_prompt"] = args.system
    text = sys.stdin.read() if args.prompt in (None, "-") else args.prompt
    llm = loading.load(args.model, **arguments.get_load_options(args))
    prompt = text if args.raw else [{"role": "user", "content": text}]
    try:
        for chunk in stream(llm, constraint, prompt, **options):
            if not args.json:
                print(chunk.text, end="", flush=True)
    except (SpoiledValue, OutOfTokens) as error:
        if not args.json:
            print(flush=True)
        arguments.print_to_stderr(f"constrain: {error}")
        return EXIT_PARTIAL_FAILURE
    assert chunk.generation is not None
    print(chunk.generation.to_json() if args.json else "")
    for pointer, retained_probability in chunk.generation.overruled.items():
        location = pointer or "the answer"
        arguments.print_to_stderr(
            f"constrain: warning: {location} was overruled: "
            f"retained probability {retained_probability:.2g}"
        )
    return EXIT_PARTIAL_FAILURE if chunk.generation.closed else EXIT_SUCCESS
