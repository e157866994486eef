"""Distortion detection compares numbers in local formats by their values."""

import json
from decimal import Decimal

import pytest
from pydantic import BaseModel, Field

import constrain
from constrain.faithfulness.equivalence import contains_numeral, is_equivalent
from support.scripted_model import (
    CHAT_MESSAGES,
    ScriptedModel,
    create_fixed_reply_model,
    create_logits_function,
)


class Payment(BaseModel):
    amount: float = Field(le=2000)


@pytest.mark.parametrize("numeral", ["1.234,56", "1 234,56", "1\u202f234,56", "1'234.56"])
def test_local_format_is_equivalent_only_to_its_value(numeral):
    assert is_equivalent(numeral, "1234.56")
    assert is_equivalent("1234.56", numeral)
    for distorted_text in ("123456", "1.23456", "1.234", "1234", "-1234.56"):
        assert not is_equivalent(numeral, distorted_text)


def test_comma_after_single_zero_is_decimal_separator():
    assert is_equivalent("0,125", "0.125")
    assert not is_equivalent("0,125", "125")


@pytest.mark.parametrize(
    ("text", "numeral", "expected_result"),
    [
        ("1234.56 EUR", "1.234,56", True),
        ("1 234,56 EUR", "1234.56", True),
        ("2018-06-24", "24.06.2018", True),
        ("1.234,56", "234", False),
        ("56 1 234", "1.234,56", False),
        ("1.23 of 1234.56", "1.234,56", False),
    ],
)
def test_numeral_is_matched_by_value(text, numeral, expected_result):
    assert contains_numeral(text, numeral) is expected_result


def generate_amount(amount_text):
    """Return the amount in the output of a model that generates `amount_text` in a JSON object."""
    properties = {"a": {"type": "number"}, "b": {"type": "string"}}
    schema = {"type": "object", "properties": properties, "required": ["a", "b"]}
    model = create_fixed_reply_model(f'{{"a": {amount_text}, "b": "x"}}')
    return constrain.generate(model, schema, CHAT_MESSAGES, temperature=0).value["a"]


@pytest.mark.parametrize(
    ("numeral", "expected_value"),
    [
        ("1.234,56", "1234.56"),
        ("1 234,56", "1234.56"),
        ("-12 345 678", "-12345678"),
        ("1\u00a0234", "1234"),
        ("1\u202f234,56", "1234.56"),
        ("1'234.5", "1234.5"),
        ("1’234", "1234"),
    ],
)
def test_number_truncated_at_group_separator_raises(numeral, expected_value):
    with pytest.raises(constrain.SpoiledValue, match=r"^/a: ") as exception_info:
        generate_amount(numeral)
    assert exception_info.value.spoils[0].meant == Decimal(expected_value)


@pytest.mark.parametrize("numeral", ["1 234", "1\u202f234", "1'234"])
def test_regex_number_truncated_at_group_separator_raises(numeral):
    model = create_fixed_reply_model(f"{numeral} people")
    with pytest.raises(constrain.SpoiledValue, match="234"):
        constrain.generate(
            model, constrain.regex("[0-9]+"), CHAT_MESSAGES, temperature=0, answer_first=False
        )


@pytest.mark.parametrize("amount_text", ["12 ", "12 EUR", "12\u202f€"])
def test_space_without_digit_group_after_number_is_not_distortion(amount_text):
    assert generate_amount(amount_text) == 12


def request_payment(prompt, first_amount, retry_amount):
    """Call a model that generates `first_amount`, and `retry_amount` after the error message."""

    def generate_answer(conversation):
        is_retry = "maximum" in conversation.partition("<assistant>")[2]
        return json.dumps({"amount": retry_amount if is_retry else first_amount})

    model = ScriptedModel(create_logits_function(generate_answer))
    return constrain.returns(model, Payment, temperature=0)(lambda: prompt)()


@pytest.mark.parametrize("numeral", ["2.345,5", "2 345,50", "2'345.50"])
def test_retry_cannot_replace_local_format_number_of_prompt(numeral):
    with pytest.raises(constrain.SpoiledValue) as exception_info:
        request_payment(f"Pay {numeral} EUR.", first_amount=2345.5, retry_amount=1999)
    assert exception_info.value.spoils[0].meant == Decimal("2345.5")


def test_retry_cannot_replace_list_item_that_resembles_digit_group():
    with pytest.raises(constrain.SpoiledValue):
        request_payment("Pay the last of 1.250,3000.", first_amount=3000, retry_amount=1999)


def test_retry_can_return_local_format_number_at_maximum():
    assert (
        request_payment("Pay 2.000,00 EUR.", first_amount=200000, retry_amount=2000).amount == 2000
    )
