"""Tests of chunking, merging and grounding, with a scripted model that parses each chunk."""

import json
import math
import random
import re

import pydantic
import pytest

import constrain
from support.scripted_model import (
    NAME_SCHEMA,
    ScriptedModel,
    can_parse,
    create_fixed_reply_model,
    create_logits_function,
    decode_tokens,
    get_last_user_text,
    is_allowed_by_mask,
)

PADDING = " Nothing is said here at all. " * 12 + "\n\n"
VERBATIM_SCHEMA = {"type": "string", "x-verbatim": True}


def create_chunk_model(parse_chunk, context_size=1600):
    """Return a model that replies with `parse_chunk(chunk)` and records each chunk it receives."""
    chunks = {}

    def generate_reply(prompt):
        chunk = get_last_user_text(prompt).partition("\n\n---\n")[0]
        chunks[chunk] = None
        return json.dumps(parse_chunk(chunk), ensure_ascii=False)

    model = ScriptedModel(create_logits_function(generate_reply), context_size=context_size)
    model.chunks = chunks
    return model


def search_group(pattern, text):
    match = re.search(pattern, text)
    return match and match[1]


class Place(pydantic.BaseModel):
    street: str
    town: str


class Deal(pydantic.BaseModel):
    buyer: constrain.Verbatim
    place: Place
    note: str = "none"
    tags: list[str] = pydantic.Field(min_length=1)


def parse_deal(text):
    address = {name: search_group(rf"{name}: (\w+)", text) for name in ("street", "town")}
    return {
        "buyer": search_group(r"buyer: (\w+)", text),
        "place": address,
        "note": None,
        "tags": re.findall(r"#(\w+)", text),
    }


def test_required_fields_are_merged_across_chunks():
    facts = ["street: Elm #a", "\fbuyer: Zoë", "#b #a", "\ftown: Ely"]
    text = "🐙 " + (PADDING * 4).join(facts)
    model = create_chunk_model(parse_deal)
    (record,) = constrain.extract(model, Deal, [text])
    assert record.value == Deal(buyer="Zoë", place=Place(street="Elm", town="Ely"), tags=[*"aba"])
    assert text[slice(*record.spans["/buyer"])] == "Zoë" and record.confidence is None
    assert [record.pages[pointer] for pointer in ("/place/street", "/buyer", "/place/town")] == [
        1,
        2,
        3,
    ]
    assert model.peak_batch_size >= 2 and len(model.chunks) > 4


def test_missing_required_field_produces_error_record():
    (record,) = constrain.extract(create_chunk_model(parse_deal), Deal, [PADDING * 9])
    assert record.status == "error" and "the empty result does not fit the schema" in record.error


def create_list_schema(**array_keywords):
    field = {"type": "array", "items": {"type": "string"}, **array_keywords}
    return {"type": "object", "properties": {"names": field}, "required": ["names"]}


@pytest.mark.parametrize(
    ("array_keywords", "expected"),
    [({}, ["penicillin", "latex", "latex"]), ({"uniqueItems": True}, ["penicillin", "latex"])],
)
def test_list_merge_retains_items_with_distinct_spans(array_keywords, expected):
    model = create_chunk_model(lambda text: {"names": re.findall(r"#(\w+)", text)})
    text = (PADDING * 5).join(["#penicillin (#latex)", "#latex"])
    (record,) = constrain.extract(model, create_list_schema(**array_keywords), [text])
    assert (record.value, record.status) == ({"names": expected}, "ok")


def test_ungrounded_item_is_deduplicated_across_chunks():
    (record,) = constrain.extract(
        create_chunk_model(lambda _: {"names": ["dull"]}), create_list_schema(), [PADDING * 9]
    )
    assert record.value == {"names": ["dull"]}


def test_more_passes_or_smaller_chunks_increase_recall():
    def parse_first_name(text):
        return {"names": re.findall("Ann|Bob", text)[:1]}

    text = f"Ann came.{PADDING}{PADDING}Bob too."
    values = [
        next(
            constrain.extract(
                create_chunk_model(parse_first_name, 4096), create_list_schema(), [text], **options
            )
        ).value
        for options in ({}, {"passes": 2}, {"chunk_tokens": 400})
    ]
    assert [value["names"] for value in values] == [["Ann"], ["Ann", "Bob"], ["Ann", "Bob"]]


def test_true_takes_precedence_over_false_in_merge():
    schema = {"properties": {"paid": {"type": "boolean"}}, "required": ["paid"]}
    model = create_chunk_model(lambda text: {"paid": "PAID" in text})
    (record,) = constrain.extract(model, schema, [f"{PADDING * 9}PAID"])
    assert (record.value, record.alternatives) == ({"paid": True}, {"/paid": [False]})


@pytest.mark.parametrize("seed", range(4))
def test_duplicate_table_rows_are_each_extracted_once(seed):
    rng = random.Random(seed)
    rows = [(rng.choice(["Rent", "Fuel", "Food"]), rng.choice([5, 12, 120])) for _ in range(70)]
    text = "what | sum | again\n" + "".join(
        f"{label} | {amount} | {amount}\n" for label, amount in rows
    )

    def parse_chunk(chunk):
        return [
            {"what": label, "sum": int(amount)}
            for label, amount in re.findall(r"(\w+) \| (\d+) \|", chunk)
        ]

    item_schema = {"properties": {"what": {"type": "string"}, "sum": {"type": "integer"}}}
    schema = {
        "type": "array",
        "items": item_schema | {"type": "object", "required": ["what", "sum"]},
    }
    (record,) = constrain.extract(
        create_chunk_model(parse_chunk, 4096), schema, [text], chunk_tokens=300
    )
    assert [tuple(row.values()) for row in record.value] == rows and record.status == "ok"


def test_text_with_special_token_names_is_split_within_context():
    model = create_fixed_reply_model("true", context_size=2048)
    (record,) = constrain.extract(model, {"type": "boolean"}, ["<assistant> Hi\n" * 200])
    assert (record.status, record.value) == ("ok", True)


def test_failed_chunk_warns_and_other_chunks_are_merged():
    email_schema = VERBATIM_SCHEMA | {"format": "email"}
    schema = {"type": "array", "items": email_schema, "maxItems": 9}
    model = create_chunk_model(lambda text: re.findall(r"\S+@\S+", text))
    original_logits = model.logits_function
    model.logits_function = lambda tokens: (
        original_logits(tokens) * (math.nan if "broken" in decode_tokens(tokens) else 1)
    )
    (record,) = constrain.extract(model, schema, [f"al@example.org {PADDING * 9} broken@b.org"])
    assert record.value == ["al@example.org"] and "were not read" in record.doubts[""]


def extract_dates(*dates):
    model = create_chunk_model(lambda text: {"day": search_group(r"on <(.*?)>", text)})
    field = {"type": ["string", "null"], "format": "date"}
    schema = {"type": "object", "properties": {"day": field}, "required": ["day"]}
    (record,) = constrain.extract(
        model, schema, ["".join(f"on <{date}>{PADDING * 5}" for date in dates)]
    )
    return record


def test_minority_ambiguous_date_becomes_alternative():
    record = extract_dates("5 May 2020", "03/04/2021", "5 May 2020")
    assert (record.value, record.alternatives) == ({"day": "2020-05-05"}, {"/day": ["03/04/2021"]})


def test_majority_ambiguous_date_is_null_with_date_order_hint():
    record = extract_dates("03/04/2021", "5 May 2020", "03/04/2021")
    assert record.value == {"day": None} and "--date-order" in record.doubts["/day"]


def test_conflicting_values_are_ranked_with_alternatives():
    def parse_chunk(text):
        return {"law": search_group(r"law of (\w+)", text) or ("Mars" if "guess" in text else None)}

    text = (PADDING * 5).join(["guess", "law of Ohio", "guess", "law of Utah", "law of Utah"])
    schema = {"type": "object", "properties": {"law": {"type": "string"}}, "required": ["law"]}
    (record,) = constrain.extract(create_chunk_model(parse_chunk), schema, [text])
    assert (record.value, record.alternatives) == ({"law": "Utah"}, {"/law": ["Ohio", "Mars"]})
    assert "Ohio" in record.doubts["/law"]


@pytest.mark.parametrize("seed", range(4))
def test_each_mention_has_unique_span(seed):
    rng = random.Random(seed)
    words = rng.choices(
        ["Ann", "Bob", "said", "so", "and", "then,", "left.", "\n"], [1, 1, 9, 9, 9, 3, 3, 1], k=700
    )
    text = " ".join(words)
    model = create_chunk_model(lambda chunk: re.findall("Ann|Bob", chunk))
    (record,) = constrain.extract(model, {"type": "array", "items": VERBATIM_SCHEMA}, [text])
    assert list(record.spans.values()) == [match.span() for match in re.finditer("Ann|Bob", text)]
    assert sum(map(len, model.chunks)) > len(text)


def test_table_header_is_repeated_and_rows_are_merged():
    header = "| item | count |\n|---|---|\n"
    rows = [{"item": f"part{index % 40}", "count": index % 3} for index in range(120)]
    text = "Stock\n\n" + header + "".join(f"| {row['item']} | {row['count']} |\n" for row in rows)

    def parse_chunk(chunk):
        return [
            {"item": item, "count": int(count)}
            for item, count in re.findall(r"(part\d+) \| (\d)", chunk)
        ]

    class Line(pydantic.BaseModel):
        item: str
        count: int

    model = create_chunk_model(parse_chunk, context_size=2500)
    (record,) = constrain.extract(model, list[Line], [text], max_tokens=1500)
    assert record.status == "ok" and [row.model_dump() for row in record.value] == rows
    assert len(model.chunks) > 1 and all(
        header in chunk for chunk in model.chunks if "part" in chunk
    )


def test_date_order_is_inferred_across_chunks():
    schema = {"properties": {"day": {"type": "string", "format": "date"}}, "required": ["day"]}
    text = f"signed 03/04/2021 {PADDING * 9} paid 25/04/2021"
    (record,) = constrain.extract(
        create_chunk_model(lambda chunk: {"day": search_group(r"signed (\S+)", chunk)}),
        schema,
        [text],
    )
    assert record.value == {"day": "2021-04-03"}


def test_text_over_character_limit_fails_without_model_call():
    model = create_fixed_reply_model("true")
    (record,) = constrain.extract(model, {"type": "boolean"}, ["q" * 8_000_001])
    assert "the limit is 8,000,000" in record.error and not model.forward_pass_count


SOURCE_TEXT = "12 Elm\r\n Road,\u00a0Ely. Mail ada@example.org 東京都 किताब"


@pytest.mark.parametrize(
    ("extra_keywords", "allowed", "forbidden"),
    [
        (
            {},
            ["12 Elm Road, Ely", "Elm\r\n Road", "京都", "किताब"],
            ["", " ", " Elm", "Elm ", "El", "2", "ElmRoad", "कि"],
        ),
        ({"pattern": "^[A-Z]"}, ["Ely"], ["12"]),
        ({"format": "email"}, ["ada@example.org"], ["Ely", "da@example.org"]),
        ({"minLength": 3, "maxLength": 4}, ["Road"], ["12", "12 Elm"]),
    ],
)
def test_verbatim_constraint_accepts_only_word_aligned_spans(extra_keywords, allowed, forbidden):
    constraint = constrain.json_schema(VERBATIM_SCHEMA | extra_keywords, source=SOURCE_TEXT)
    for value in allowed + forbidden:
        text = json.dumps(value, ensure_ascii=False)
        assert (is_allowed_by_mask(constraint, text), can_parse(constraint, text)) == (
            value in allowed,
        ) * 2, value


def test_span_matches_across_line_break():
    (record,) = constrain.extract(
        create_fixed_reply_model('"Elm Road"'), VERBATIM_SCHEMA, [SOURCE_TEXT]
    )
    assert SOURCE_TEXT[slice(*record.spans[""])] == "Elm\r\n Road"


def test_text_without_valid_span_fails_independently():
    email_schema = VERBATIM_SCHEMA | {"format": "email"}
    failed_record, valid_record = constrain.extract(
        create_fixed_reply_model('"ada@example.org"'), email_schema, ["No mail", SOURCE_TEXT]
    )
    assert (
        "no span of this text fits" in failed_record.error
        and valid_record.value == "ada@example.org"
    )


def test_grounding_prefers_span_outside_longer_mention():
    text = "breast cancer is a cancer"
    (record,) = constrain.extract(
        create_fixed_reply_model('["cancer", "breast cancer", "cancer", "cancer"]'),
        list[constrain.Verbatim],
        [text],
    )
    assert list(record.spans.values()) == [(19, 25), (0, 13), (7, 13)] and list(record.doubts) == [
        "/3"
    ]


class Notes(pydantic.BaseModel):
    names: list[str]
    done: bool


@pytest.mark.parametrize("repeated", ['"Ann", "Bob", ', '"not in the text", '])
def test_list_repetition_is_truncated_and_remaining_fields_are_extracted(repeated):
    repeating_logits = create_logits_function(lambda _: '{"names": ["Ann", ' + repeated * 500)
    items_json = json.dumps(["Ann", *json.loads(f"[{repeated[:-2]}]")])
    completion_logits = create_logits_function(lambda _: f'{{"names": {items_json}, "done": true}}')

    def compute_logits(tokens):
        is_list_closed = "]" in decode_tokens(tokens).rpartition("<assistant>")[2]
        return (completion_logits if is_list_closed else repeating_logits)(tokens)

    model = ScriptedModel(compute_logits)
    (record,) = constrain.extract(model, Notes, ["Ann met Ann and Bob"])
    assert (record.status, record.value) == (
        "doubtful",
        Notes(names=json.loads(items_json), done=True),
    )
    assert "repeating" in record.doubts["/names"]
    assert model.forward_pass_count < 250


@pytest.mark.parametrize(
    "repeats", ["ab " * 900, "".join(f"Lot {n}, " for n in range(900)), "é\\n" * 900]
)
def test_string_repetition_is_truncated_with_warning(repeats):
    model = create_fixed_reply_model('{"name": "Mill Lane, ' + repeats)
    (record,) = constrain.extract(model, NAME_SCHEMA, ["Mill Lane"])
    assert record.status == "doubtful" and "repeating" in record.doubts["/name"]
    assert record.value["name"].startswith("Mill Lane")
    assert len(record.value["name"]) < 30
    assert model.forward_pass_count < 400


def test_repetition_in_source_text_is_preserved():
    value = {"name": "Sign here: " + "_" * 300}
    (record,) = constrain.extract(
        create_fixed_reply_model(json.dumps(value)), NAME_SCHEMA, [value["name"]]
    )
    assert (record.value, record.overruled) == (value, {})


def test_forced_completion_has_no_confidence():
    model = create_fixed_reply_model(json.dumps({"names": ["Ann", "q" * 99], "done": True}))
    (record,) = constrain.extract(model, Notes, ["Ann"], max_tokens=40, retries=0, confidence=True)
    assert (record.status, list(record.confidence)) == ("doubtful", ["/names/0"])
