"""Tests of verbatim copying and conversion of dates, times, durations and amounts."""

import datetime
import json
import random
from decimal import Decimal

import pydantic
import pytest

import constrain
from support.scripted_model import (
    ScriptedModel,
    create_fixed_reply_model,
    create_logits_function,
    get_last_user_text,
)

DATE_SCHEMA = {"type": "string", "format": "date"}
NUMBER_SCHEMA = {"type": "number"}


def create_copying_model():
    """Return a model that copies the first line of each text into the field `a`."""
    return ScriptedModel(
        create_logits_function(
            lambda prompt: json.dumps(
                {"a": get_last_user_text(prompt).split("\n")[0]}, ensure_ascii=False
            )
        )
    )


def extract_field(field_schema, text, model=None, **options):
    schema = {"type": "object", "properties": {"a": field_schema}, "required": ["a"]}
    (record,) = constrain.extract(model or create_copying_model(), schema, [text], **options)
    return record


@pytest.mark.parametrize(
    ("field_type", "text", "expected"),
    [
        ("date", "24/06/2018", "2018-06-24"),
        ("date", "6/24/18\nin 2018", "2018-06-24"),
        ("date", "19 FEB 2017", "2017-02-19"),
        ("date", "30.09.2022", "2022-09-30"),
        ("date", "August 3, 2009", "2009-08-03"),
        ("date", "3. März 2021", "2021-03-03"),
        ("date", "2021/03/04", "2021-03-04"),
        ("date", "2021-03-04", "2021-03-04"),
        ("date", "04/04/2021", "2021-04-04"),
        ("date", "03/04/2021\npaid on 25/04/2021", "2021-04-03"),
        ("date", "03/04/2021\npaid on 04/25/2021", "2021-03-04"),
        ("time-local", "7:45 pm", "19:45:00"),
        ("time-local", "7.45", "07:45:00"),
        ("time", "19:45 +0200", "19:45:00+02:00"),
        ("date-time-local", "Mon, 15 Mar 2021 23:30:00 -0800", "2021-03-15T23:30:00"),
        ("duration", "3 years", "P3Y"),
        ("duration", "1 hour 30 minutes", "PT1H30M"),
        ("number", "2.480,75", 2480.75),
        ("number", "RM 2,480.75", 2480.75),
        ("number", "1 234,5 €", 1234.5),
        ("number", "CHF 1'234.50", 1234.5),
        ("number", "$2,480\nCall 212.555.0148", 2480),
        ("number", "1.234 €\nsiehe 2.1", 1234),
        ("number", "€ 189,00-", -189),
        ("number", "\N{EN DASH}12.50", -12.5),
        ("number", "1½", 1.5),
        ("number", "2 3/4", 2.75),
        ("number", "Rs.500", 500),
        ("number", "12,34,567.50", 1234567.5),
        ("number", "2.480\nand 12,50 more", 2480),
        ("number", "0,125", 0.125),
        ("number", "3.142\nor 3.14", 3.142),
        ("number", "-$5.20", -5.2),
        ("number", "(5.20)", -5.2),
    ],
)
def test_copied_text_is_converted(field_type, text, expected):
    record = extract_field(
        NUMBER_SCHEMA if field_type == "number" else {"type": "string", "format": field_type}, text
    )
    assert (record.status, record.value, record.doubts) == ("ok", {"a": expected}, {})


@pytest.mark.parametrize(
    "model", [None, create_fixed_reply_model('{"a": "2021-03-04"}')], ids=["copies", "converts"]
)
def test_ambiguous_date_requires_date_order(model):
    record = extract_field(DATE_SCHEMA, "03/04/2021", model)
    assert record.value == {"a": None} and "--date-order" in record.doubts["/a"]
    assert extract_field(DATE_SCHEMA, "03/04/2021", model, date_order="DMY").value == {
        "a": "2021-04-03"
    }
    assert extract_field(DATE_SCHEMA, "03/04/2021", model, date_order="MDY").value == {
        "a": "2021-03-04"
    }
    with pytest.raises(constrain.InvalidOption, match="date_order"):
        extract_field(DATE_SCHEMA, "a", date_order="dmy?")


def test_amount_over_maximum_warns_without_retry():
    model = ScriptedModel(
        create_logits_function(lambda prompt: f'{{"a": "{7 if "rejected" in prompt else 74.5}"}}')
    )
    record = extract_field(NUMBER_SCHEMA | {"maximum": 60}, "74.5", model)
    assert record.value == {"a": 74.5} and "the maximum of 60" in record.doubts["/a"]


@pytest.mark.parametrize(
    ("source_text", "value", "status"),
    [("three", 3, "ok"), ("ninety", 90, "doubtful"), ("a few", 3, "doubtful")],
)
def test_number_word_warns_unless_small_count(source_text, value, status):
    def generate_reply(prompt):
        return json.dumps({"a": value if "Convert" in prompt else source_text})

    record = extract_field(
        {"type": "integer"},
        f"Send {source_text} pens.",
        ScriptedModel(create_logits_function(generate_reply)),
    )
    assert (record.value, record.status) == ({"a": value}, status)


@pytest.mark.parametrize("source_text", ["three", "1.5 million", "Sub-total 7"])
def test_unparsable_number_is_converted_by_model(source_text):
    def generate_reply(prompt):
        is_copy_request = "as the text writes it" in prompt
        return json.dumps(
            {"a": source_text, "b": "24/06/2018"}
            if is_copy_request
            else {"a": 3, "b": "2000-01-01"}
        )

    schema = {
        "type": "object",
        "properties": {"a": NUMBER_SCHEMA, "b": DATE_SCHEMA},
        "required": ["a", "b"],
    }
    (record,) = constrain.extract(
        ScriptedModel(create_logits_function(generate_reply)), schema, [source_text]
    )
    assert record.value == {"a": 3, "b": "2018-06-24"}
    assert "the model converted it" in record.doubts["/a"]


class Lap(pydantic.BaseModel):
    time: datetime.timedelta
    fee: Decimal | None


class Race(pydantic.BaseModel):
    start: datetime.datetime = pydantic.Field(description="When it began")
    day: datetime.date | None
    laps: list[Lap]
    runners: int


def test_nested_python_types_are_converted():
    reply = {"start": "19 FEB 2017 7:45 pm", "day": None}
    reply |= {"laps": [{"time": "9.58 s", "fee": "1.200,50"}], "runners": 8}
    prompts = set()
    model = ScriptedModel(
        create_logits_function(lambda prompt: prompts.add(prompt) or json.dumps(reply))
    )
    example = Race(start=datetime.datetime(2001, 2, 3), day=None, laps=[], runners=1)
    (record,) = constrain.extract(model, Race, ["text"], examples=[("other", example)])
    assert record.value == Race(
        start=datetime.datetime(2017, 2, 19, 19, 45),
        day=None,
        laps=[Lap(time=datetime.timedelta(seconds=9.58), fee=Decimal("1200.50"))],
        runners=8,
    )
    assert "When it began; a date and time, exactly as the text writes it" in prompts.pop()


def test_forced_completion_leaves_date_null():
    fields = {"note": {"type": "string"}, "day": DATE_SCHEMA}
    schema = {"type": "object", "properties": fields, "required": list(fields)}
    model = create_fixed_reply_model(json.dumps({"note": "q" * 99}))
    (record,) = constrain.extract(model, schema, ["a"], max_tokens=40, retries=0)
    assert record.value["day"] is None and "closed" in record.doubts[""]


def test_masked_value_is_listed_in_record():
    record = extract_field(
        {"type": "integer", "maximum": 60}, "74", create_fixed_reply_model('{"a": 74}')
    )
    assert list(record.overruled) == list(record.to_dict()["overruled"]) == ["/a"]


@pytest.mark.parametrize(
    ("field_type", "text", "expected", "expected_warning"),
    [
        ("date", "19-FEB-17", "2017-02-19", "century"),
        ("date", "15/03/62", "1962-03-15", "century"),
        ("date", "03/04/2021\nSort code 09-25-45", None, "--date-order"),
        ("time", "7:45 pm", "19:45:00Z", "time zone"),
        ("date-time-local", "26 June 2018", "2018-06-26T00:00:00", "time of day"),
        ("number", "2,480", None, "thousands"),
        ("number", "$3.499", None, "thousands"),
    ],
)
def test_ambiguous_or_incomplete_value_produces_warning(
    field_type, text, expected, expected_warning
):
    record = extract_field(
        NUMBER_SCHEMA if field_type == "number" else {"type": "string", "format": field_type}, text
    )
    assert record.value == {"a": expected} and expected_warning in record.doubts["/a"]


def create_follow_up_model(source_text, value):
    """Return a model that replies to a copy request with `source_text`, and otherwise `value`."""

    def generate_reply(prompt):
        is_copy_request = "as the text writes it" in prompt
        return json.dumps({"a": source_text if is_copy_request else value}, ensure_ascii=False)

    return ScriptedModel(create_logits_function(generate_reply))


@pytest.mark.parametrize(
    ("field_type", "source_text", "misparsed_value", "expected"),
    [("integer", "12,500", 12, 12500), ("number", "$1,250", 1.25, 1250), ("number", "1½", 1, 1.5)],
)
def test_misparsed_number_is_corrected_by_copy_request(
    field_type, source_text, misparsed_value, expected
):
    record = extract_field(
        {"type": field_type},
        f"It is {source_text} in all",
        create_follow_up_model(source_text, misparsed_value),
    )
    assert (record.status, record.value, record.written) == (
        "ok",
        {"a": expected},
        {"/a": source_text},
    )


def test_computed_number_is_not_replaced_by_copy():
    record = extract_field(NUMBER_SCHEMA, "It takes 2 hours", create_follow_up_model("2", 120))
    assert record.value == {"a": 120} and "not in the text" in record.doubts["/a"]


@pytest.mark.parametrize("source_text", ["the fifth of March, 2020", "5 มีนาคม 2563"])
def test_unparsable_date_is_converted_by_model(source_text):
    record = extract_field(
        DATE_SCHEMA, source_text, create_follow_up_model(source_text, "2020-03-05")
    )
    assert (record.status, record.value) == ("doubtful", {"a": "2020-03-05"})


@pytest.mark.parametrize("seed", range(20))
def test_amount_round_trips_in_random_locale_format(seed):
    rng = random.Random(seed)
    amount = Decimal(rng.randrange(1, 10**9)) / 100 * rng.choice([1, -1])
    group_separator, decimal_separator = rng.choice([",.", ".,", " ,", "'.", ("", ","), "\u202f,"])
    digits = f"{abs(amount):,.2f}".translate(
        {ord(","): group_separator, ord("."): decimal_separator}
    )
    signed_text = rng.choice(["-{}", "{}-", "({})"] if amount < 0 else ["{}"]).format(digits)
    record = extract_field(NUMBER_SCHEMA, rng.choice(["{}", "€ {}", "{} EUR"]).format(signed_text))
    assert (record.status, record.value) == ("ok", {"a": float(amount)})
