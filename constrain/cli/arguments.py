"""Argument definitions and parsers that several subcommands share."""

import argparse
import importlib.util
import json
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from constrain.api.loading import DEFAULT_MODEL
from constrain.constraints.base import Constraint
from constrain.constraints.json_schema import json_schema
from constrain.constraints.text import choice, grammar, regex
from constrain.errors import InvalidConstraint

EXIT_SUCCESS = 0
EXIT_PARTIAL_FAILURE = 1
EXIT_FATAL_ERROR = 2
GRAMMAR_SUFFIXES = (".gbnf", ".bnf", ".ebnf", ".lark")
SCHEMA_HELP = "a JSON Schema (a JSON or YAML file, or JSON text), or file.py:Class"


def print_to_stderr(message: str) -> None:
    print(message, file=sys.stderr)


def create_integer_parser(minimum: int) -> Callable[[str], int]:
    """Return an argparse `type` function for integers of at least `minimum`."""

    def parse_integer(text: str) -> int:
        if not text.isdecimal() or int(text) < minimum:
            raise argparse.ArgumentTypeError(f"{text!r} is not an integer of at least {minimum}")
        return int(text)

    return parse_integer


def _parse_setting(text: str) -> tuple[str, Any]:
    """Parse NAME=VALUE. VALUE is decoded as JSON if possible, and is otherwise a string."""
    name, separator, value = text.partition("=")
    if not separator:
        raise argparse.ArgumentTypeError(f"{text!r} does not have the format NAME=VALUE")
    if name == "revision":
        # A revision such as 1.0 must remain a string.
        return name, value
    try:
        return name, json.loads(value.lower() if value in ("True", "False") else value)
    except ValueError:
        return name, value


_SETTING_ARGUMENT_OPTIONS: dict[str, Any] = {
    "type": _parse_setting,
    "action": "append",
    "metavar": "NAME=VALUE",
}


def add_load_arguments(group: Any, default_model: str) -> None:
    add_argument = group.add_argument
    add_argument(
        "--model", help=f"a GGUF file, a directory or org/repo[:QUANT] (default: {default_model})"
    )
    add_argument(
        "--n-ctx",
        type=create_integer_parser(1),
        metavar="N",
        help="context size in tokens (default: up to 4096)",
    )
    add_argument(
        "--n-gpu-layers",
        type=int,
        metavar="N",
        help="layers to offload (default: all, if possible)",
    )
    add_argument(
        "--threads",
        type=create_integer_parser(1),
        metavar="N",
        help="CPU threads (default: one per core)",
    )
    add_argument(
        "--load",
        **_SETTING_ARGUMENT_OPTIONS,
        help="any other option of constrain.load; may be repeated",
    )


def add_model_arguments(
    parser: argparse.ArgumentParser,
    default_max_tokens: str,
    default_temperature: str,
    default_model: str = DEFAULT_MODEL,
) -> None:
    group = parser.add_argument_group("model")
    add_load_arguments(group, default_model)
    add_argument = group.add_argument
    add_argument(
        "--max-tokens",
        type=create_integer_parser(1),
        metavar="N",
        help=f"maximum number of generated tokens (default: {default_max_tokens})",
    )
    add_argument(
        "--temperature",
        type=float,
        metavar="T",
        help=f"sampling temperature; 0 is greedy (default: {default_temperature})",
    )
    add_argument(
        "--seed",
        type=create_integer_parser(0),
        metavar="N",
        help="random seed for reproducible sampling",
    )
    add_argument(
        "--option",
        **_SETTING_ARGUMENT_OPTIONS,
        help="any other option of constrain.generate; may be repeated",
    )


def _merge_options(settings: Any, **flags: Any) -> dict[str, Any]:
    """Merge the NAME=VALUE pairs in `settings` with the non-None `flags`, which take precedence."""
    return dict(settings or ()) | {
        name: value for name, value in flags.items() if value is not None
    }


def get_load_options(args: argparse.Namespace) -> dict[str, Any]:
    return _merge_options(
        args.load, n_ctx=args.n_ctx, n_gpu_layers=args.n_gpu_layers, n_threads=args.threads
    )


def get_sampling_options(args: argparse.Namespace) -> dict[str, Any]:
    return _merge_options(
        args.option, max_tokens=args.max_tokens, temperature=args.temperature, seed=args.seed
    )


def add_schema_arguments(parser: Any) -> None:
    add_argument = parser.add_argument
    add_argument(
        "--extra-keys", action="store_true", help="allow keys that the schema does not declare"
    )
    add_argument(
        "--after",
        metavar="MARKER",
        help="leave the output unconstrained up to MARKER, for a reasoning model",
    )


def build_schema_constraint(args: argparse.Namespace, schema_argument: str) -> Constraint:
    """Build the constraint for `schema_argument`: JSON text, a path, or "file.py:Class"."""
    schema: Any = (
        schema_argument if schema_argument.lstrip().startswith("{") else Path(schema_argument)
    )
    if match := re.fullmatch(r"(.+\.py)(?::(.*))?", schema_argument):
        schema = _import_schema_type(Path(match[1]), match[2])
    return json_schema(schema, extra_keys=args.extra_keys, after=args.after)


def add_constraint_arguments(parser: argparse.ArgumentParser, group: Any) -> None:
    group.add_argument("--schema", help=SCHEMA_HELP)
    group.add_argument("--regex", metavar="PATTERN", help="a Python regex for the entire output")
    group.add_argument("--grammar", metavar="FILE", help="a GBNF, BNF, EBNF or Lark grammar")
    group.add_argument(
        "--choice", metavar="TEXT", action="append", help="an allowed output; may be repeated"
    )
    add_schema_arguments(parser)


def build_constraint(args: argparse.Namespace) -> Constraint | None:
    """Build the constraint that `args` specifies, or return None if it specifies none."""
    is_grammar = args.file is not None and args.file.lower().endswith(GRAMMAR_SUFFIXES)
    if args.grammar or is_grammar:
        grammar_argument = args.grammar or args.file
        return grammar(
            grammar_argument if "::=" in grammar_argument else Path(grammar_argument),
            after=args.after,
        )
    if args.regex is not None:
        return regex(args.regex, after=args.after)
    if args.choice:
        return choice(args.choice, after=args.after)
    schema_argument = args.file if args.schema is None else args.schema
    return None if schema_argument is None else build_schema_constraint(args, schema_argument)


def _import_schema_type(path: Path, name: str | None) -> Any:
    """Import the Python file at `path` and return its attribute `name`.

    Raises `InvalidConstraint` if the import fails or the attribute does not exist.
    """
    if not path.is_file():
        raise InvalidConstraint(f"{path} does not exist")
    spec = importlib.util.spec_from_file_location(f"constrain_schema_{path.stem}", path)
    assert spec is not None and spec.loader is not None
    # Pydantic resolves forward references through sys.modules, and sibling imports need sys.path.
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.append(str(path.resolve().parent))
    try:
        spec.loader.exec_module(module)
    except Exception as error:
        raise InvalidConstraint(f"cannot import {path}: {type(error).__name__}: {error}") from error
    if not name or not hasattr(module, name):
        defined_names = [
            key
            for key, value in vars(module).items()
            if getattr(value, "__module__", "") == spec.name
        ]
        raise InvalidConstraint(
            f"pass the schema as {path}:NAME, where NAME is one of: {', '.join(defined_names)}"
        )
    return getattr(module, name)
