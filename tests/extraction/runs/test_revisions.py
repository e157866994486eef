"""Tests of `--update`, `--retry-failed` and `extract_file`."""

import csv
import json
import threading

import pytest

import constrain
from constrain.api import loading
from support.cli_fixtures import parse_json_lines
from support.scripted_model import (
    NAME_SCHEMA,
    ScriptedModel,
    create_echo_model,
    create_logits_function,
    get_last_user_text,
)


@pytest.fixture
def model():
    """An echo model that records `prompted_texts` and interrupts on `interrupting_texts`."""

    def get_answer(prompt):
        text = get_last_user_text(prompt)
        llm.prompted_texts[text] = None
        if text in llm.interrupting_texts:
            raise KeyboardInterrupt
        return json.dumps({"name": text})

    llm = ScriptedModel(create_logits_function(get_answer))
    llm.prompted_texts = {}
    llm.interrupting_texts = set()
    return llm


@pytest.fixture
def write_input(tmp_path):
    def write_rows(**texts):
        lines = (json.dumps({"id": key, "text": text}) for key, text in texts.items())
        (tmp_path / "in.jsonl").write_text("\n".join(lines))

    return write_rows


def read_ids_and_names(path):
    if path.suffix == ".csv":
        return [
            (row["id"], row["value.name"]) for row in csv.DictReader(path.read_text().splitlines())
        ]
    return [
        (record["id"], record["value"]["name"]) for record in parse_json_lines(path.read_text())
    ]


@pytest.mark.parametrize("output", ["out.jsonl", "out.csv"])
def test_update_processes_only_new_and_changed_rows(
    run_extract, write_input, model, tmp_path, output
):
    write_input(a="p", b="q", c="r")
    run_extract("in.jsonl", "-o", output)
    write_input(new="s", a="p", b="changed")
    assert "pass --update" in run_extract("in.jsonl", "-o", output)[2]
    for expected_texts in (["s", "changed"], []):
        model.prompted_texts.clear()
        assert run_extract("in.jsonl", "-o", output, "--update")[0] == 0
        assert list(model.prompted_texts) == expected_texts
    assert read_ids_and_names(tmp_path / output) == [
        ("new", "s"),
        ("a", "p"),
        ("b", "changed"),
        ("c", "r"),
    ]
    assert (
        "prompt changed"
        in run_extract("in.jsonl", "-o", output, "--update", "--instructions", "x")[2]
    )


def test_update_preserves_edit_and_distinguishes_duplicate_ids(run_extract, model, tmp_path):
    (tmp_path / "in.csv").write_text("id,text\na,p\na,q\nb,r\n")
    run_extract("in.csv", "-o", "out")
    (tmp_path / "out").write_text((tmp_path / "out").read_text().replace('"r"', '"edited"'))
    (tmp_path / "in.csv").write_text("id,text\na,p\na,z\nb,r\n")
    model.prompted_texts.clear()
    run_extract("in.csv", "-o", "out", "--update")
    assert (list(model.prompted_texts), read_ids_and_names(tmp_path / "out")) == (
        ["z"],
        [("a", "p"), ("a", "z"), ("b", "edited")],
    )


def test_retry_failed_processes_only_failed_rows_with_new_settings(
    run_extract, write_input, model, tmp_path
):
    write_input(a="p", b="q" * 50)
    assert run_extract("in.jsonl", "-o", "out", "--max-tokens", "20", "--retries", "0")[0] == 1
    model.prompted_texts.clear()
    assert (
        run_extract("in.jsonl", "-o", "out", "--retry-failed", "--instructions", "Be whole.")[0]
        == 0
    )
    assert (list(model.prompted_texts), read_ids_and_names(tmp_path / "out")) == (
        ["q" * 50],
        [("a", "p"), ("b", "q" * 50)],
    )
    assert "resuming after 2 rows" in run_extract("in.jsonl", "-o", "out")[2]


def test_interrupted_update_resumes_without_data_loss(run_extract, write_input, model, tmp_path):
    write_input(a="p", b="q")
    run_extract("in.jsonl", "-o", "out")
    write_input(a="one", b="two", c="three")
    update_arguments = ("in.jsonl", "-o", "out", "--update", "--batch-size", "1")
    model.interrupting_texts = {"two"}
    assert run_extract(*update_arguments)[0] == 130 and read_ids_and_names(tmp_path / "out") == [
        ("a", "one"),
        ("b", "q"),
    ]
    model.interrupting_texts = set()
    model.prompted_texts.clear()
    assert run_extract(*update_arguments)[0] == 0
    assert list(model.prompted_texts) == ["two", "three"]
    assert read_ids_and_names(tmp_path / "out") == [("a", "one"), ("b", "two"), ("c", "three")]


def test_extract_file_and_cli_resume_the_same_output(tiny_file, tmp_path, capsys):
    input_path, output = tmp_path / "in.csv", tmp_path / "out.jsonl"
    input_path.write_text("text\na\nb\nc\n")
    llm = constrain.load(tiny_file, n_ctx=512, n_threads=1)
    first_summary = constrain.extract_file(llm, {"type": "boolean"}, input_path, output, limit=1)
    command = ["extract", str(input_path), "--schema", '{"type": "boolean"}', "-o", str(output)]
    assert constrain.cli.main([*command, "--model", tiny_file, "--limit", "2"]) != 2
    last_summary = constrain.extract_file(llm, {"type": "boolean"}, input_path, output)
    assert (
        first_summary.rows,
        last_summary.ran,
        last_summary.rows,
        last_summary.ok + last_summary.doubtful,
    ) == (1, 1, 3, 3)
    with pytest.raises(constrain.CannotResume, match="schema changed"):
        constrain.extract_file(llm, NAME_SCHEMA, input_path, output)


def test_cancelled_rows_are_processed_by_next_run(write_input, tmp_path):
    write_input(a="p", b="q", c="r")
    llm = create_echo_model()
    cancel = threading.Event()
    llm.forward_pass_hook = lambda _: cancel.set()
    paths = (tmp_path / "in.jsonl", tmp_path / "out.jsonl")
    assert constrain.extract_file(llm, NAME_SCHEMA, *paths, cancel=cancel).rows == 0
    assert constrain.extract_file(llm, NAME_SCHEMA, *paths).ok == 3


def test_examples_option_uses_edited_csv_cells(run_extract, model, tmp_path):
    run_extract("in.csv", "-o", "out.csv")
    rows = list(csv.reader((tmp_path / "out.csv").read_text().splitlines(keepends=True)))
    rows[1][rows[0].index("value.name")] = "007"
    with (tmp_path / "out.csv").open("w", newline="", encoding="utf-8-sig") as file:
        csv.writer(file, delimiter=";").writerows(rows)
    prompts = set()
    model.logits_function = create_logits_function(
        lambda prompt: prompts.add(prompt) or '{"name": ""}'
    )
    run_extract("in.csv", "--examples", "out.csv", "--limit", "1")
    assert 'Zoë, £5<assistant>{"name": "007"}' in prompts.pop()


def test_cli_defaults_to_extraction_model_on_start_and_resume(
    run_extract, tmp_path, monkeypatch, model
):
    loaded_names = []
    monkeypatch.setattr(loading, "load", lambda name: loaded_names.append(name) or model)
    for limit in ("1", "2"):
        run_extract("in.csv", "-o", "new", "--limit", limit)
    assert loaded_names == [constrain.EXTRACTION_MODEL] * 2


@pytest.mark.parametrize("column_name", ["entry", "self"])
def test_update_of_edited_record_accepts_any_keep_column_name(tmp_path, column_name):
    input_path, output_path = tmp_path / "in.csv", tmp_path / "out.jsonl"
    arguments = (create_echo_model(), NAME_SCHEMA, input_path, output_path)
    input_path.write_text(f"text,{column_name}\nAnn,old\n")
    constrain.extract_file(*arguments, keep=[column_name])
    output_path.write_text(output_path.read_text().replace('"Ann"', '"Anne"'))
    input_path.write_text(f"text,{column_name}\nAnn,new\n")
    constrain.extract_file(*arguments, keep=[column_name], update=True)
    (record,) = parse_json_lines(output_path.read_text())
    assert (record["value"], record[column_name]) == ({"name": "Anne"}, "new")
