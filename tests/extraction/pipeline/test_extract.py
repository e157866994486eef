"""Tests of `constrain.extract` with a scripted model."""

import itertools
import json
import math
from typing import Annotated, Literal

import numpy as np
import pydantic
import pytest

import constrain
from support.scripted_model import (
    NAME_SCHEMA,
    PIECES,
    ScriptedModel,
    create_echo_model,
    create_fixed_reply_model,
    create_logits_function,
    tokenize,
)


def test_record_ids_come_from_index_key_or_pair():
    for texts, expected_ids in (
        (["p", "q"], [0, 1]),
        ({"x": "p", "y": "q"}, ["x", "y"]),
        ([(7, "p"), (3, "q")], [7, 3]),
    ):
        records = list(constrain.extract(create_echo_model(), NAME_SCHEMA, texts))
        assert [(record.id, record.status, record.value, record.error) for record in records] == [
            (expected_ids[0], "ok", {"name": "p"}, None),
            (expected_ids[1], "ok", {"name": "q"}, None),
        ]


def test_prompt_contains_schema_instructions_and_examples():
    prompts = set()
    model = ScriptedModel(
        create_logits_function(lambda prompt: prompts.add(prompt) or '{"name": ""}')
    )
    examples = [("I am Al", {"name": "Al"})]
    list(
        constrain.extract(
            model, NAME_SCHEMA, ["text"], instructions="No titles.", examples=examples
        )
    )
    (prompt,) = prompts
    assert '"name": string  // Who' in prompt and "No titles." in prompt
    assert prompt.endswith('Text:\nI am Al<assistant>{"name": "Al"}<user>Text:\ntext<assistant>')
    with pytest.raises(constrain.InvalidOption, match="example 1 does not fit"):
        constrain.extract(model, NAME_SCHEMA, [], examples=[("a", {"name": 1})])


def capture_prompt(schema, context_size=4096, **options):
    prompts = set()
    model = ScriptedModel(
        create_logits_function(lambda prompt: prompts.add(prompt) or ""), context_size
    )
    list(constrain.extract(model, schema, ["text"], retries=0, **options))
    (prompt,) = prompts
    return prompt


class Line(pydantic.BaseModel):
    unit: Literal["kg", "m"]
    count: int = pydantic.Field(ge=1, description="How\nmany")


class Invoice(pydantic.BaseModel):
    """A bill."""

    sent_by: constrain.Verbatim
    lines: list[Line]
    paid: bool | None = None


def test_prompt_contains_schema_outline():
    expected_outline = """
// Invoice
// A bill.
{
  "sent_by": string,  // copied from the text
  "lines": [{
    "unit": "kg" | "m",
    "count": integer  // How many; minimum: 1
  }, ...],
  "paid": boolean | null  // optional
}"""
    assert expected_outline in capture_prompt(Invoice)


def test_example_selection_prefers_rare_values_within_budget():
    fields = {"kind": {"enum": ["usual", "rare"]}, "note": {"type": ["string", "null"]}}
    schema = {"type": "object", "properties": fields, "required": list(fields)}
    examples = [(f"text {index}", {"kind": "usual", "note": None}) for index in range(2000)]
    examples[777] = ("the odd one", {"kind": "rare", "note": None})
    examples[1500] = ("with a note", {"kind": "usual", "note": "a note"})
    examples[5] = ("q" * 9000, {"kind": "rare", "note": "q"})
    prompt = capture_prompt(schema, examples=examples)
    assert 'the odd one<assistant>{"kind": "rare", "note": null}' in prompt
    assert "with a note" in prompt
    assert 20 < prompt.count("<user>") < 100


def test_oversized_examples_warn_and_are_omitted():
    with pytest.warns(constrain.InputWarning, match="no example fits"):
        (record,) = constrain.extract(
            create_echo_model(), NAME_SCHEMA, ["p"], examples=[("q" * 9000, {"name": "q"})]
        )
    assert record.status == "ok"


@pytest.mark.parametrize(("is_abstractive", "expected"), [(False, "Bo"), (True, "Jo")])
def test_span_bias_applies_unless_field_is_abstractive(is_abstractive, expected):
    jo_logits, bo_logits = (
        create_logits_function(lambda _: '{"name": "Jo"}'),
        create_logits_function(lambda _: '{"name": "Bo"}'),
    )
    model = ScriptedModel(lambda tokens: np.maximum(jo_logits(tokens), bo_logits(tokens) - 2))
    schema = NAME_SCHEMA | {
        "properties": {"name": {"type": "string", "x-own-words": is_abstractive}}
    }
    (record,) = constrain.extract(model, schema, ["Ask Bo."])
    # The bias does not increase the reported confidence.
    assert (record.value, record.status) == (
        {"name": expected},
        "ok" if is_abstractive else "doubtful",
    )


def test_span_bias_ignores_noncanonical_word_prefix():
    preferred_logits, hallucinated_logits = (
        create_logits_function(lambda _: '{"name": "Jo"}'),
        create_logits_function(lambda _: '{"name": "sam"}'),
    )
    model = ScriptedModel(
        lambda tokens: np.maximum(preferred_logits(tokens), hallucinated_logits(tokens) - 2)
    )
    # The first token of "sunny" is "sun", not "s".
    (record,) = constrain.extract(model, NAME_SCHEMA, ["It is sunny."])
    assert record.value == {"name": "Jo"}


@pytest.mark.parametrize(
    "field",
    [{"$ref": "#"}, {"$ref": "#/$defs/loop"}, {"not": {"$ref": "#/$defs/loop"}}, True],
)
def test_prompt_contains_raw_schema_if_outline_is_lossy(field):
    recursive_schema = {"type": "array", "items": {"$ref": "#/$defs/loop"}}
    schema = {"type": "object", "properties": {"a": field}, "$defs": {"loop": recursive_schema}}
    assert json.dumps(schema) in capture_prompt(schema)


def test_empty_text_skips_model():
    model = create_echo_model()
    assert [
        record.status
        for record in constrain.extract(model, NAME_SCHEMA, ["", " \n", None, math.nan] * 100)
    ] == ["empty"] * 400
    assert model.forward_pass_count == 0


def test_context_overflow_error_reports_context_size():
    context_size = len(tokenize(capture_prompt(NAME_SCHEMA, context_size=1024))) + 30
    long_record, short_record = constrain.extract(
        create_echo_model(context_size=context_size), NAME_SCHEMA, ["q" * 2000, "p"]
    )
    assert (long_record.status, long_record.raw_text, short_record.status) == (
        "error",
        "q" * 1000,
        "ok",
    )
    assert (
        f"the context holds {context_size}" in long_record.error and "--n-ctx" in long_record.error
    )


def test_exhausted_budget_is_retried_and_order_is_preserved():
    texts = ["q" * 40, "p", "q" * 400, "z"]
    records = list(
        constrain.extract(create_echo_model(), NAME_SCHEMA, texts, max_tokens=10, batch_size=2)
    )
    assert [record.status for record in records] == ["ok", "ok", "doubtful", "ok"]
    assert [record.value["name"] for record in records[:2]] == texts[:2]
    assert 100 < len(records[2].value["name"]) < 160


class Even(pydantic.BaseModel):
    number: Annotated[
        int, pydantic.AfterValidator(lambda n: n if n % 2 == 0 else int("must be even"))
    ]


def test_rejected_value_is_retried_with_validator_message():
    correcting_model = ScriptedModel(
        create_logits_function(
            lambda prompt: f'{{"number": {4 if "must be even" in prompt else 3}}}'
        )
    )
    assert next(constrain.extract(correcting_model, Even, ["a"])).value == Even(number=4)
    prompts = set()
    constant_model = ScriptedModel(
        create_logits_function(lambda prompt: prompts.add(prompt) or '{"number": 3}')
    )
    (record,) = constrain.extract(constant_model, Even, ["a"], retries=2)
    assert (record.status, record.value.number, len(prompts)) == ("doubtful", 3, 3)
    assert "must be even" in record.doubts["/number"]


class Quote(pydantic.BaseModel):
    note: str
    said: list[constrain.Verbatim]
    by: Annotated[str, constrain.Verbatim] | None


def test_verbatim_field_has_span_offsets():
    text, value = (
        'Zoë 🐙 wrote "a\\b"\nto Al',
        {"note": "Al", "said": ['"a\\b"\nto', "🐙"], "by": "Al"},
    )
    (record,) = constrain.extract(
        create_fixed_reply_model(json.dumps(value, ensure_ascii=False)), Quote, [text]
    )
    assert record.value == Quote(**value)
    assert record.spans == {
        "/note": (21, 23),
        "/said/0": (12, 20),
        "/said/1": (4, 5),
        "/by": (21, 23),
    }


def test_verbatim_field_is_restricted_to_source_text():
    (record,) = constrain.extract(
        create_fixed_reply_model('{"note": "", "said": [], "by": "Alfred"}'), Quote, ["to Al"]
    )
    assert record.value.by == "Al"
    with pytest.raises(constrain.InvalidConstraint, match="source="):
        constrain.generate(ScriptedModel(), Quote, "a")


def test_confidence_equals_field_probability():
    base_logits = create_logits_function(lambda _: '{"a": "p", "b": [1, true]}')

    def compute_logits(tokens):
        logits = base_logits(tokens)
        if logits.argmax() == ord("p"):
            logits[ord("q")] = logits[ord("p")] - math.log(3)
        return logits

    schema = {
        "properties": {"a": {"enum": ["p", "q"]}, "b": {"prefixItems": [{"type": "integer"}]}}
    }
    (record,) = constrain.extract(ScriptedModel(compute_logits), schema, ["x"], confidence=True)
    assert record.confidence["/a"] == pytest.approx(0.75, abs=0.02)
    assert record.confidence["/b/0"] > 0.99 and record.confidence.keys() == {"/a", "/b/0", "/b/1"}


def test_special_token_in_text_is_escaped():
    seen_pieces = set()

    def compute_logits(tokens):
        seen_pieces.update(PIECES[token] for token in tokens)
        return create_fixed_reply_model("true").logits_function(tokens)

    assert (
        next(
            constrain.extract(ScriptedModel(compute_logits), {"type": "boolean"}, ["a<end>b"])
        ).value
        is True
    )
    assert b"<end>" not in seen_pieces and b"<user>" in seen_pieces


def test_texts_are_consumed_lazily():
    counter = itertools.count()
    assert next(
        constrain.extract(create_echo_model(), NAME_SCHEMA, map(str, counter), batch_size=2)
    ).value == {"name": "0"}
    assert next(counter) < 20
