"""Tests that the snippets, commands and links in the documentation work."""

import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import constrain
from constrain import cli
from constrain.api import loading

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]


def find_code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def find_commands(page):
    """Return the arguments of each `constrain` command in the shell blocks of `page`."""
    lines = "".join(find_code_blocks(page, "sh")).splitlines()
    return [shlex.split(line)[1:] for line in lines if line.startswith("constrain ")]


def parametrize_pages(predicate):
    return pytest.mark.parametrize(
        "page", list(filter(predicate, PAGES)), ids=lambda page: page.name
    )


@pytest.fixture
def small_default_model(monkeypatch, gguf_file):
    for module in (constrain, loading):
        monkeypatch.setattr(module, "DEFAULT_MODEL", gguf_file)
        monkeypatch.setattr(module, "EXTRACTION_MODEL", gguf_file)


def iterate_snippets(page):
    """Yield the code and the expected output lines of each Python snippet in `page`.

    The lines come from the comments after `print` calls, and from a text block after the snippet.
    """
    snippet_pattern = r"^```python\n(.*?)^```\n(?:\n```text\n(.*?)^```)?"
    for code, output_block in re.findall(
        snippet_pattern, page.read_text(), re.MULTILINE | re.DOTALL
    ):
        yield code, re.findall(r"print\(.*\)  # (.*)", code) + output_block.splitlines()


@pytest.mark.real_model
@parametrize_pages(lambda page: find_code_blocks(page, "python"))
def test_python_snippets_print_documented_output(page, monkeypatch, capsys):
    # Reuse the default model, to avoid a second large download.
    monkeypatch.setattr(constrain, "EXTRACTION_MODEL", constrain.DEFAULT_MODEL)
    monkeypatch.setattr(loading, "EXTRACTION_MODEL", constrain.DEFAULT_MODEL)
    namespace = {"__name__": __name__}
    for code, expected_lines in iterate_snippets(page):
        exec(compile(code, page.name, "exec"), namespace)
        printed_lines = capsys.readouterr().out.splitlines()
        assert [line for line in printed_lines if line in expected_lines] == expected_lines, (
            printed_lines
        )


def test_readme_documents_two_output_lines():
    assert sum(len(lines) for _, lines in iterate_snippets(ROOT / "README.md")) == 2


@parametrize_pages(find_commands)
def test_documented_commands_succeed(
    page, small_default_model, granite_file, monkeypatch, tmp_path
):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    for arguments in find_commands(page):
        # The smallest model has a low confidence in every record and every answer.
        extra_arguments = {
            "extract": ["--doubt-below", "0"],
            "generate": ["--model", str(granite_file), "--temperature", "0"],
        }.get(arguments[0], [])
        assert cli.main([*arguments, *extra_arguments]) == 0, arguments


@pytest.mark.slow
def test_api_reference_is_current():
    generated_reference = subprocess.check_output(
        [sys.executable, ROOT / "docs" / "build_reference.py"], text=True
    )
    assert generated_reference == (ROOT / "docs" / "api.md").read_text(), "run `make reference`"


@parametrize_pages(lambda page: "](" in page.read_text())
def test_relative_links_resolve(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([\w./-]+)#?([\w-]*)\)", page.read_text()):
        target_text = (page.parent / name).read_text(errors="replace")
        headings = re.findall(r"^#+ (.+)", target_text, re.MULTILINE)
        anchors = [
            re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings
        ]
        assert anchor in ["", *anchors], f"{name}#{anchor}"
