"""Fixtures that run the CLI on a scripted model, which copies each input text into its record."""

import io
import json
import sys

import pytest

from constrain import cli
from constrain.api import loading
from support.scripted_model import NAME_SCHEMA, create_echo_model

VALID_CSV = 'id,text\na,"Zoë, £5"\nb,"two ""q""\nlines; ok"\nc,\n'


@pytest.fixture
def model():
    return create_echo_model()


@pytest.fixture
def run_cli(tmp_path, monkeypatch, capsysbinary, model):
    """Return a function that runs the CLI in `tmp_path` and returns (status, stdout, stderr)."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(loading, "load", lambda name, **options: model)
    monkeypatch.setattr(
        loading, "model_file", lambda name: name if name.endswith(".gguf") else "m.gguf"
    )
    for name, content in {
        "m.gguf": "weights",
        "s.json": json.dumps(NAME_SCHEMA),
        "in.csv": VALID_CSV,
    }.items():
        (tmp_path / name).write_text(content, encoding="utf-8")

    def run_main(*arguments, stdin=b""):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BufferedReader(io.BytesIO(stdin))))
        try:
            exit_status = cli.main(arguments)
        except SystemExit as system_exit:
            exit_status = system_exit.code
        return exit_status, *(stream.decode() for stream in capsysbinary.readouterr())

    return run_main


@pytest.fixture
def run_extract(run_cli):
    """Return a function like `run_cli` for `constrain extract --schema s.json -q`."""
    return lambda *arguments, **options: run_cli(
        "extract", "--schema", "s.json", "-q", *arguments, **options
    )


def parse_json_lines(text):
    return list(map(json.loads, text.splitlines()))
