"""Execution of `constrain extract`: calls `extract_file` and prints the summary."""

import argparse
import contextlib
import io
import logging
import os
import re
import stat
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from constrain.api import loading
from constrain.backends.protocols import LLM
from constrain.cli import arguments, field_lists
from constrain.cli.arguments import print_to_stderr
from constrain.constraints.json_schema import JsonConstraint, json_schema
from constrain.errors import BackEndFailed, InvalidOption, import_optional_module
from constrain.extraction.pipeline.extract import to_json_constraint
from constrain.extraction.pipeline.options import TASK_OPTION_FIELDS
from constrain.extraction.rows.reader_options import ReaderOptions
from constrain.extraction.rows.sources import FileSource
from constrain.extraction.runs import file_extraction
from constrain.extraction.runs.run import logger

_MODEL_SPECIFIC_OPTIONS = {"backend", "revision", "filename", "lora_path"}


class _LazyModel:
    """The `Model` implementation that loads the model specified on the command line."""

    def __init__(self, args: argparse.Namespace) -> None:
        self._options = arguments.get_load_options(args)
        self._name = args.model
        # Without --model, a model-specific option refers to the default model of `load`.
        if self._name is None and not self._options.keys() & _MODEL_SPECIFIC_OPTIONS:
            self._name = loading.EXTRACTION_MODEL

    def compute_fingerprint(self) -> str:
        options = self._options
        if options.get("backend") == "transformers":
            return file_extraction.compute_weights_fingerprint(self._name, options.get("revision"))
        file_options = {name: options[name] for name in ("revision", "filename") if name in options}
        return file_extraction.compute_gguf_fingerprint(
            loading.model_file(self._name, **file_options), options
        )

    def load_model(self) -> LLM:
        llm: LLM = loading.load(self._name, **self._options)
        return llm


def _create_client(args: argparse.Namespace) -> LLM:
    for name in arguments.get_load_options(args):
        raise InvalidOption(
            f"the load option {name} applies to local models and cannot be used with --server"
        )
    api_key = os.environ.get("OPENAI_API_KEY") or "none"
    client: LLM = import_optional_module("openai", "openai").OpenAI(
        base_url=args.server, api_key=api_key
    )
    return client


def _is_server_error(error: BaseException) -> bool:
    return "openai" in sys.modules and isinstance(error, sys.modules["openai"].APIError)


def _resolve_instructions(argument: str | None) -> str | None:
    """Return the content of the file that `argument` names, or else `argument` itself."""
    if argument is None or not (
        os.path.isfile(argument) or re.fullmatch(r"\S+\.(txt|md)", argument)
    ):
        return argument
    (row,) = FileSource(argument, ReaderOptions(format="text")).iter_rows()
    return str(row["text"]).strip()


def _can_interleave_with_stderr(output: TextIO) -> bool:
    """Return True if stderr could interleave with `output` in a terminal, a pipe or a log file."""
    try:
        file_status = os.fstat(output.fileno())
        return not stat.S_ISREG(file_status.st_mode) or os.path.samestat(file_status, os.fstat(2))
    except io.UnsupportedOperation:
        # The stream has no file descriptor, as in a notebook.
        return True


def _build_constraint(args: argparse.Namespace) -> JsonConstraint:
    if args.fields is None:
        return to_json_constraint(arguments.build_schema_constraint(args, args.schema))
    schema = field_lists.parse_field_list(args.fields)
    return to_json_constraint(json_schema(schema, extra_keys=args.extra_keys, after=args.after))


def _validate_output_path(args: argparse.Namespace, output: Path) -> None:
    """Raise `InvalidOption` if `output` is the instructions, model or schema file."""
    schema_file = re.sub(r"(?<=\.py):.*", "", args.schema or "")
    for name in filter(None, (args.instructions, args.model, schema_file)):
        if os.path.isfile(name) and Path(name).resolve() == output.resolve():
            raise InvalidOption(f"{output} is one of this run's inputs; choose another output")


@contextlib.contextmanager
def _log_to_stderr() -> Iterator[None]:
    """Print the run's INFO log messages to stderr while the context is active."""
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(logging.Formatter("constrain: %(message)s"))
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(logging.NOTSET)


def run_extraction(args: argparse.Namespace) -> int:
    constraint = _build_constraint(args)
    output = None if args.output in (None, "-") else Path(args.output)
    if output is not None:
        _validate_output_path(args, output)
    options: dict[str, Any] = {name: getattr(args, name) for name in TASK_OPTION_FIELDS}
    options |= {
        "instructions": _resolve_instructions(args.instructions)
    } | arguments.get_sampling_options(args)
    if args.server is not None and args.model is not None:
        options["model"] = args.model
    passthrough_columns = dict.fromkeys(
        name.strip() for name_list in args.keep for name in name_list.split(",")
    )
    try:
        with _log_to_stderr():
            summary = file_extraction.extract_file(
                _LazyModel(args) if args.server is None else _create_client(args),
                constraint,
                args.input,
                output,
                update=args.update,
                retry_failed=args.retry_failed,
                overwrite=args.overwrite,
                limit=args.limit,
                column=args.column,
                id_column=args.id_column,
                keep=list(passthrough_columns),
                expected=args.expected,
                format=args.format,
                encoding=args.encoding,
                delimiter=args.delimiter,
                quotes=not args.no_quotes,
                sheet=args.sheet,
                output_format=args.output_format,
                progress=not args.quiet
                and (output is not None or not _can_interleave_with_stderr(sys.stdout)),
                **options,
            )
    except BaseException as error:
        can_resume = isinstance(
            error, KeyboardInterrupt | OSError | BackEndFailed
        ) or _is_server_error(error)
        if can_resume and output is not None and output.is_file() and not args.overwrite:
            print_to_stderr("constrain: stopped; the same command resumes")
        if _is_server_error(error):
            raise BackEndFailed(f"the server failed: {error}") from error
        raise
    if args.update or args.retry_failed:
        print_to_stderr(f"constrain: ran {summary.ran} rows")
    print_to_stderr(
        f"{summary} ({summary.seconds:.1f} s, {summary.ran / summary.seconds:.2f} rows a second)"
    )
    for line in filter(None, [summary.cut, *summary.accuracy]):
        print_to_stderr(line)
    return arguments.EXIT_SUCCESS if summary.ok == summary.rows else arguments.EXIT_PARTIAL_FAILURE
