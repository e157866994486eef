"""Tests of resuming with an edited output, a changed input, or files from previous releases."""

import csv
import random
import shutil
from pathlib import Path

import pytest

import constrain
from support.cli_fixtures import parse_json_lines
from support.scripted_model import NAME_SCHEMA, create_echo_model

LEGACY_OUTPUT_DIRECTORY = Path(__file__).parents[2] / "data" / "output-0.2.0"


@pytest.fixture
def extract_texts(tmp_path):
    """Return a function that calls `extract_file`, after writing `texts` to in.csv if given."""

    def run_extract_file(texts=None, output="out.jsonl", llm=None, **options):
        if texts is not None:
            (tmp_path / "in.csv").write_text("".join(f"{line}\n" for line in ["text", *texts]))
        paths = (tmp_path / "in.csv", tmp_path / output)
        return constrain.extract_file(llm or create_echo_model(), NAME_SCHEMA, *paths, **options)

    return run_extract_file


def replace_in_file(path, old, new):
    assert old in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(old, new))


def read_names(path):
    if path.suffix == ".csv":
        return [row["value.name"] for row in csv.DictReader(path.read_text().splitlines())]
    return [
        record["value"] and record["value"]["name"] for record in parse_json_lines(path.read_text())
    ]


@pytest.mark.parametrize("options", [{}, {"update": True}, {"retry_failed": True}], ids=str)
@pytest.mark.parametrize(
    ("output", "old", "new"),
    [
        ("out.csv", b",t2,", b',"5 pipe,'),
        ("out.csv", b",t9,", b',"5,'),
        ("out.jsonl", b'"t9"', b'"t9'),
    ],
)
def test_malformed_output_raises_and_is_not_modified(
    extract_texts, tmp_path, options, output, old, new
):
    extract_texts([f"t{index}" for index in range(10)], output)
    replace_in_file(tmp_path / output, old, new)
    damaged_content = (tmp_path / output).read_bytes().rstrip()
    (tmp_path / output).write_bytes(damaged_content)
    with pytest.raises(constrain.CannotResume, match="line"):
        extract_texts(None, output, **options)
    assert (tmp_path / output).read_bytes() == damaged_content


@pytest.mark.parametrize("output", ["out.jsonl", "out.csv"])
def test_retry_failed_preserves_manually_edited_record(extract_texts, tmp_path, output):
    extract_texts(["Ann", "q" * 50], output, max_tokens=20, retries=0)
    path = tmp_path / output
    extracted_name = read_names(path)[1].encode()
    replace_in_file(
        path,
        *(
            (b",%s," % extracted_name, b',5" pipe,')
            if output == "out.csv"
            else (extracted_name, b'5\\" pipe')
        ),
    )
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().rstrip())
    assert extract_texts(None, output, retry_failed=True).ran == 0
    assert read_names(path) == ["Ann", '5" pipe']


def test_update_moves_edit_to_alternatives_when_text_changes(extract_texts, tmp_path):
    extract_texts(["Ann"])
    replace_in_file(tmp_path / "out.jsonl", b'"Ann"', b'"Anne"')
    for text in ("Bob", "Cy"):
        extract_texts([text], update=True)
        (record,) = parse_json_lines((tmp_path / "out.jsonl").read_text())
        assert (record["status"], record["value"]) == ("doubtful", {"name": text})
        assert record["alternatives"] == {"": [{"name": "Anne"}]}


def test_resume_preserves_csv_delimiter_and_added_column(extract_texts, tmp_path):
    extract_texts(["Ann", "Bob"], "out.csv", limit=1)
    header, first_row = csv.reader((tmp_path / "out.csv").read_text().splitlines())
    with (tmp_path / "out.csv").open("w", newline="", encoding="utf-8-sig") as file:
        csv.writer(file, delimiter=";").writerows([[*header, "note"], [*first_row, "seen"]])
    assert extract_texts(None, "out.csv").ran == 1
    rows = csv.DictReader((tmp_path / "out.csv").read_text().splitlines(), delimiter=";")
    assert [(row["value.name"], row["note"]) for row in rows] == [("Ann", "seen"), ("Bob", "")]


@pytest.mark.parametrize("seed", range(8))
def test_update_without_ids_processes_only_new_texts(extract_texts, tmp_path, seed):
    rng = random.Random(seed)
    texts = [f"t{index}" for index in range(8)]
    extract_texts(texts)
    updated_texts = rng.sample([*texts, "new", "newer"], 7)
    assert extract_texts(updated_texts, update=True).ran == len(set(updated_texts) - set(texts))
    records = parse_json_lines((tmp_path / "out.jsonl").read_text())
    assert [(record["id"], record["value"]["name"]) for record in records[:7]] == list(
        enumerate(updated_texts, 1)
    )
    assert len(set(read_names(tmp_path / "out.jsonl"))) == len(records)


def test_deleted_record_is_regenerated_in_input_order(extract_texts, tmp_path):
    extract_texts(["Ann", "Bob", "Cy"])
    path = tmp_path / "out.jsonl"
    first_line, _, last_line = path.read_text().splitlines(keepends=True)
    path.write_text(last_line + first_line)
    path.chmod(0o600)
    assert extract_texts().ran == 1 and read_names(path) == ["Ann", "Bob", "Cy"]
    assert path.stat().st_mode & 0o777 == 0o600


def test_input_modified_during_run_is_read_from_snapshot(extract_texts, tmp_path):
    llm = create_echo_model()
    llm.forward_pass_hook = lambda _: (tmp_path / "in.csv").write_text("text\n" + "new\n" * 9000)
    extract_texts([f"old{' ' * 900}"] * 30, llm=llm, batch_size=2)
    assert read_names(tmp_path / "out.jsonl") == ["old"] * 30


def test_output_modified_during_run_is_not_overwritten(extract_texts, tmp_path):
    extract_texts(["Ann", "Bob"])
    llm = create_echo_model()
    llm.forward_pass_hook = lambda _: (
        llm.forward_pass_count or replace_in_file(tmp_path / "out.jsonl", b'"Bob"', b'"Robert"')
    )
    with pytest.raises(constrain.CannotResume, match="changed during the run"):
        extract_texts(["Anne", "Bob"], llm=llm, update=True)
    assert read_names(tmp_path / "out.jsonl") == ["Ann", "Robert"]


def test_multiple_inputs_share_one_output(run_extract, tmp_path):
    for name in ("a.txt", "b.txt"):
        (tmp_path / name).write_text(name.upper())
    assert run_extract("a.txt", "b.txt", "-o", "out")[0] == 0
    assert "ran 3 rows" in run_extract("a.txt", "in.csv", "b.txt", "-o", "out", "--update")[2]
    assert [record["id"] for record in parse_json_lines((tmp_path / "out").read_text())] == [
        "a.txt",
        *"abc",
        "b.txt",
    ]


@pytest.mark.parametrize("output", ["out.jsonl", "out.csv"])
def test_output_of_release_0_2_exports_and_resumes_update(extract_texts, run_cli, tmp_path, output):
    """The stored files are compatibility fixtures and must not be regenerated."""
    shutil.copytree(LEGACY_OUTPUT_DIRECTORY, tmp_path, dirs_exist_ok=True)
    assert run_cli("export", output, "-o", "sheet.csv")[0] == 0
    rows = list(csv.DictReader((tmp_path / "sheet.csv").read_text("utf-8-sig").splitlines()))
    assert (rows[0]["input.written"], rows[1]["status"]) == ("note a", "doubtful")

    llm = create_echo_model()
    # The stored model fingerprint is the hash of this name.
    llm.name_or_path = "Scripted"
    assert extract_texts(None, output, llm, update=True, keep=["written"]).ran == 1
    assert extract_texts(None, output, llm, retry_failed=True, keep=["written"]).ran == 1
    assert read_names(tmp_path / output) == ["Anne", "q" * 50, "Cyril", "Dina"]
    assert (tmp_path / output).read_text().count("note ") == 4
    assert [path.name for path in tmp_path.glob(f"{output}.*")] == [f"{output}.constrain-state"]
