"""Tests that small but expensive constraints compile within resource limits, or are rejected."""

import json
import sys
import tracemalloc

import pytest

import constrain
from support.scripted_model import CHAT_MESSAGES, ScriptedModel, is_allowed_by_mask

LETTERS = "abcdefghijklmnopqrstuvwxyz"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("create_constraint", "source"),
    [
        (constrain.regex, "".join(f"(?=.*{letter})" for letter in LETTERS[:16]) + ".{16,40}"),
        (constrain.regex, "".join(f"(?=.*{letter})." for letter in LETTERS) + ".{26,40}"),
        (
            constrain.json_schema,
            {"type": "string", "allOf": [{"pattern": letter} for letter in LETTERS]},
        ),
    ],
    ids=["lookaheads", "scattered lookaheads", "patterns"],
)
def test_compilation_raises_when_step_budget_is_exceeded(create_constraint, source):
    with pytest.raises(constrain.InvalidConstraint, match="steps to compile"):
        create_constraint(source)


def test_regex_enforces_eight_lookaheads():
    constraint = constrain.regex("".join(f"(?=.*{letter})" for letter in LETTERS[:8]) + ".{8,12}")
    assert is_allowed_by_mask(constraint, "hgfe-dcbaé")
    assert not is_allowed_by_mask(constraint, "hgfe-dcb")


@pytest.mark.slow
def test_exponentially_ambiguous_grammar_compiles():
    rules = (
        "".join(f'r{index} ::= r{index + 1} r{index + 1} | "x"\n' for index in range(30))
        + 'r30 ::= "a"'
    )
    assert constrain.grammar(rules).parse("xxx") == "xxx"


def test_minimum_accepts_smallest_positive_double():
    original_limit = sys.getrecursionlimit()
    sys.setrecursionlimit(1000)
    try:
        constraint = constrain.json_schema({"type": "number", "minimum": 5e-324})
    finally:
        sys.setrecursionlimit(max(original_limit, sys.getrecursionlimit()))
    assert is_allowed_by_mask(constraint, "0.001") and not is_allowed_by_mask(constraint, "0")


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("on_budget", ["raise", "close"])
@pytest.mark.slow
def test_generate_completes_long_unique_integer_array(seed, on_budget):
    item_schema = {"type": "integer", "minimum": 100, "maximum": 999}
    schema = {
        "type": "array",
        "items": item_schema,
        "minItems": 60,
        "maxItems": 60,
        "uniqueItems": True,
    }
    options = {"on_spoiled": "keep", "on_budget": on_budget, "max_tokens": 400, "seed": seed}
    assert (
        len(set(constrain.generate(ScriptedModel(), schema, CHAT_MESSAGES, **options).value)) == 60
    )


@pytest.mark.parametrize("use_yaml", [True, False])
def test_size_limit_rejects_shared_strings_without_expanding_them(tmp_path, use_yaml):
    long_string = "a" * 100_000
    schema = {"enum": [long_string] * 4000}
    if use_yaml:
        schema = tmp_path / "schema.yaml"
        schema.write_text(f"title: &a {json.dumps(long_string)}\nenum: [{'*a, ' * 4000}]")
    tracemalloc.start()
    try:
        with pytest.raises(constrain.InvalidConstraint, match="larger than 8 MB"):
            constrain.json_schema(schema)
        assert tracemalloc.get_traced_memory()[1] < 40 << 20
    finally:
        tracemalloc.stop()
