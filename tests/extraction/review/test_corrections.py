"""Tests of matching corrections to texts, mostly with the file format of release 0.2.0."""

import csv
import json

import pytest

from support import sample_documents
from support.scripted_model import create_logits_function


@pytest.fixture
def extract_texts(run_extract, tmp_path):
    def write_and_extract(*texts):
        (tmp_path / "in.csv").write_text("\n".join(["text", *texts]))
        run_extract("in.csv", "-o", "out.jsonl", "--overwrite")

    return write_and_extract


@pytest.fixture
def write_correction(tmp_path):
    def write_line(file_name, row_id, text, name):
        line = {"id": row_id, "status": "ok", "value": {"name": name}, "text": text}
        (tmp_path / file_name).write_text(json.dumps(line) + "\n")

    return write_line


@pytest.fixture
def export_csv(run_cli, tmp_path):
    def run_export(*file_names):
        options = [
            argument for file_name in file_names for argument in ("--corrections", file_name)
        ]
        exit_status, _, log = run_cli(
            "export", "out.jsonl", "-o", "sheet.csv", "--overwrite", *options
        )
        csv_text = (tmp_path / "sheet.csv").read_text("utf-8-sig") if exit_status < 2 else ""
        return (
            exit_status,
            [(row["name"], row["status"]) for row in csv.DictReader(csv_text.splitlines())],
            log,
        )

    return run_export


def test_external_correction_for_different_text_is_rejected(
    extract_texts, write_correction, export_csv
):
    write_correction("january.jsonl", 1, "Ann", "Anne")
    extract_texts("Bob")
    exit_status, _, log = export_csv("january.jsonl")
    assert exit_status == 2 and "another text" in log


def test_stale_local_correction_marks_record_doubtful(extract_texts, write_correction, export_csv):
    write_correction("out.jsonl.corrections.jsonl", 1, "Ann", "Anne")
    extract_texts("Bob")
    assert export_csv()[:2] == (1, [("Bob", "doubtful")])
    extract_texts("Bob", "Ann")
    assert export_csv()[:2] == (0, [("Bob", "ok"), ("Anne", "ok")])


def test_multiple_correction_files_are_combined(
    extract_texts, write_correction, export_csv, run_extract, model
):
    extract_texts("Ann", "Bob")
    write_correction("a.jsonl", 1, "Ann", "Anne")
    write_correction("b.jsonl", 2, "Bob", "Robert")
    assert export_csv("a.jsonl", "b.jsonl")[1] == [("Anne", "ok"), ("Robert", "ok")]
    log = run_extract("in.csv", "--expected", "a.jsonl", "--expected", "b.jsonl")[2]
    assert 'expected "Anne"' in log and 'expected "Robert"' in log
    prompts = set()
    model.logits_function = create_logits_function(
        lambda prompt: prompts.add(prompt) or '{"name": ""}'
    )
    run_extract("in.csv", "--examples", "a.jsonl", "--examples", "b.jsonl", "--limit", "1")
    assert '{"name": "Anne"}<user>Text:\nBob<assistant>{"name": "Robert"}' in prompts.pop()


def test_correction_matches_pdf_with_different_reading_order(
    run_extract, write_correction, export_csv, tmp_path
):
    (tmp_path / "a.pdf").write_bytes(
        sample_documents.create_positioned_pdf((300, 700, "9.50"), (72, 700, "Total"))
    )
    run_extract("a.pdf", "-o", "out.jsonl")
    write_correction("old.jsonl", "a.pdf", "9.50Total\n\f", "Acme")
    assert export_csv("old.jsonl")[:2] == (0, [("Acme", "ok")])


def test_truncated_line_is_skipped_and_malformed_line_is_reported(
    extract_texts, export_csv, tmp_path
):
    extract_texts("Ann")
    line = json.dumps(
        {"format": 2, "id": 1, "status": "ok", "value": {"name": "Zoë"}, "text": "Ann"}
    )
    truncated_lines = "\n".join(line.replace("Zo", "Jo")[:size] for size in range(len(line) - 1))
    (tmp_path / "out.jsonl.corrections.jsonl").write_text(f"{line}\n{truncated_lines}")
    assert export_csv()[:2] == (0, [("Zoë", "ok")])
    (tmp_path / "out.jsonl.corrections.jsonl").write_text(line.replace('"Ann"', '"Ann",'))
    assert "line 1 is not JSON" in export_csv()[2]


def test_correction_accepts_sorted_keys_and_requires_numeric_time(
    extract_texts, export_csv, tmp_path
):
    extract_texts("Ann")
    line = {"format": 3, "id": 1, "status": "ok", "fields": {"": {"name": "Anne"}}, "time": 5}
    line |= {"text": "Ann", "text_digest": None}
    (tmp_path / "sorted.jsonl").write_text(json.dumps(line, sort_keys=True))
    assert export_csv("sorted.jsonl")[:2] == (0, [("Anne", "ok")])
    (tmp_path / "typed.jsonl").write_text(json.dumps(line | {"time": "n/a"}))
    exit_status, _, log = export_csv("typed.jsonl")
    assert exit_status == 2 and "line 1: 'time' must be a number" in log
