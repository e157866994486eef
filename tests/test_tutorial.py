"""Tests that the tutorial matches the code in `examples/tutorial`, and that this code works."""

import doctest
import re
import subprocess
import sys
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
APPLICATION_DIRECTORY = ROOT / "examples" / "tutorial"
TUTORIAL_TEXT = (ROOT / "docs" / "tutorial.md").read_text()
CORE_API_SCRIPT = """
import constrain, pydantic
City = pydantic.create_model("City", name=str)
llm = constrain.testing.FakeModel([City(name="Oslo"), City(name="Lima")])
print(constrain.returns(lambda: llm, City)(lambda text: text)("Fjords.").name)
with constrain.activate(llm, City):
    reply = llm.create_chat_completion([{"role": "user", "content": "Peru."}])
print(reply["choices"][0]["message"]["content"])
"""


def find_code_blocks(language):
    return re.findall(rf"^```{language}\n(.*?)^```", TUTORIAL_TEXT, re.MULTILINE | re.DOTALL)


def test_tutorial_code_matches_example_files():
    def sort_code_lines(texts):
        lines = (line for text in texts for line in text.splitlines())
        return sorted(line for line in lines if line and not line.startswith('"""'))

    assert sort_code_lines(find_code_blocks("py")) == sort_code_lines(
        path.read_text() for path in APPLICATION_DIRECTORY.glob("*.py")
    )


@pytest.mark.real_model
def test_tutorial_doctest_passes_with_real_model(monkeypatch):
    monkeypatch.syspath_prepend(APPLICATION_DIRECTORY)
    tutorial_doctest = doctest.DocTestParser().get_doctest(
        "".join(find_code_blocks("pycon")), {}, "tutorial", None, 0
    )
    assert doctest.DocTestRunner().run(tutorial_doctest) == (0, 3)


@pytest.mark.slow
def test_tutorial_tests_pass_from_wheel_without_backend_or_extract_extra(tmp_path):
    def run_command(*command, cwd=tmp_path):
        result = subprocess.run(command, cwd=cwd, capture_output=True, text=True, check=False)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    run_command(
        sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, ROOT
    )
    (wheel,) = tmp_path.glob("*.whl")
    venv.create(tmp_path / "venv")
    python = tmp_path / "venv" / "bin" / "python"
    pip = (sys.executable, "-m", "pip", "--python", python)
    constraints = ("--constraint", ROOT / "requirements-dev.txt")
    run_command(
        *pip, "install", *constraints, f"{wheel}[llama-index-core]", "fastapi", "httpx", "pytest"
    )
    assert not re.search(r"(?im)^(torch|llama.cpp|dateparser)", run_command(*pip, "list"))
    options = ("-p", "no:cacheprovider", "--config-file", "/dev/null")
    assert "4 passed" in run_command(python, "-m", "pytest", *options, APPLICATION_DIRECTORY)
    assert run_command(python, "-c", CORE_API_SCRIPT).splitlines() == ["Oslo", '{"name": "Lima"}']

    command = [python.with_name("constrain"), "extract", "in.csv", "--fields", "name"]
    extract_result = subprocess.run(
        command, cwd=tmp_path, capture_output=True, text=True, check=False
    )
    (message,) = extract_result.stderr.splitlines()
    assert "[extract]" in message
