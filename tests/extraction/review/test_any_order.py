"""Tests of interleaved edits, reruns and input changes, compared with a reference model."""

import csv
import json
import random
import threading
from pathlib import Path

import pytest

import constrain
from constrain import cli
from constrain.extraction.review.review import EditRequest, ReviewService
from constrain.extraction.review.reviewed_output import ReviewInputs
from constrain.testing import FakeModel

TEXT_SCHEMA = {"type": "string", "x-own-words": True}
SCHEMA = {
    "type": "object",
    "properties": {"a": TEXT_SCHEMA, "b": TEXT_SCHEMA},
    "required": ["a", "b"],
}
OUTPUT_PATH = Path("out.jsonl")


@pytest.fixture(autouse=True)
def temporary_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def extract_texts(texts, version=0, stop_after=None, **options):
    """Extract `texts` into values tagged with `version`, cancelling after `stop_after` prompts."""
    cancel = threading.Event()

    def get_answer(prompt):
        text = next(text for text in texts if text in prompt)
        if len(fake_model.prompts) == stop_after:
            cancel.set()
        return {"a": f"{text} a{version}", "b": f"{text} b{version}"}

    fake_model = FakeModel(get_answer)
    Path("in.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return constrain.extract_file(
        fake_model, SCHEMA, "in.jsonl", OUTPUT_PATH, cancel=cancel, **options
    )


def read_records():
    return [json.loads(line) for line in OUTPUT_PATH.read_text().splitlines()]


def export_rows(expected_status=0):
    assert cli.main(["export", str(OUTPUT_PATH), "-o", "out.csv", "--overwrite"]) in (
        expected_status,
        1,
    )
    with open("out.csv", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def apply_edit(row_id, **fields):
    review = ReviewService(ReviewInputs(OUTPUT_PATH))
    key = next(key for key, label, _ in review.list_records()["rows"] if label == str(row_id))
    review.apply_edit(EditRequest(name=repr((row_id, fields)), key=key, **fields))


@pytest.mark.parametrize("seed", range(12))
def test_export_has_latest_edits_after_random_operations(seed):
    rng = random.Random(seed)
    texts = ["t100", "t101", "t102"]
    version = 0
    review_edits, file_edits = {}, {}
    extract_texts(texts)
    for step in range(12):
        index = rng.randrange(len(texts))
        field = rng.choice("ab")
        match rng.choice(
            ["review", "review", "file_edit", "move", "change", "overwrite", "cancel"]
        ):
            case "review":
                apply_edit(index + 1, action="type", path=[field], text=f"typed {step}")
                review_edits[texts[index], field] = f"typed {step}"
            case "file_edit":
                output_records = read_records()
                output_records[index]["value"][field] = file_edits[texts[index], field] = (
                    f"by hand {step}"
                )
                OUTPUT_PATH.write_text(
                    "".join(json.dumps(record) + "\n" for record in output_records)
                )
            case "move":
                rng.shuffle(texts)
                texts.insert(index, f"t{200 + step}")
                extract_texts(texts, version, update=True)
            case "change":
                texts[index] = f"t{300 + step}"
                extract_texts(texts, version, update=True)
            case operation:
                version += 1
                file_edits.clear()
                extract_texts(
                    texts,
                    version,
                    stop_after=operation == "cancel" and 2,
                    overwrite=True,
                    batch_size=1,
                )
                extract_texts(texts, version)
        for text, row in zip(texts, export_rows(), strict=True):
            expected = (
                {(text, name): f"{text} {name}{version}" for name in "ab"}
                | file_edits
                | review_edits
            )
            assert (row["a"], row["b"]) == (expected[text, "a"], expected[text, "b"])


def test_format_2_draft_preserves_only_edited_fields_after_rerun():
    extract_texts(["t100"])
    common_keys = {
        "format": 2,
        "id": 1,
        "status": "draft",
        "text_digest": read_records()[0]["digest"][:16],
    }
    lines = [
        common_keys | {"value": {"a": typed_text, "b": "t100 b0"}, "text": None}
        for typed_text in ("A", "An")
    ]
    Path("out.jsonl.corrections.jsonl").write_text(
        "".join(json.dumps(line) + "\n" for line in lines)
    )
    extract_texts(["t100"], version=1, overwrite=True)
    (row,) = export_rows()
    assert (row["a"], row["b"], row["status"], row["checked"].lower()) == (
        "An",
        "t100 b1",
        "ok",
        "false",
    )


@pytest.mark.parametrize(("old", "new"), [('"A"}', '"A"'), ("}\n", "},\n"), ("draft", "drafty")])
def test_malformed_corrections_file_fails_export(old, new, capsys):
    extract_texts(["t100"])
    apply_edit(1, action="type", path=["a"], text="A")
    corrections_path = Path("out.jsonl.corrections.jsonl")
    corrections_path.write_text(corrections_path.read_text().replace(old, new, 1))
    assert cli.main(["export", str(OUTPUT_PATH), "-o", "out.csv"]) == 2
    assert "line 1" in capsys.readouterr().err


def test_manually_edited_value_is_validated():
    extract_texts(["t100"])
    OUTPUT_PATH.write_text(OUTPUT_PATH.read_text().replace('"t100 a0"', "7"))
    assert export_rows()[0]["status"] == "doubtful"


def test_checked_records_calibrate_confidence_threshold():
    texts = [f"t{100 + index}" for index in range(12)]
    extract_texts(texts)
    scored_records = [record | {"confidence": {"/a": 0.9, "/b": 0.97}} for record in read_records()]
    OUTPUT_PATH.write_text("".join(json.dumps(record) + "\n" for record in scored_records))
    for row_id in range(1, 13):
        apply_edit(row_id, action="type", path=["a"], text="Right")
        apply_edit(row_id, action="check")
    report = extract_texts([*texts, "t999"], update=True).cut
    assert "below 0.97" in report and "12 of 12 incorrect fields and 0 of 12" in report
