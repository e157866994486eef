"""The entry point of the `constrain` command."""

import argparse
import io
import os
import sys
import traceback
import warnings
from collections.abc import Sequence
from typing import Any, NoReturn

from constrain.cli import check, generate, info, serve
from constrain.cli.arguments import EXIT_FATAL_ERROR, print_to_stderr
from constrain.errors import ConstrainError, MissingExtra, import_optional_module
from constrain.results import get_library_version

_EXIT_INTERRUPTED = 130


class _ArgumentParser(argparse.ArgumentParser):
    """An argument parser that reports a usage error on one line."""

    def error(self, message: str) -> NoReturn:
        self.exit(EXIT_FATAL_ERROR, f"{self.prog}: {message} (see --help)\n")


def _show_warning(message: Any, *_: Any, **__: Any) -> None:
    print_to_stderr(f"constrain: warning: {message}")


def _add_extraction_command(subparsers: Any, name: str) -> None:
    """Add the subcommand `name`, or a stub that reports the missing extra "extract"."""
    try:
        import_optional_module(f"constrain.cli.{name}", "extract").add_subcommand(subparsers)
    except MissingExtra as error:
        # With a NUL option prefix, the stub accepts all arguments as positional.
        parser = subparsers.add_parser(name, help="requires the extra 'extract'", prefix_chars="\0")
        parser.add_argument("arguments", nargs="*")
        parser.set_defaults(
            run=lambda _, reason=str(error): parser.exit(EXIT_FATAL_ERROR, f"constrain: {reason}\n")
        )


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command with `arguments` (default: `sys.argv[1:]`) and return its exit status."""
    parser = _ArgumentParser(
        prog="constrain",
        description="Constrain a local LLM's output to a JSON Schema, a regex or a BNF grammar.",
    )
    parser.add_argument("--version", action="version", version=get_library_version())
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for name in ("extract", "text", "review", "export"):
        _add_extraction_command(subparsers, name)
    for command in (generate, serve, check, info):
        command.add_subcommand(subparsers)
    args = parser.parse_args(arguments)
    for stream in (sys.stdin, sys.stdout, sys.stderr):
        # On Windows, pipes default to the system code page.
        if isinstance(stream, io.TextIOWrapper) and stream.encoding.lower() != "utf-8":
            stream.reconfigure(encoding="utf-8", errors=stream.errors)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            exit_status: int = args.run(args)
        sys.stdout.flush()
        return exit_status
    except KeyboardInterrupt:
        print_to_stderr("constrain: interrupted")
        return _EXIT_INTERRUPTED
    except BrokenPipeError:
        # A reader such as `head` closed the pipe. Redirect stdout so that the final flush succeeds.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except ConstrainError as error:
        print_to_stderr(f"constrain: {' '.join(str(error).splitlines())}")
    except OSError as error:
        print_to_stderr(
            f"constrain: {f'{error.filename}: ' if error.filename else ''}{error.strerror or error}"
        )
    except Exception:
        # An internal error. Python's default exit status, 1, would equal EXIT_PARTIAL_FAILURE.
        traceback.print_exc()
    return EXIT_FATAL_ERROR
