import json

import numpy as np
import pytest

import constrain
from constrain import FinishReason
from support.scripted_model import (
    CHAT_MESSAGES,
    END_TOKEN_ID,
    NAME_SCHEMA,
    VOCABULARY,
    can_parse,
    compute_random_logits,
    create_fixed_reply_model,
    decode_tokens,
    generate_random_output,
)

PERSON_SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string"},
        "tags": {"type": "array", "items": {"type": "string"}, "minItems": 2, "uniqueItems": True},
        "age": {"type": "integer", "minimum": 18},
    },
    "required": ["name", "tags", "age"],
}
LONG_OUTPUT = json.dumps({"name": "q" * 60, "tags": ["p", "q"], "age": 33})
CLOSE_OPTIONS = {"temperature": 0, "on_budget": "close"}
CONSTRAINTS = [
    constrain.json_schema(PERSON_SCHEMA),
    constrain.json_schema(PERSON_SCHEMA, key_order="any", whitespace="flexible"),
    constrain.regex(r"[a-z日]+@[a-z]+\.(com|org)"),
    constrain.grammar('root ::= "(" root+ ")" | [a-z]+ ";"'),
    constrain.grammar('start: "[" (start | WORD)+ "]"\nWORD: /[a-z]+;/'),
]


def test_on_budget_close_completes_output_and_warns():
    with pytest.warns(constrain.ClosedEarlyWarning):
        result = constrain.generate(
            create_fixed_reply_model(LONG_OUTPUT),
            PERSON_SCHEMA,
            CHAT_MESSAGES,
            max_tokens=40,
            **CLOSE_OPTIONS,
        )
    assert result.closed and result.finish_reason is FinishReason.MAX_TOKENS
    assert result.value["name"].startswith("qqqqqqqqqq") and result.generated_token_count <= 40


@pytest.mark.parametrize("option", ["banned_tokens", "logit_bias"])
def test_forced_completion_avoids_banned_token(option, ignore_early_close):
    banned_token = VOCABULARY.token_of[b'"}']
    options = {option: [banned_token] if option == "banned_tokens" else {banned_token: -np.inf}}
    options |= {"on_budget": "close"}
    model = create_fixed_reply_model(json.dumps({"name": "q" * 60}))
    for max_tokens in range(10, 16):
        result = constrain.generate(
            model, NAME_SCHEMA, CHAT_MESSAGES, max_tokens=max_tokens, logprobs=0, **options
        )
        assert result.closed and banned_token not in [token.id for token in result.tokens]


def test_forced_completion_avoids_token_masked_by_logits_processor(ignore_early_close):
    banned_token = VOCABULARY.token_of[b"abc"]
    cursor = constrain.Cursor(constrain.regex("q*abc"), VOCABULARY, 4, on_budget="close")
    while not cursor.out_of_tokens:
        logits = np.zeros(len(VOCABULARY), np.float32)
        logits[ord("q")] = 50
        logits[banned_token] = -np.inf
        cursor.advance(int(cursor.restrict(logits).argmax()))
    assert banned_token not in cursor.tokens


def test_exhausted_budget_raises_with_partial_text():
    with pytest.raises(constrain.OutOfTokens, match="max_tokens ran out") as exc_info:
        constrain.generate(
            create_fixed_reply_model(LONG_OUTPUT),
            PERSON_SCHEMA,
            CHAT_MESSAGES,
            max_tokens=40,
            temperature=0,
        )
    assert exc_info.value.text and LONG_OUTPUT.startswith(exc_info.value.text)


def test_context_limit_forces_completion():
    with pytest.warns(constrain.ClosedEarlyWarning):
        result = constrain.generate(
            create_fixed_reply_model(LONG_OUTPUT, context_size=48),
            PERSON_SCHEMA,
            CHAT_MESSAGES,
            **CLOSE_OPTIONS,
        )
    assert result.finish_reason is FinishReason.TOKEN_LIMIT


def test_budget_below_shortest_output_raises_before_decoding():
    model = create_fixed_reply_model(LONG_OUTPUT)
    with pytest.raises(constrain.GenerationFailed, match=r"shortest valid output needs \d+ tokens"):
        constrain.generate(model, PERSON_SCHEMA, CHAT_MESSAGES, max_tokens=5)
    assert model.forward_pass_count == 0


def test_output_within_budget_is_unchanged():
    baseline = constrain.generate(
        create_fixed_reply_model(LONG_OUTPUT), PERSON_SCHEMA, CHAT_MESSAGES, temperature=0
    )
    assert baseline.text == LONG_OUTPUT
    for spare_token_count in range(8):
        max_tokens = baseline.generated_token_count + spare_token_count
        for options in (CLOSE_OPTIONS, {"temperature": 0}):
            result = constrain.generate(
                create_fixed_reply_model(LONG_OUTPUT),
                PERSON_SCHEMA,
                CHAT_MESSAGES,
                max_tokens=max_tokens,
                **options,
            )
            assert (result.text, result.closed) == (LONG_OUTPUT, False)


@pytest.mark.parametrize("constraint", CONSTRAINTS)
@pytest.mark.slow
def test_random_logits_complete_within_sufficient_budget(constraint, ignore_early_close):
    for max_tokens in range(26, 40):
        result = generate_random_output(constraint, max_tokens, max_tokens=max_tokens)
        assert can_parse(constraint, result.text) and result.generated_token_count <= max_tokens


@pytest.mark.parametrize("constraint", CONSTRAINTS)
@pytest.mark.slow
def test_logits_processor_completes_within_max_tokens(constraint, ignore_early_close):
    processor = constrain.logits_processor(VOCABULARY, constraint, max_tokens=30, on_budget="close")
    for seed in range(4):
        tokens = [seed]
        while len(tokens) <= 30 and tokens[-1] not in VOCABULARY.end_tokens:
            tokens.append(int(processor(np.array(tokens), compute_random_logits(tokens)).argmax()))
        assert can_parse(constraint, decode_tokens(tokens[1:-1])) and tokens[-1] >= END_TOKEN_ID


@pytest.mark.parametrize("marker", ["</think>", "ANSWER:"])
def test_after_marker_separates_reasoning_from_answer(marker):
    constraint = constrain.choice(["yes", "no"], after=marker)
    result = constrain.generate(
        create_fixed_reply_model(f"Hm, é?{marker}\n\nno"), constraint, CHAT_MESSAGES, temperature=0
    )
    assert (result.reasoning, result.text, result.value) == ("Hm, é?", "no", "no")
    assert constraint.parse(f"Hm{marker}\nyes") == "yes"


@pytest.mark.parametrize("marker", ["</think>", "ANSWER:"])
def test_reasoning_stops_at_max_reasoning_tokens(marker):
    constraint = constrain.json_schema({"type": "boolean"}, after=marker, max_reasoning_tokens=5)
    result = constrain.generate(
        create_fixed_reply_model("q" * 100),
        constraint,
        CHAT_MESSAGES,
        temperature=0,
        answer_first=False,
    )
    assert result.reasoning == "qqqqq" and isinstance(result.value, bool)


def test_reasoning_reserves_tokens_for_answer():
    constraint = constrain.json_schema(PERSON_SCHEMA, after="</think>")
    with pytest.warns(constrain.ClosedEarlyWarning):
        result = constrain.generate(
            create_fixed_reply_model("q" * 100),
            constraint,
            CHAT_MESSAGES,
            max_tokens=50,
            **CLOSE_OPTIONS,
        )
    assert result.reasoning.startswith("qqqq") and result.value["age"] >= 18
