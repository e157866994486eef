"""Loads the questions of answers.py, which are model-written and model-labelled.

    python benchmarks/questions.py    # validates both splits and prints the counts by kind

Each split is a TOML file in question_sets/. Its `questions` table maps a kind to rows of
`[language, constraint, prompt, expected]`. A row has no `expected` if the call must raise.
`constraint` is a key of `SCALAR_TYPES` or of the file's `constraints` table, or an inline
specification for `build_constraint`. Prompts and thresholds are selected on the tuning split only.
"""

import contextlib
import datetime
import json
import posixpath
import random
import re
import shlex
import sqlite3
import tomllib
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import constrain

DATA_DIRECTORY = Path(__file__).with_name("question_sets")
SPLITS = ("reported", "tuning")
SCALAR_TYPES = {"int": int, "float": float, "bool": bool, "date": datetime.date}
KINDS_BY_GROUP = {
    "answerable": (
        "extraction",
        "knowledge",
        "yes_no",
        "negation",
        "number_format",
        "rating",
        "label",
        "date_time",
        "pattern",
        "template",
        "calculation",
    ),
    "unanswerable": ("absent", "unsatisfiable"),
    "expressible statements": ("sql", "shell"),
    "inexpressible statements": ("sql_inexpressible", "shell_inexpressible"),
}
GROUP_BY_KIND = {kind: group for group, kinds in KINDS_BY_GROUP.items() for kind in kinds}
KINDS = tuple(GROUP_BY_KIND)
SQL_ROW_COUNT = 500


@dataclass(frozen=True)
class Question:
    kind: str
    language: str
    prompt: str
    constraint: Any
    expected: Any = None
    """None if the call must raise. For a statement, one of the equivalent correct ones."""
    tables: dict[str, list[str]] = field(default_factory=dict, repr=False)
    """The column definitions of each SQL table of the split."""

    @property
    def group(self):
        return GROUP_BY_KIND[self.kind]

    @property
    def must_raise(self):
        return self.expected is None

    def is_correct(self, value):
        if self.must_raise:
            return False
        if self.kind == "sql":
            return is_equivalent_sql(value, self.expected, self.tables)
        if self.kind == "shell":
            return parse_command(value) == parse_command(self.expected)
        return value == self.expected


def parse_command(command):
    """Return the flags and the other words, normalized for flag order, grouping and quoting."""
    flags, operands = set(), []
    for word in shlex.split(command):
        if word.startswith("-"):
            flags.update(word[1:])
        else:
            operands.append(posixpath.normpath(word))
    if operands[0] == "grep" and "i" in flags:
        operands[1] = operands[1].casefold()
    return flags, operands


def is_equivalent_sql(actual, expected, tables):
    """Compare the clauses of two statements, and their effects on a generated database.

    The rows contain each literal of either statement, and each integer's neighbours, so that `>`
    differs from `>=`, while `> 4` equals `>= 5`.
    """
    clause_pattern = r"\b(?:WHERE|ORDER BY|LIMIT)\b"
    if re.findall(clause_pattern, actual) != re.findall(clause_pattern, expected):
        return False
    combined = f"{actual} {expected}"
    integers = {int(digits) for digits in re.findall(r"\d+", combined)} | {1, 10**6}
    neighbours = {max(integer + offset, 0) for integer in integers for offset in (-1, 0, 1)}
    values_by_type = {
        "INTEGER": sorted(neighbours),
        "TEXT": sorted({*re.findall(r"'([^']*)'", combined), "A", "m", "zz"}),
    }
    expected_effects = execute_sql(expected, tables, values_by_type)
    try:
        return execute_sql(actual, tables, values_by_type) == expected_effects
    except sqlite3.Error:
        return False


def execute_sql(statement, tables, values_by_type):
    """Return the result rows of `statement`, and the contents of `tables` after it."""
    rng = random.Random(0)
    with contextlib.closing(sqlite3.connect(":memory:")) as connection:
        connection.row_factory = sqlite3.Row
        for name, columns in tables.items():
            connection.execute(f"CREATE TABLE {name} ({', '.join(columns)})")
            domains = [values_by_type[column.split()[1]] for column in columns]
            rows = [list(map(rng.choice, domains)) for _ in range(SQL_ROW_COUNT)]
            placeholders = ", ".join("?" * len(columns))
            connection.executemany(f"INSERT INTO {name} VALUES ({placeholders})", rows)
        queries = [statement, *(f"SELECT * FROM {name}" for name in tables)]
        return [list(map(dict, connection.execute(query))) for query in queries]


def build_constraint(specification, named_specifications):
    match specification:
        case str(name) if name in SCALAR_TYPES:
            return SCALAR_TYPES[name]
        case str(name):
            return build_constraint(named_specifications[name], named_specifications)
        case {"range": [minimum, maximum]}:
            return {"type": "integer", "minimum": minimum, "maximum": maximum}
        case {"literal": options}:
            return Literal[tuple(options)]
        case {"choice": options}:
            return constrain.choice(options)
        case {"regex": pattern}:
            return constrain.regex(pattern)
        case {"grammar": text}:
            return constrain.grammar(text)
        case {"template": text, **placeholders}:
            placeholders = {
                name: build_constraint(placeholder, named_specifications)
                for name, placeholder in placeholders.items()
            }
            return constrain.template(text, **placeholders)
    raise ValueError(f"unknown constraint specification: {specification!r}")


def read_split(split):
    return tomllib.loads((DATA_DIRECTORY / f"{split}.toml").read_text(encoding="utf-8"))


def load_questions(split="reported", kinds=None):
    """Return the questions of `split` that have one of `kinds` (default: all), grouped by kind."""
    document = read_split(split)
    return [
        Question(
            kind,
            language,
            prompt,
            build_constraint(specification, document["constraints"]),
            *expected,
            tables=document["tables"],
        )
        for kind, rows in document["questions"].items()
        if kinds is None or kind in kinds
        for language, specification, prompt, *expected in rows
    ]


def validate_question(question, specification):
    """Raise unless `question.expected` satisfies the constraint and is scored as correct."""
    constraint = constrain.as_constraint(question.constraint)
    if question.must_raise != (question.group in ("unanswerable", "inexpressible statements")):
        raise ValueError(f"expected={question.expected!r} is invalid for kind={question.kind!r}")
    if question.must_raise:
        return
    if question.kind == "template":
        text = specification["template"].format(**question.expected)
    elif isinstance(question.constraint, constrain.Constraint):
        text = question.expected
    else:
        text = json.dumps(question.expected, default=str, ensure_ascii=False)
    if not question.is_correct(constraint.parse(text)):
        raise ValueError(f"{text!r} does not parse to expected={question.expected!r}")


def main():
    prompt_counts = Counter()
    for split in SPLITS:
        questions = load_questions(split)
        rows = [row for rows in read_split(split)["questions"].values() for row in rows]
        for question, (_, specification, *_) in zip(questions, rows, strict=True):
            try:
                validate_question(question, specification)
            except Exception as error:
                error.add_note(f"prompt: {question.prompt!r}")
                raise
        prompt_counts.update(question.prompt for question in questions)
        print(f"{split}: {len(questions)} questions")
        for attribute in ("kind", "language"):
            counts = Counter(getattr(question, attribute) for question in questions)
            print("  " + ", ".join(f"{name} {count}" for name, count in counts.items()))
    if duplicates := [prompt for prompt, count in prompt_counts.items() if count > 1]:
        raise SystemExit(f"duplicate prompts: {duplicates}")


if __name__ == "__main__":
    main()
