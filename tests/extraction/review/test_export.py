"""Tests of `constrain export`."""

import csv
import datetime
import json
import subprocess
import sys
from decimal import Decimal

import openpyxl
import pyarrow.parquet
import pydantic
import pytest

import constrain
from support import sample_documents
from support.scripted_model import create_fixed_reply_model

LINE_ITEM_SCHEMA = {
    "type": "object",
    "properties": {"what": {"type": "string"}, "count": {"type": "integer"}},
}
SCHEMA = {
    "type": "object",
    "properties": {
        "status": {"type": "string"},
        "day": {"type": ["string", "null"], "format": "date"},
        "total": {"type": "number"},
        "payer": {"type": "object", "properties": {"is_firm": {"type": "boolean"}}},
        "lines": {"type": "array", "items": LINE_ITEM_SCHEMA},
    },
}
LINE_ITEMS = [{"what": "0012", "count": 2}, {"what": "a\x01_x0041_", "count": 10**17}]
FIRST_VALUE = {
    "status": "=1+1",
    "day": "2026-03-04",
    "total": 5,
    "payer": {"is_firm": True},
    "lines": LINE_ITEMS,
}
RECORDS = [
    {"id": "007", "status": "ok", "value": FIRST_VALUE, "error": None, "room": 4},
    {"id": "b", "status": "error", "value": None, "error": "a scan", "room": None},
]
EXPECTED_HEADER = [
    "id",
    "status",
    "value.status",
    "day",
    "total",
    "payer.is_firm",
    "lines",
    "room",
    "error",
]


@pytest.fixture
def run_export(run_cli, tmp_path):
    (tmp_path / "out.jsonl").write_text("".join(f"{json.dumps(record)}\n" for record in RECORDS))
    (tmp_path / "s.json").write_text(json.dumps(SCHEMA))
    return lambda *arguments: run_cli("export", "out.jsonl", "--schema", "s.json", "-o", *arguments)


def test_xlsx_has_typed_cells_and_preserves_text(run_export, tmp_path):
    assert run_export("out.xlsx")[0] == 0
    header, first_row, second_row = openpyxl.load_workbook(tmp_path / "out.xlsx").active.rows
    assert [cell.value for cell in header][:9] == EXPECTED_HEADER
    assert [(cell.value, cell.data_type) for cell in first_row[:6]] == [
        ("007", "s"),
        ("ok", "s"),
        ("=1+1", "s"),
        (datetime.datetime(2026, 3, 4), "d"),
        (5, "n"),
        (True, "b"),
    ]
    assert second_row[8].value == "a scan"


def test_explode_writes_one_row_per_item(run_export, tmp_path):
    run_export("out.xlsx", "--explode", "lines")
    header, *rows = openpyxl.load_workbook(tmp_path / "out.xlsx").active.values
    assert header[6:8] == ("lines.what", "lines.count")
    assert [(row[0], *row[6:8]) for row in rows] == [
        ("007", "0012", 2),
        ("007", "a_x0001__x0041_", "100000000000000000"),
        ("b", None, None),
    ]


def test_parquet_has_typed_columns_and_csv_escapes_formulas(run_export, tmp_path):
    run_export("out.parquet")
    table = pyarrow.parquet.read_table(tmp_path / "out.parquet")
    types = [str(table.schema.field(name).type) for name in ("day", "total", "room")]
    assert types == ["date32[day]", "double", "int64"] and table["lines"].to_pylist() == [
        LINE_ITEMS,
        None,
    ]
    run_export("out.csv")
    header, first_row, _ = csv.reader((tmp_path / "out.csv").read_text("utf-8-sig").splitlines())
    assert header[:9] == EXPECTED_HEADER and first_row[2:6] == ["'=1+1", "2026-03-04", "5", "true"]


def test_export_uses_schema_from_state_file(run_cli, tmp_path):
    (tmp_path / "in.csv").write_text("text\n19 FEB 2017\n")
    run_cli("extract", "in.csv", "--fields", "name:date", "-o", "out.csv")
    assert run_cli("export", "out.csv", "-o", "out.parquet")[0] == 0
    assert pyarrow.parquet.read_table(tmp_path / "out.parquet")["name"].to_pylist() == [
        datetime.date(2017, 2, 19)
    ]


@pytest.mark.parametrize(
    ("arguments", "correction", "message"),
    [
        (["x.pdf"], None, "must end in"),
        (["in.csv"], None, "--overwrite"),
        (["x.csv", "--explode", "total"], None, "the lists are: lines"),
        (["x.csv"], {"id": "b", "value": {"total": "5"}}, "does not match the schema: /total"),
        (["x.csv"], {"id": "z", "value": {}}, "not among the records"),
        (["x.xlsx"], {"id": "b", "value": {"status": "q" * 40_000}}, "an Excel cell holds"),
    ],
)
def test_invalid_export_reports_cause_and_writes_no_file(
    run_export, tmp_path, arguments, correction, message
):
    (tmp_path / "fixes.jsonl").write_text(json.dumps(correction))
    exit_status, _, log = run_export(
        *arguments, *(["--corrections", "fixes.jsonl"] if correction else [])
    )
    assert exit_status == 2 and message in log and not list(tmp_path.glob("x.*"))


def test_column_names_match_despite_case_and_spacing(run_cli, tmp_path):
    (tmp_path / "o.csv").write_text('ID, Status ,Value,Value.Name\na,ok,"{""name"": ""x""}",Zed\n')
    assert run_cli("export", "o.csv", "--schema", "s.json", "-o", "e.csv")[0] == 0
    assert (tmp_path / "e.csv").read_text().splitlines()[1].startswith("a,ok,Zed")


def test_object_list_is_exported_as_separate_sheet(run_export, tmp_path):
    run_export("out.xlsx")
    workbook = openpyxl.load_workbook(tmp_path / "out.xlsx")
    assert [row[6] for row in workbook["records"].values] == ["lines", 2, None]
    header, first_row, _ = workbook["lines"].values
    assert (header, first_row) == (
        ("id", "item", "lines.what", "lines.count"),
        ("007", 1, "0012", 2),
    )


class Bill(pydantic.BaseModel):
    total: Decimal
    payer: str
    at: datetime.datetime


def test_decimal_is_numeric_and_trail_adds_provenance_columns(run_cli, tmp_path):
    (tmp_path / "a.pdf").write_bytes(
        sample_documents.create_pdf("Cover", "1.234,50 5 May 2020 14:30")
    )
    llm = create_fixed_reply_model(
        '{"total": "1.234,50", "payer": "Acme", "at": "5 May 2020 14:30"}'
    )
    constrain.extract_file(llm, Bill, "a.pdf", "out.jsonl")
    value = {"total": "1234.50", "payer": "Acme", "at": "2020-05-05T15:30:00"}
    draft = {"format": 2, "id": "a.pdf", "status": "draft", "value": value}
    (tmp_path / "out.jsonl.corrections.jsonl").write_text(json.dumps(draft))
    assert run_cli("export", "out.jsonl", "-o", "out.xlsx", "--trail")[0] == 0
    row = dict(zip(*openpyxl.load_workbook(tmp_path / "out.xlsx").active.values, strict=True))
    assert [
        row[f"total{suffix}"] for suffix in ("", " (page)", " (as written)", " (corrected)")
    ] == [
        1234.5,
        2,
        "1.234,50",
        False,
    ]
    assert (row["at (corrected)"], row["at (page)"], row["status"]) == (True, None, "doubtful")
    assert "not in the text" in row["payer (doubt)"] and row["doubts"].startswith("payer: ")
    run_cli("export", "out.jsonl", "-o", "out.parquet")
    assert pyarrow.parquet.read_table(tmp_path / "out.parquet")["total"].to_pylist() == [
        Decimal("1234.50")
    ]


@pytest.mark.parametrize("record_count", [2, 100], ids=["output", "temporary_input_copy"])
def test_full_disk_prints_one_line_and_leaves_no_file(run_export, tmp_path, record_count):
    records = (RECORDS[0] | {"id": index} for index in range(record_count))
    (tmp_path / "out.jsonl").write_text("".join(f"{json.dumps(record)}\n" for record in records))
    code = "import resource, sys; from constrain import cli; "
    code += "resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000)); sys.exit(cli.main())"
    command = [sys.executable, "-B", "-c", code, "export", "out.jsonl", "-o", "out.xlsx"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (2, "constrain: File too large\n")
    assert not list(tmp_path.glob("out.xlsx*"))


def test_editing_cell_clears_only_warning_of_that_field(run_cli, tmp_path):
    value = {"name": "x", "paid": True, "other": "y"}
    warnings = {"/name": "why", "/paid": "why", "/other": "why"}
    header = ["id", "status", "value", "value.name", "value.paid", "doubts"]
    with (tmp_path / "o.csv").open("w", newline="") as file:
        row = ["a", "doubtful", json.dumps(value), "Zed", "TRUE", json.dumps(warnings)]
        csv.writer(file).writerows([header, row])
    run_cli("export", "o.csv", "-o", "e.csv")
    with (tmp_path / "e.csv").open(encoding="utf-8-sig") as file:
        (row,) = csv.DictReader(file)
    assert (row["status"], row["doubts"]) == ("doubtful", "paid: why\nother: why")
