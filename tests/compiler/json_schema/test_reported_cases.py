"""Model-written regression cases, each based on a bug reported against another engine."""

import json
from pathlib import Path

import pytest

import constrain
from support.scripted_model import (
    VOCABULARY,
    can_parse,
    generate_random_output,
    is_allowed_by_mask,
    is_allowed_by_parser,
)

CASE_LINES = (Path(__file__).parents[2] / "data" / "reported-cases.jsonl").read_bytes().splitlines()
CASES = {case["id"]: case for case in map(json.loads, CASE_LINES)}
BACKREFERENCE_CASE = CASES.pop("regex-backreference")


def build_constraint(case):
    if case["kind"] == "json_schema":
        return constrain.json_schema(case["constraint"], extra_keys=True, whitespace="flexible")
    return (constrain.regex if case["kind"] == "regex" else constrain.grammar)(case["constraint"])


@pytest.mark.parametrize("case_id", CASES)
def test_mask_parse_and_parser_match_expected_validity(case_id):
    case, constraint = CASES[case_id], build_constraint(CASES[case_id])
    for text in case["accept"] + case["reject"]:
        is_valid = text in case["accept"]
        assert is_allowed_by_mask(constraint, text) == is_valid, text
        assert can_parse(constraint, text) == is_valid, text
        assert is_allowed_by_parser(constraint.parser(), text) == is_valid, text
        assert is_valid or not is_allowed_by_mask(constraint, text, VOCABULARY), text


@pytest.mark.parametrize("case_id", CASES)
@pytest.mark.slow
def test_random_logits_generate_valid_output(case_id, ignore_early_close):
    constraint = build_constraint(CASES[case_id])
    for seed in range(3):
        assert can_parse(constraint, generate_random_output(constraint, seed, max_tokens=80).text)


def test_backreference_error_names_construct():
    with pytest.raises(constrain.InvalidConstraint, match="backreference"):
        build_constraint(BACKREFERENCE_CASE)
