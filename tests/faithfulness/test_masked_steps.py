"""The mask preserves a valid answer, and a distorted answer raises."""

import json
import random

import numpy as np
import pytest

import constrain
from support.scripted_model import (
    CHAT_MESSAGES,
    END_TOKEN_ID,
    PIECES,
    ScriptedModel,
    can_parse,
    create_fixed_reply_model,
    decode_tokens,
)

DECODING_CONFIGURATIONS = [
    ({}, {}),
    ({}, {"jump_forward": False}),
    ({}, {"draft": constrain.PromptLookup(min_match=1)}),
    ({"can_rewind": False}, {}),
]


def create_object_schema(**fields):
    return {"type": "object", "properties": fields, "required": list(fields)}


def create_ranked_model(*rules):
    """Return a model from `rules`: pairs of an output suffix and the next pieces, best first."""

    def compute_logits(tokens):
        logits = np.full(len(PIECES), -30, np.float32)
        output = decode_tokens(tokens).rpartition("?")[2]
        for suffix, pieces in rules:
            if output.endswith(suffix):
                for rank, piece in enumerate(pieces):
                    logits[PIECES.index(piece.encode())] = 10 - 6 * rank
                return logits
        logits[END_TOKEN_ID] = 0
        return logits

    return ScriptedModel(compute_logits)


SHORT_STRING = {"type": "string", "maxLength": 3}
BOUNDED_INTEGER = {"type": "integer", "maximum": 60, "minimum": 0}
COMPARISON_GRAMMAR = constrain.grammar('root ::= "WHERE weight " ("=" | ">" | "<") " " [0-9]+')
DISTORTED_CASES = [
    (create_object_schema(a=BOUNDED_INTEGER, b={"type": "null"}), '{"a": 74, "b": null}', "/a"),
    (create_object_schema(b={"type": "null"}, a=BOUNDED_INTEGER), '{"b": null, "a": 74}', "/a"),
    (create_object_schema(a=BOUNDED_INTEGER), '{"a": -5}', "/a"),
    (create_object_schema(a={"type": "integer"}), '{"a": 9.58}', "/a"),
    (
        create_object_schema(a={"type": "integer"}, b={"type": "null"}),
        '{"a": 2,480, "b": null}',
        "/a",
    ),
    (create_object_schema(a=SHORT_STRING), '{"a": "quick"}', "/a"),
    (create_object_schema(a={"type": "string", "format": "date"}), '{"a": "24/06/2018"}', "/a"),
    (create_object_schema(a={"type": "string", "pattern": "^[a-zA-Z]+$"}), '{"a": "José"}', "/a"),
    (create_object_schema(a={"type": "string"}), '{"a": "27" monitor"}', "/a"),
    (
        create_object_schema(a={"type": "array", "items": SHORT_STRING}),
        '{"a": ["p", "quick"]}',
        "/a/1",
    ),
    (
        create_object_schema(a={"type": "array", "items": SHORT_STRING, "maxItems": 1}),
        '{"a": ["p", "q"]}',
        "/a",
    ),
    (
        create_object_schema(a={"type": "array", "items": SHORT_STRING, "minItems": 2}),
        '{"a": ["p"]}',
        "/a",
    ),
    (BOUNDED_INTEGER, "74", ""),
    (constrain.regex("[0-9]{2}"), "745", ""),
    (constrain.regex("[0-9]+"), "-45", ""),
    (constrain.regex("[a-z]{1,4}"), "quick", ""),
    (constrain.grammar('root ::= "n=" [0-9] [0-9]?'), "n=745", ""),
    (create_object_schema(a={"type": "string", "pattern": "^[A-Za-z]+$"}), '{"a": "C++"}', "/a"),
    (create_object_schema(a={"type": "string", "pattern": "^[A-Z]{1,2}$"}), '{"a": "A-"}', "/a"),
    (constrain.regex("The language is [A-Z]"), "The language is C#", ""),
    *((COMPARISON_GRAMMAR, f"WHERE weight {sign} 18", "") for sign in (">=", "<>", "!=")),
]
UNDISTORTED_CASES = [
    (create_object_schema(a={"enum": ["p", "q"]}), '{"a": "z"}'),
    (create_object_schema(a={"type": "integer"}), '{"b": 7}'),
    (create_object_schema(a={"type": "integer"}), '{"a": 7} I hope that helps!'),
    (create_object_schema(a={"type": "integer"}), '{\n  "a": 7\n}'),
    (create_object_schema(a={"type": "boolean"}), "Sure, here it is."),
    (constrain.choice(["p", "q"]), "z"),
    (constrain.regex("yes|no"), "Yes, it is."),
    (constrain.regex("[0-9]+"), "42. That is all."),
    (constrain.regex("[0-9]{1,3}"), "42 apples"),
    (constrain.regex("[a-z]+"), "quick\nbrown fox"),
]


@pytest.mark.parametrize(("model_options", "options"), DECODING_CONFIGURATIONS)
@pytest.mark.parametrize(("constraint", "model_text", "pointer"), DISTORTED_CASES)
def test_distortion_raises_unless_on_spoiled_is_keep(
    constraint, model_text, pointer, model_options, options
):
    options = options | {"temperature": 0, "max_tokens": 60}
    with pytest.raises(constrain.SpoiledValue, match=f"^{pointer}") as exception_info:
        constrain.generate(
            create_fixed_reply_model(model_text, **model_options),
            constraint,
            CHAT_MESSAGES,
            **options,
        )
    assert pointer in exception_info.value.overruled

    result = constrain.generate(
        create_fixed_reply_model(model_text, **model_options),
        constraint,
        CHAT_MESSAGES,
        on_spoiled="keep",
        **options,
    )
    assert result.text == exception_info.value.generation.text != model_text
    assert result.spoils == exception_info.value.spoils
    assert result.overruled[pointer] < 0.01


@pytest.mark.parametrize(("model_options", "options"), DECODING_CONFIGURATIONS)
@pytest.mark.parametrize(("constraint", "model_text"), UNDISTORTED_CASES)
def test_format_or_enum_masking_is_not_distortion(constraint, model_text, model_options, options):
    options = options | {"temperature": 0, "answer_first": False}
    result = constrain.generate(
        create_fixed_reply_model(model_text, **model_options), constraint, CHAT_MESSAGES, **options
    )
    assert result.text != model_text and can_parse(constraint, result.text)


@pytest.mark.parametrize("seed", range(20))
def test_bounded_integer_is_preserved_or_raises(seed):
    rng = random.Random(seed)
    minimum, maximum = sorted(rng.sample(range(-50, 500), 2))
    schema = create_object_schema(a={"type": "integer", "minimum": minimum, "maximum": maximum})
    for number in [minimum - 1, minimum, maximum, maximum + 1, *rng.sample(range(-99, 2000), 8)]:
        model = create_fixed_reply_model(json.dumps({"a": number}))
        if minimum <= number <= maximum:
            assert constrain.generate(model, schema, CHAT_MESSAGES, temperature=0).value == {
                "a": number
            }
        else:
            with pytest.raises(constrain.SpoiledValue, match=f"writing {number},"):
                constrain.generate(model, schema, CHAT_MESSAGES, temperature=0)


@pytest.mark.parametrize(("model_options", "options"), DECODING_CONFIGURATIONS)
@pytest.mark.parametrize(
    ("constraint", "model_text"),
    [
        (create_object_schema(a=BOUNDED_INTEGER, b=SHORT_STRING), '{"a": 7, "b": "qui"}'),
        (
            create_object_schema(a={"type": "array", "items": SHORT_STRING, "maxItems": 2}),
            '{"a": ["p", "q"]}',
        ),
        (BOUNDED_INTEGER, "7"),
        (constrain.regex("[0-9]{2}"), "74"),
    ],
)
def test_valid_value_is_not_reported(constraint, model_text, model_options, options):
    result = constrain.generate(
        create_fixed_reply_model(model_text, **model_options),
        constraint,
        CHAT_MESSAGES,
        temperature=0,
        **options,
    )
    assert (result.text, result.overruled) == (model_text, {})


@pytest.mark.parametrize("top_piece", ['",', '"]'])
def test_masked_token_with_closing_quote_ends_string(top_piece):
    model = create_ranked_model(('q"', ["}"]), ('"q', [top_piece, "z"]), ('"', ["q"]))
    result = constrain.generate(
        model, create_object_schema(a={"type": "string"}), "?", temperature=0
    )
    assert (result.value, result.overruled) == ({"a": "q"}, {})


@pytest.mark.parametrize("top_piece", ["\n", "\n\n", ","])
def test_masked_delimiter_after_number_adds_no_digit(top_piece):
    model = create_ranked_model(("7", [top_piece, "0"]), (" ", ["7"]), (":", [" "]))
    result = constrain.generate(
        model, create_object_schema(a={"type": "integer"}), "?", temperature=0
    )
    assert (result.value, result.overruled) == ({"a": 7}, {})


def test_top_terminator_below_allowed_probability_is_not_distortion():
    def compute_logits(tokens):
        logits = np.full(len(PIECES), -30, np.float32)
        next_characters = {"?": "1", "1": ".", ".": "\n45"}.get(decode_tokens(tokens)[-1])
        logits[[END_TOKEN_ID] if next_characters is None else list(next_characters.encode())] = 0
        logits[ord("\n")] += 0.1
        return logits

    assert (
        constrain.generate(ScriptedModel(compute_logits), float, [ord("?")], temperature=0).value
        == 1.4
    )


def test_probability_is_redistributed_to_case_variant():
    model = create_ranked_model(("p", ["<end>"]), ("", ["P", "z"]))
    assert constrain.generate(model, constrain.regex("[a-z]"), "?", temperature=0).text == "p"


def test_masked_newline_after_opening_bracket_does_not_close_array():
    model = create_ranked_model(("[", ["\n", "7", "]"]), ("7", ["]"]))
    schema = {"type": "array", "items": {"type": "integer"}}
    assert constrain.generate(model, schema, [ord("?")], temperature=0).value == [7]


@pytest.mark.parametrize("top_piece", ["\n", ' "'])
@pytest.mark.parametrize(
    ("schema", "bracket", "value"),
    [
        ({"type": "object", "additionalProperties": {"const": 7}}, "{", {"q": 7}),
        ({"type": "array", "items": {"type": "string"}}, "[", ["q"]),
    ],
)
def test_masked_whitespace_after_bracket_does_not_corrupt_string(top_piece, schema, bracket, value):
    opening_rules = [(bracket, [top_piece, '"}', '"']), ('"q', ['"']), (bracket + '"', ["q"])]
    model = create_ranked_model(
        *opening_rules,
        ("7", ["}"]),
        (":", [" "]),
        (" ", ["7"]),
        ('q"', ["]", ":"]),
        ("", [bracket]),
    )
    result = constrain.generate(model, schema, [ord("?")], temperature=0, max_tokens=30)
    assert (result.value, result.overruled) == (value, {})


def test_forbidden_period_ends_answer():
    model = create_ranked_model(("q", [".", "z"]), ("", ["q"]))
    result = constrain.generate(model, constrain.regex("[a-z]+"), "?", temperature=0)
    assert (result.text, result.overruled) == ("q", {})


def test_leading_space_is_allowed_and_stripped():
    model = create_ranked_model(("true", ["<end>"]), ("", [" true", "false"]))
    boolean_choice = constrain.choice(["true", "false"])
    assert constrain.generate(model, boolean_choice, "?", temperature=0).text == "true"
    chunks = constrain.stream(model, boolean_choice, "?", temperature=0)
    assert "".join(chunk.text for chunk in chunks) == "true"


@pytest.mark.parametrize("can_rewind", [True, False])
def test_token_healing_replaces_partial_last_token(can_rewind):
    model = create_ranked_model(("true", ["<end>"]), (" ", ["false"]), ("", [" true", " "]))
    model.can_rewind = can_rewind
    boolean_choice = constrain.choice(["true", "false"])
    result = constrain.generate(model, boolean_choice, "? ", temperature=0)
    assert (result.text, result.input_token_count, result.overruled) == ("true", 2, {})
    # A prompt of token ids is not healed.
    assert constrain.generate(model, boolean_choice, list(b"? "), temperature=0).text == "false"


def test_token_healing_keeps_preferred_last_token():
    model = create_ranked_model(("7", ["<end>"]), (" ", ["7"]), ("", [" ", " true"]))
    assert (
        constrain.generate(model, constrain.choice(["7", "true"]), "? ", temperature=0).text == "7"
    )


@pytest.mark.parametrize("prompt", ["The capital of Japan is", "The capital of Japan is "])
@pytest.mark.parametrize("stream", [False, True])
def test_real_model_selects_correct_choice_with_or_without_trailing_space(llama, prompt, stream):
    capitals = constrain.choice(["Oslo", "Tokyo", "Rome"])
    with constrain.activate(llama, capitals) as activation:
        reply = llama(prompt, temperature=0, stream=stream)
        text = "".join(chunk["choices"][0]["text"] for chunk in (reply if stream else [reply]))
    assert (text, activation.results[0].overruled) == ("Tokyo", {})


def test_real_model_answer_outside_choices_is_reported(llama, pipeline):
    other_capitals = constrain.choice([" Lima", " Rome"])
    prompt = "France: Paris. Spain: Madrid. Japan:"
    with constrain.activate(pipeline, other_capitals, answer_first=False) as activation:
        pipeline(prompt, do_sample=False)
    assert "" in activation.results[0].overruled
    assert (
        ""
        in constrain.generate(
            llama, other_capitals, prompt, temperature=0, answer_first=False
        ).overruled
    )
