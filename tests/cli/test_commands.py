"""Tests of the CLI, using a scripted model that copies each input text into its record."""

import csv
import io
import json
import shutil
import sys
from pathlib import Path

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest

from support.cli_fixtures import VALID_CSV, parse_json_lines
from support.scripted_model import NAME_SCHEMA

ROWS = [("a", "Zoë, £5"), ("b", 'two "q"\nlines; ok'), ("c", "")]
ROW_OBJECTS = [{"id": key, "text": text} for key, text in ROWS]
EXPECTED_RECORDS = [
    {
        "id": key,
        "status": "ok" if text else "empty",
        "value": {"name": text} if text else None,
        "error": None,
    }
    | ({"spans": {"/name": [0, len(text)]}} if text else {})
    for key, text in ROWS
]


def read_records(path):
    """Return the records in `path`, without their digests and confidences."""
    return [
        {key: value for key, value in record.items() if key not in ("digest", "confidence")}
        for record in parse_json_lines(path.read_text("utf-8"))
    ]


def create_delimited_text(delimiter):
    buffer = io.StringIO()
    csv.writer(buffer, delimiter=delimiter).writerows([("id", "text"), *ROWS])
    return buffer.getvalue()


def create_workbook():
    workbook, buffer = openpyxl.Workbook(), io.BytesIO()
    workbook.active.append(["A cover sheet"])
    sheet = workbook.create_sheet()
    for row in [["Report"], [], [None, "ID", "Text"], *([None, *row] for row in ROWS), []]:
        sheet.append(row)
    workbook.save(buffer)
    return buffer.getvalue()


def create_parquet():
    buffer = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROW_OBJECTS), buffer)
    return buffer.getvalue()


INPUT_FILES = {
    "clean.csv": VALID_CSV.encode(),
    "bom.csv": VALID_CSV.encode("utf-8-sig"),
    "windows.csv": VALID_CSV.replace("\n", "\r\n").encode("cp1252"),
    "mac.csv": VALID_CSV.replace("\n", "\r").encode(),
    "semicolons.csv": f"sep=;\n{create_delimited_text(';')}".encode(),
    "unicode.tsv": create_delimited_text("\t").encode("utf-16"),
    "no-mark.tsv": create_delimited_text("\t").encode("utf-16-le"),
    "titled.csv": f"Orders, 2026\n\n,\n{VALID_CSV}\n,\n".encode(),
    "spaces.csv": VALID_CSV.replace("£5", "£5 ").replace("a,", "a, ").encode(),
    "header.csv": VALID_CSV.replace("id,text", " ID , Text ").encode(),
    "rows.jsonl": "\r\n\r\n".join(map(json.dumps, ROW_OBJECTS)).encode("utf-8-sig"),
    "lines-named.json": "\n".join(map(json.dumps, ROW_OBJECTS)).encode(),
    "array.json": json.dumps(ROW_OBJECTS, indent=1, ensure_ascii=False).encode("utf-16"),
    "joined.csv": ("\ufeff" + VALID_CSV.replace("\nc,", "\n\ufeffid,text\nc,")).encode(),
    "low.csv": ("\n" * 70 + VALID_CSV).encode(),
    "by-column.json": json.dumps(
        {
            key: {str(index): row[key] for index, row in enumerate(ROW_OBJECTS)}
            for key in ("id", "text")
        }
    ).encode(),
    "book.xlsx": create_workbook(),
    "rows.parquet": create_parquet(),
}


@pytest.mark.parametrize("name", INPUT_FILES)
def test_input_format_variants_give_identical_records(run_extract, tmp_path, name):
    (tmp_path / name).write_bytes(INPUT_FILES[name])
    exit_status, output, log = run_extract(name)
    assert (exit_status, parse_json_lines(output)) == (1, EXPECTED_RECORDS)
    assert "3 rows: 2 ok, 0 doubtful, 1 empty, 0 error" in log
    if name != "titled.csv":
        assert (
            parse_json_lines(run_extract("-", "--column", "text", stdin=INPUT_FILES[name])[1])
            == EXPECTED_RECORDS
        )


def test_extract_reads_directories_files_and_lines(run_extract, tmp_path):
    (tmp_path / "d" / "e").mkdir(parents=True)
    for name, content in {
        "b.txt": b"p",
        "e/a.md": "é".encode("utf-16"),
        "c.png": b"",
        "z.txt": b"\0\0\0",
    }.items():
        (tmp_path / "d" / name).write_bytes(content)
    _, output, _ = run_extract("d")
    assert [(record["id"], record["value"]) for record in parse_json_lines(output)] == [
        ("b.txt", {"name": "p"}),
        ("c.png", None),
        ("e/a.md", {"name": "é"}),
        ("z.txt", None),
    ]
    assert run_extract("d/b.txt")[0] == 0
    assert [
        record["id"]
        for record in parse_json_lines(run_extract("-", "--format", "lines", stdin=b"p\nq\n")[1])
    ] == [
        1,
        2,
    ]


def test_stdin_is_streamed_up_to_limit(run_extract):
    exit_status, output, _ = run_extract("-", "--limit", "2", stdin=b'{"text": "p"}\n' * 100_000)
    assert (exit_status, len(parse_json_lines(output))) == (0, 2)
    assert sys.stdin.buffer.tell() < 200_000


def test_malformed_row_gives_error_record_with_raw_text(run_extract, tmp_path):
    (tmp_path / "a.jsonl").write_text('{"text": "p"}\n{"text": "q\n{"other": 1}\n{"text": 5}\n')
    (tmp_path / "a.csv").write_text("id,text\n1,p, and more\n2,q\n")
    records = parse_json_lines(run_extract("a.jsonl")[1]) + parse_json_lines(
        run_extract("a.csv")[1]
    )
    assert [record["status"] for record in records] == ["ok", "error", "error", "ok", "error", "ok"]
    assert records[1]["raw_text"] == '{"text": "q' and "line 2" in records[1]["error"]
    assert "and more" in records[4]["raw_text"]


@pytest.mark.parametrize(
    ("content", "arguments", "message"),
    [
        (b"id,body\n1,p\n", [], "name one with --column. Available columns: id, body"),
        (b"id,text\n1,p\n", ["--keep", "x"], "no column 'x'; name one with --keep"),
        (b"text,text\n1,p\n", [], "more than one column"),
        (b"id,text,id\n1,p,2\n", [], "more than one column 'id'"),
        (b"id,type,body\n1,image,a\n2,text,b\n", [], "Available columns: id, type, body"),
        (b"text\np\n", ["--update"], "require -o FILE"),
        (b"text\np\n", ["-o", "out.xlsx"], "constrain export"),
        (b"text\np\n", ["--instructions", "in.csv", "-o", "in.csv", "--overwrite"], "inputs"),
        (b'id,text\n1,"p\n2,q\n', [], "--no-quotes"),
        ("id,text\n1,привет\n".encode("cp1251"), [], "--encoding"),
        (b"text\np\n", ["--schema", "absent.json"], "cannot read the schema absent.json"),
        (b"text\np\n", ["--schema", '{"type": 1}'], "/type: must be"),
        (b"text\np\n", ["--option", "top_q=1"], "unknown option 'top_q'"),
        (b"text\np\n", ["--limit", "x"], "not an integer"),
        (b"text\np\n", ["--max-tokens", "2"], "shortest valid output"),
        (b"text\np\n", ["-o", "x.csv", "--overwrite"], "one of this run's inputs"),
        (b"text\np\n", ["-o", "in.csv"], "--overwrite"),
    ],
)
def test_invalid_usage_prints_one_line_and_modifies_no_file(
    run_extract, tmp_path, content, arguments, message
):
    (tmp_path / "x.csv").write_bytes(content)
    exit_status, output, log = run_extract("x.csv", *arguments)
    assert (exit_status, output, log.count("\n")) == (2, "", 1) and message in log
    assert (tmp_path / "x.csv").read_bytes() == content and (tmp_path / "in.csv").read_text(
        "utf-8"
    ) == VALID_CSV


def test_csv_output_escapes_formulas(run_extract, tmp_path):
    (tmp_path / "x.jsonl").write_text('{"id": -1, "text": "=1+1", "status": "@x", "n": -2}')
    assert run_extract("x.jsonl", "-o", "out.csv", "--keep", "status,n")[0] == 0
    (row,) = csv.DictReader(io.StringIO((tmp_path / "out.csv").read_text()))
    assert (row["value.name"], row["input.status"], row["id"], row["n"]) == (
        "'=1+1",
        "'@x",
        "-1",
        "-2",
    )
    assert json.loads(row["value"]) == {"name": "=1+1"}


def test_schema_accepts_yaml_file_and_python_class(run_extract, tmp_path):
    (tmp_path / "s.yaml").write_text("properties:\n  name: {type: string}\n")
    (tmp_path / "s.py").write_text(
        "import pydantic\nclass Named(pydantic.BaseModel):\n    name: str\n"
    )
    for schema in ("s.yaml", "s.py:Named"):
        assert parse_json_lines(run_extract("in.csv", "--schema", schema)[1]) == EXPECTED_RECORDS
    assert "one of: Named" in run_extract("in.csv", "--schema", "s.py:Other")[2]


def test_expected_option_reports_accuracy_and_confidence(run_extract, tmp_path):
    rows = [{"text": text, "right": {"name": "p"}} for text in "pppq"]
    (tmp_path / "x.jsonl").write_text("\n".join(map(json.dumps, rows)))
    _, output, log = run_extract(
        "x.jsonl", "--expected", "right", "--confidence", "--examples", "x.jsonl"
    )
    assert '4 name: expected "p", got "q"' in log
    assert "75.0%  3 of 4" in log and "confidence of incorrect fields" in log
    assert parse_json_lines(output)[0]["confidence"].keys() == {"/name"}


@pytest.mark.parametrize("name", ["out.jsonl", "out.csv"])
@pytest.mark.slow
def test_resume_after_truncation_at_any_offset_restores_output(run_extract, tmp_path, name):
    run_extract("in.csv", "-o", name)
    complete_output = (tmp_path / name).read_bytes()
    for size in [
        *range(0, len(complete_output), 3),
        len(complete_output) - 1,
        len(complete_output),
    ]:
        (tmp_path / name).write_bytes(complete_output[:size])
        exit_status, _, log = run_extract("in.csv", "-o", name)
        assert (exit_status, (tmp_path / name).read_bytes()) == (1, complete_output), log
        assert "3 rows: 2 ok" in log


def test_run_resumes_after_limit(run_extract, tmp_path):
    assert run_extract("in.csv", "-o", "out", "--limit", "1")[0] == 0
    assert "resuming after 1 rows" in run_extract("in.csv", "-o", "out")[2]
    run_extract("in.csv", "-o", "out", "--limit", "1")
    assert read_records(tmp_path / "out") == EXPECTED_RECORDS


@pytest.mark.parametrize(
    ("file_name", "content", "arguments", "message"),
    [
        ("in.csv", VALID_CSV + "d,p\n", [], "the input changed"),
        ("s.json", json.dumps(NAME_SCHEMA | {"title": "New"}), [], "the schema changed"),
        ("m.gguf", "other weights", [], "the model changed"),
        ("other", "", ["--instructions", "Be brief."], "the prompt changed"),
        ("other", "", ["--confidence"], "columns changed"),
        ("out", "my own notes", [], "cannot parse the existing output"),
        ("out.constrain-state", '{"format": 3}', [], "later release"),
        ("out.constrain-state", "{", [], "damaged"),
    ],
)
def test_resume_fails_after_incompatible_change(
    run_extract, tmp_path, file_name, content, arguments, message
):
    run_extract("in.csv", "-o", "out", "--limit", "1")
    (tmp_path / file_name).write_text(content, encoding="utf-8")
    original_output = (tmp_path / "out").read_bytes()
    exit_status, _, log = run_extract("in.csv", "-o", "out", *arguments)
    assert (exit_status, (tmp_path / "out").read_bytes()) == (2, original_output) and message in log
    assert run_extract("in.csv", "-o", "out", "--overwrite", *arguments)[0] == 1


def test_resume_accepts_state_format_1(run_extract, tmp_path):
    """The stored state file is a compatibility fixture and must not be regenerated."""
    shutil.copy(
        Path(__file__).parents[1] / "data" / "state-format-1.json", tmp_path / "out.constrain-state"
    )
    (tmp_path / "out").write_text(json.dumps(EXPECTED_RECORDS[0]) + "\n")
    assert "resuming after 1 rows" in run_extract("in.csv", "-o", "out")[2]
    assert read_records(tmp_path / "out") == EXPECTED_RECORDS


@pytest.mark.parametrize("extra_arguments", [[], ["--update"]])
def test_resume_adds_current_columns_to_legacy_csv(run_extract, tmp_path, extra_arguments):
    run_extract("in.csv", "-o", "out.csv")
    state_path = tmp_path / "out.csv.constrain-state"
    fingerprints = json.loads(state_path.read_text())["made_from"]
    state_path.write_text(json.dumps({"format": 1, "made_from": fingerprints}))
    current_header = (tmp_path / "out.csv").read_text().splitlines()[0].split(",")
    legacy_csv = "id,status,value,error,value.name,raw_text,raw_output\r\n"
    legacy_csv += 'a,ok,"{""name"": ""old""}",,old,,\r\n'
    (tmp_path / "out.csv").write_text(legacy_csv, newline="")
    assert run_extract("in.csv", "-o", "out.csv", *extra_arguments)[0] == 1
    header, first_row, *other_rows = csv.reader(io.StringIO((tmp_path / "out.csv").read_text()))
    assert header == current_header
    assert first_row[:7] == ["a", "ok", '{"name": "old"}', "", "old", "", ""]
    assert [len(row) for row in (first_row, *other_rows)] == [len(header)] * 3


def test_overruled_values_are_stored_and_counted(run_extract, tmp_path):
    max_length_schema = {
        "properties": {"name": {"type": "string", "maxLength": 9}},
        "required": ["name"],
    }
    (tmp_path / "s.json").write_text(json.dumps(max_length_schema))
    _, output, log = run_extract("in.csv")
    assert [list(json.loads(line).get("overruled", ())) for line in output.splitlines()] == [
        [],
        ["/name"],
        [],
    ]
    assert "1 with an overruled value" in log
    for _ in range(2):
        assert "1 with an overruled value" in run_extract("in.csv", "-o", "out.csv")[2]


def test_date_order_option_disambiguates_date(run_extract, tmp_path):
    date_schema = {
        "properties": {"name": {"type": "string", "format": "date"}},
        "required": ["name"],
    }
    (tmp_path / "s.json").write_text(json.dumps(date_schema))
    (tmp_path / "in.csv").write_text("text\n03/04/2021\n")
    assert "--date-order" in run_extract("in.csv")[1]
    assert "2021-04-03" in run_extract("in.csv", "--date-order", "dmy")[1]


def test_check_command_runs_without_model(run_cli, tmp_path):
    (tmp_path / "g.gbnf").write_text('root ::= "a" | b')
    assert "/properties/name  description  annotation" in run_cli("check", "s.json")[1]
    assert run_cli("check", "--regex", "a+")[:2] == (0, "(root)  regex  masked\n")
    assert run_cli("check", "g.gbnf") == (
        2,
        "",
        "constrain: line 1, column 16: the rule b is not defined\n",
    )


@pytest.mark.filterwarnings("always")
def test_generate_command_prints_output_and_exit_status(run_cli):
    assert run_cli("generate", "p", "--schema", "s.json")[:2] == (0, '{"name": "p"}\n')
    output = run_cli("generate", "--choice", '{"name": "?"}', "--json", stdin=b"?")[1]
    assert json.loads(output)["value"] == '{"name": "?"}'
    exit_status, _, log = run_cli("generate", "q" * 99, "--schema", "s.json", "--max-tokens", "20")
    assert exit_status == 1 and "max_tokens ran out" in log


def test_instructions_option_accepts_file(run_extract, tmp_path):
    (tmp_path / "notes.txt").write_text("Be brief.\n", encoding="utf-16")
    run_extract("in.csv", "-o", "out", "--limit", "1", "--instructions", "Be brief.")
    assert "resuming" in run_extract("in.csv", "-o", "out", "--instructions", "notes.txt")[2]
    assert "absent.txt does not exist" in run_extract("in.csv", "--instructions", "absent.txt")[2]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("x.tsv", b'id\ttext\n1\t"Hello\n2\tb\n3\tscreen 27"\n', "lines 2 to 4 are one row"),
        ("x.csv", b"id,text,note\n1,Send 12, not 20,\n2,c,\n", "is a quote missing"),
        ("x.csv", b"Orders,March\nid,text\n1,p\n", "for the header"),
        ("x.csv", "text\n“Zoë” – 5 €\n".encode("cp1252"), "as Windows-1252"),
        ("x.jsonl", b'{"id": 2, "text": "a"}\n{"text": "b"}\n', "some rows have no id"),
        ("x.json", b'[{"text": "a"}, {"text": NaN}]', "JSON has no NaN"),
    ],
)
@pytest.mark.filterwarnings("always")
def test_ambiguous_input_is_reported(run_extract, tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    assert message in "".join(run_extract(name)[1:])


def test_span_offsets_include_leading_whitespace(run_extract, tmp_path):
    (tmp_path / "x.csv").write_text("id,text\n1,   Ada\n")
    assert parse_json_lines(run_extract("x.csv")[1])[0]["spans"] == {"/name": [3, 6]}


def test_xlsx_uncached_formula_and_truncated_file_are_reported(run_extract, tmp_path):
    workbook = openpyxl.Workbook()
    for row in [*[[None]] * 60, ["text"], ["a"], ['=A62&"x"']]:
        workbook.active.append(row)
    workbook.save(tmp_path / "x.xlsx")
    first_row, second_row = parse_json_lines(run_extract("x.xlsx")[1])
    assert first_row["status"] == "ok" and "no saved result" in second_row["error"]
    (tmp_path / "x.xlsx").write_bytes((tmp_path / "x.xlsx").read_bytes()[:900])
    assert "x.xlsx is damaged" in run_extract("x.xlsx")[2]


def test_partitioned_parquet_preserves_timestamps(run_extract, tmp_path):
    timestamps = pyarrow.array([1_700_000_000_123_456_789, 10**18], pyarrow.timestamp("ns"))
    table = pyarrow.table({"text": ["p", "q"], "at": timestamps, "year": [2025, 2026]})
    pyarrow.parquet.write_to_dataset(table, tmp_path / "parts", partition_cols=["year"])
    (tmp_path / "parts" / "_SUCCESS").touch()
    records = parse_json_lines(run_extract("parts", "--keep", "at,year")[1])
    assert [(record["value"]["name"], record["at"], record["year"]) for record in records] == [
        ("p", "2023-11-14T22:13:20.123456789", 2025),
        ("q", "2001-09-09T01:46:40", 2026),
    ]


def test_schema_accepts_numeric_title(run_extract, tmp_path):
    (tmp_path / "s.yaml").write_text("title: 2026\nproperties:\n  name: {type: string, title: 1}\n")
    assert parse_json_lines(run_extract("in.csv", "--schema", "s.yaml")[1]) == EXPECTED_RECORDS


@pytest.mark.parametrize(
    ("fields", "text", "expected_value"),
    [
        ("name", "p", "p"),
        (" name : number ,", "2.480,75", 2480.75),
        ("name:date", "19 FEB 2017", "2017-02-19"),
        ("name:date", "none", None),
        ("name:paid|past due", "past due", "past due"),
    ],
)
def test_fields_option_parses_scalar_types(run_cli, fields, text, expected_value):
    _, output, _ = run_cli(
        "extract", "-", "--format", "lines", "--fields", fields, stdin=text.encode()
    )
    assert parse_json_lines(output)[0]["value"] == {"name": expected_value}


def test_fields_type_own_sets_own_words_keyword(run_cli, tmp_path):
    run_cli("extract", "in.csv", "--fields", "gist:own", "--limit", "0", "-o", "out")
    schema = json.loads((tmp_path / "out.constrain-state").read_text())["about"]["schema"]
    assert schema["properties"]["gist"]["x-own-words"]


@pytest.mark.parametrize("fields", ["a:list", "a[]", "a:integer[]", "a:list[x|y]"])
def test_fields_option_parses_list_types(run_cli, fields):
    _, output, _ = run_cli(
        "extract", "-", "--format", "lines", "--fields", fields, "--max-tokens", "9", stdin=b"p"
    )
    assert isinstance(parse_json_lines(output)[0]["value"]["a"], list)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ("a:money", "unknown type"),
        ("a,a", "unique, non-empty name"),
        ("a[b", "brackets"),
        (",", "a list"),
    ],
)
def test_invalid_fields_option_reports_cause(run_cli, fields, message):
    assert message in run_cli("extract", "in.csv", "--fields", fields)[2]


def test_fields_option_parses_descriptions_and_object_lists(run_cli, tmp_path):
    fields = """total:number "with tax, in [EUR]", lines[what 'its name', state:paid|due]"""
    run_cli("extract", "in.csv", "--fields", fields, "--limit", "0", "-o", "out")
    total, lines = json.loads((tmp_path / "out.constrain-state").read_text())["about"]["schema"][
        "properties"
    ].values()
    assert total == {"type": ["number", "null"], "description": "with tax, in [EUR]"}
    assert lines["items"]["properties"] == {
        "what": {"type": ["string", "null"], "description": "its name"},
        "state": {"enum": ["paid", "due", None]},
    }


def test_jsonl_with_array_rows_is_rejected(run_extract, tmp_path):
    (tmp_path / "x.jsonl").write_text('["a", "p"]\n["b", "q"]\n')
    exit_status, output, log = run_extract("x.jsonl")
    assert (exit_status, output) == (2, "") and "a JSON list" in log
