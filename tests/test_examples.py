"""Tests that run the scripts in `examples/` and match their output."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES_DIRECTORY = Path(__file__).parent.parent / "examples"
EXPECTED_OUTPUT_PATTERNS = {
    "bnf_grammar.py": r"SELECT .+ FROM books WHERE year > \d{4};",
    "decorator.py": r"\d{4}-\d\d-\d\d",
    "typed_function.py": r"name=.+ population=\d+",
    "extraction.py": r"A-1 \w+ Order\(.+\nA-2 empty None None\nA-3 \w+ Order.+Mary Shelley",
    "llama_index_block.py": r"City\(name=.+\nFree again:",
    "llama_index_agent.py": r"(?s)gave 69104\n.*69,?104",
    "langchain_tools.py": r"in_stock\(.+\n(?s:.*)37",
    "openai_client.py": r"City\(name='Lisbon'.+\n\['\{.+\n(?s:.+)\nRefused: structured_outputs",
    "picture.py": r"Drawing\(colour='blue', shape='circle'\)",
    "retrieval.py": r"Opening\(place=.+ from: The swimming pool",
    "spark_pipeline.py": r"\|A-3\|(ok|doubtful)",
    "transformers_model.py": "Red|Yellow|Blue",
}


def run_python(*arguments):
    environment = os.environ | {"SPARK_LOCAL_IP": "127.0.0.1"}
    command = [sys.executable, *arguments]
    result = subprocess.run(
        command,
        cwd=EXAMPLES_DIRECTORY,
        env=environment,
        capture_output=True,
        text=True,
        check=False,
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.parametrize("name", sorted(path.name for path in EXAMPLES_DIRECTORY.glob("*.py")))
def test_example_prints_expected_output(name, repository, gguf_file, granite_file):
    if "spark" in name and not shutil.which("java") and not os.environ.get("CI"):
        pytest.skip("Spark needs Java 17")
    model_overrides = {
        "transformers_model.py": repository,
        "picture.py": "HuggingFaceTB/SmolVLM-256M-Instruct",
        "bnf_grammar.py": granite_file,
        "decorator.py": granite_file,
        "llama_index_agent.py": granite_file,
        "langchain_tools.py": granite_file,
        "openai_client.py": granite_file,
    }
    assert re.search(
        EXPECTED_OUTPUT_PATTERNS[name], run_python(name, model_overrides.get(name, gguf_file))
    )


def test_demo_command_extracts_all_orders(gguf_file):
    arguments = ["extract", "orders.jsonl", "--schema", "order.schema.json", "--model", gguf_file]
    command = [sys.executable, "-m", "constrain", *arguments, "--doubt-below", "0"]
    log = subprocess.check_output(
        command, cwd=EXAMPLES_DIRECTORY, stderr=subprocess.STDOUT, text=True
    )
    *records, summary = log.splitlines()
    assert [json.loads(record)["status"] for record in records] == ["ok"] * 3
    assert summary.startswith("3 rows: 3 ok")
