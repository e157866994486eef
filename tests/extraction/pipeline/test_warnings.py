"""Tests of the warnings that make a record's status "doubtful"."""

import datetime
import json

import numpy as np
import pydantic
import pytest

import constrain
from support.scripted_model import ScriptedModel, create_fixed_reply_model, create_logits_function

TEXT = "Acme Ltd billed three desks. Subtotal 1,250.00, refund 40.00-, on 5 March 2021."


def extract_field(field_schema, value, text=TEXT, **options):
    schema = {"type": "object", "properties": {"a": field_schema}, "required": ["a"]}
    (record,) = constrain.extract(
        create_fixed_reply_model(json.dumps({"a": value})), schema, [text], **options
    )
    return record


@pytest.mark.parametrize(
    ("field_schema", "value", "expected_warning"),
    [
        ({"type": "string"}, "Bolt Ltd", "not in the text"),
        ({"type": "string"}, "250.00", "not in the text"),
        ({"type": "number"}, 250.0, "not in the text"),
        ({"type": "integer"}, 99, "not in the text"),
        ({"type": "number"}, 40, "the other sign"),
        ({"type": "string", "format": "date"}, "2021-04-05", "not in the text"),
    ],
)
def test_ungrounded_value_is_retained_with_warning(field_schema, value, expected_warning):
    record = extract_field(field_schema, value)
    assert (record.status, record.value) == ("doubtful", {"a": value})
    assert expected_warning in record.to_dict()["doubts"]["/a"]


@pytest.mark.parametrize(
    ("field_schema", "value", "source_text"),
    [
        ({"type": "string"}, "ACME LTD.", "Acme Ltd"),
        ({"type": "number"}, 1250, "1,250.00"),
        ({"type": "number"}, -40, "40.00"),
        ({"type": "string", "format": "date"}, "2021-03-05", "5 March 2021"),
    ],
)
def test_reformatted_value_has_source_span(field_schema, value, source_text):
    record = extract_field(field_schema, value)
    assert record.status == "ok" and TEXT[slice(*record.spans["/a"])] == source_text


@pytest.mark.parametrize(
    ("field_schema", "value"),
    [
        ({"type": "string"}, "A firm sent a bill for furniture."),
        ({"type": "string"}, "furniture"),
        ({"type": "string", "x-own-words": True}, "Office Supplies"),
        ({"enum": ["Paid", "Due"]}, "Due"),
        ({"type": "integer"}, 3),
        ({"type": "integer", "x-own-words": True}, 115),
    ],
)
def test_summary_label_and_count_require_no_span(field_schema, value):
    assert extract_field(field_schema, value).status == "ok"


def test_examples_mark_field_as_abstractive():
    examples = [("From Spain", {"a": "ES"}), ("From Peru", {"a": "PE"})]
    assert extract_field({"type": "string"}, "DE", "From Germany").status == "doubtful"
    assert extract_field({"type": "string"}, "DE", "From Germany", examples=examples).status == "ok"


@pytest.mark.parametrize("null_text", ["null", ""])
def test_quoted_null_is_converted_to_null(null_text):
    assert extract_field({"type": ["string", "null"]}, null_text).value == {"a": None}


def test_distorted_value_produces_warning():
    record = extract_field({"type": "string", "maxLength": 4}, "Acme Ltd")
    assert record.value == {"a": "Acme"} and list(record.doubts) == ["/a"]


class Line(pydantic.BaseModel):
    price: float


class Bill(pydantic.BaseModel):
    day: datetime.date
    lines: list[Line]
    total: float

    @pydantic.model_validator(mode="after")
    def validate_total(self):
        if sum(line.price for line in self.lines) != self.total:
            raise ValueError("the lines do not add up")
        return self


def extract_bill(day, total):
    reply = {"day": day, "lines": [{"price": "1.234,50"}], "total": total}
    (record,) = constrain.extract(
        create_fixed_reply_model(json.dumps(reply)), Bill, [f"{day} 1.234,50 {total}"]
    )
    return record


def test_validator_failure_retains_typed_value():
    assert extract_bill("24/06/2018", "1.234,50").status == "ok"
    record = extract_bill("24/06/2018", "9,00")
    assert (record.value.day, record.value.lines) == (
        datetime.date(2018, 6, 24),
        [Line(price=1234.5)],
    )
    assert record.status == "doubtful" and "do not add up" in record.doubts[""]


def test_ambiguous_date_nulls_only_that_field():
    record = extract_bill("03/04/2021", "1.234,50")
    assert record.to_dict()["value"] == {"day": None, "lines": [{"price": 1234.5}], "total": 1234.5}
    assert list(record.doubts) == ["/day"]


def extract_with_competing_replies(properties, text, *replies, logit_margins=(0,)):
    """Extract with a model that scores each of `replies`, reduced by its logit margin."""
    logits_functions = [
        create_logits_function(lambda _, reply=reply: json.dumps(reply)) for reply in replies
    ]

    def compute_logits(tokens):
        return np.max(
            [
                logits_function(tokens) - margin
                for logits_function, margin in zip(logits_functions, logit_margins, strict=True)
            ],
            0,
        )

    schema = {"type": "object", "properties": properties, "required": list(properties)}
    (record,) = constrain.extract(ScriptedModel(compute_logits), schema, [text])
    return record


NULLABLE_STRING = {"type": ["string", "null"]}


def test_low_confidence_warning_names_runner_up():
    record = extract_with_competing_replies(
        {"to": NULLABLE_STRING},
        "Xiu and Quinn",
        {"to": "Xiu"},
        {"to": "Quinn"},
        logit_margins=(0, 0.4),
    )
    assert record.doubts == {"/to": 'the model was only 60% sure of this; it nearly wrote "Quinn…"'}


def test_uncertain_null_is_penalized_in_first_field_and_warns_in_later_field():
    properties = {"to": NULLABLE_STRING, "by": NULLABLE_STRING}
    replies = [{"to": None, "by": None}, {"to": "Xiu", "by": None}]
    # Because null is the longer token, the scripted model gives it a logit 24 higher.
    logit_margins = (23.6, 0)
    assert (
        extract_with_competing_replies(
            properties, "Xiu, Quinn", *replies, logit_margins=logit_margins
        ).value["to"]
        == "Xiu"
    )
    record = extract_with_competing_replies(
        properties,
        "Xiu, Quinn",
        replies[1],
        {"to": "Xiu", "by": "Quinn"},
        logit_margins=logit_margins,
    )
    assert record.value["by"] is None and "may state a value" in record.doubts["/by"]


@pytest.mark.parametrize(
    ("properties", "text", "value", "expected_warning"),
    [
        ({"to": NULLABLE_STRING}, "Hello.", {"to": None}, "nothing was found"),
        (
            {"to": NULLABLE_STRING, "by": NULLABLE_STRING},
            "Xiu",
            {"to": "Xiu", "by": "Xiu"},
            "the same words",
        ),
        ({"sum": {"type": "number"}}, "Summe 4 217,60", {"sum": 4}, "only a part of 4 217,60"),
        (
            {"code": NULLABLE_STRING | {"description": "A format"}},
            "INV-1",
            {"code": "INV-9"},
            "not in the text",
        ),
    ],
)
def test_quality_checks_produce_warnings(properties, text, value, expected_warning):
    assert expected_warning in " ".join(
        extract_with_competing_replies(properties, text, value).doubts.values()
    )


def test_time_includes_pm_suffix_and_span_follows_label():
    properties = {"at": {"type": "string", "format": "time-local"}, "total": {"type": "number"}}
    text = "At 7:45 pm\nLamp 49.99\nTotal 49.99"
    record = extract_with_competing_replies(properties, text, {"at": "7:45", "total": 49.99})
    assert (record.value["at"], record.spans["/total"][0]) == ("19:45:00", text.rindex("49.99"))


def test_span_bias_allows_confident_number_rewrite():
    record = extract_with_competing_replies(
        {"at": NULLABLE_STRING}, "At 4:00 pm", {"at": "16:00"}, {"at": "4:00"}, logit_margins=(0, 2)
    )
    assert record.value == {"at": "16:00"}
