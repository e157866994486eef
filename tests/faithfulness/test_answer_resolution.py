"""The model selects the value of a short answer, or the call raises."""

import asyncio
import datetime
import json
import math
import random
import re
from typing import Annotated, Literal

import numpy as np
import pytest
from llama_index.core.llms import ChatMessage
from llama_index.llms.llama_cpp import LlamaCPP
from pydantic import Field

import constrain
from constrain import choice, grammar, regex, template
from constrain.testing import FakeModel, answer
from constrain_langchain import ChatConstrained
from constrain_llama_index import ConstrainedLLM, bind
from support.real_templates import RealTemplateModel
from support.scripted_model import (
    CHAT_MESSAGES,
    END_TOKEN_ID,
    NAME_SCHEMA,
    PIECES,
    VOCABULARY,
    ScriptedModel,
    create_fixed_reply_model,
    create_logits_function,
    decode_tokens,
    tokenize,
)

GREEDY = {"temperature": 0}
FLOOR = "Ines works on floor 26."
FLOOR_QUESTION = [{"role": "user", "content": f"{FLOOR} Which floor does Ines work on?"}]
CITIES = choice(["Accra", "Porto", "Portland", "Theben"])
AGE = Annotated[int, Field(le=60)]
DELETE = grammar("""
root ::= "DELETE FROM " [a-z]+ (" WHERE " test (" AND " test)?)? ";"?
test ::= ("status" | "year") (" = " | " > ") ("'" [a-z]+ "'" | [0-9]+)
""")
FIND = grammar("""root ::= "find " [a-z/]+ (" -name \\"" [a-z.*]+ "\\"" | " -l" | " -delete")*""")


def create_model(free_answer, restatement=None, direct=None, probability=1.0, **options):
    """Return a model with one text for each kind of turn.

    `restatement` and `direct` are JSON texts, or code. Each digit and capital of those two has
    `probability`.
    """

    def get_logits(tokens):
        prompt, _, output = decode_tokens(tokens).rpartition("<assistant>")
        user_turn = prompt.rpartition("<user>")[2]
        is_delimited = re.search("final answer|Answer with|JSON must", user_turn)
        text = free_answer
        if is_delimited:
            value = restatement if "final answer" in user_turn else direct
            text = f'{{"value": {value or "null"}}}'
            text = f"```\n{value or ''}\n```" if "code block" in user_turn else text
        data = b"".join(PIECES[token] for token in tokens).rpartition(b"<assistant>")[2]
        if re.match('{"value":[^ ]', output):
            text = text.replace(": ", ":", 1)
        rest = text.encode().removeprefix(data) if text.encode().startswith(data) else b""
        logits = np.zeros(len(PIECES), np.float32)
        logits[VOCABULARY.spell(rest)[0] if rest else END_TOKEN_ID] = 20
        if is_delimited and probability < 1 and (rest[:1].isdigit() or rest[:1].isupper()):
            other_tokens = [token for token in b"0123456789ABC" if token != rest[0]][:9]
            logits[other_tokens] = 20 + math.log(
                (1 - probability) / probability / len(other_tokens)
            )
        return logits

    return ScriptedModel(get_logits, **options)


def generate(model, constraint, prompt=CHAT_MESSAGES, **options):
    return constrain.generate(model, constraint, prompt, **GREEDY, **options)


@pytest.mark.parametrize(
    ("constraint", "text"),
    [
        (int, "26"),
        (template("The floor of Ines: {n}", n=int), "The floor of Ines: 26"),
        (NAME_SCHEMA, 'Sure: {"name": "Ada"}'),
    ],
)
def test_valid_answer_to_unchanged_prompt_takes_no_extra_pass(constraint, text):
    resolving_model, masking_model = create_fixed_reply_model(text), create_fixed_reply_model(text)
    result = generate(resolving_model, constraint)
    expected = generate(masking_model, constraint, answer_first=False)
    assert (result.text, result.free_answer) == (expected.text, None)
    assert resolving_model.forward_pass_count == masking_model.forward_pass_count


@pytest.mark.parametrize(
    ("constraint", "free_answer", "expected"),
    [
        (int, "**26**", 26),
        (int, "26.", 26),
        (bool, "True", True),
        (str, "She moved to Porto.", "She moved to Porto."),
        (Literal["red", "black"], "Black.", "black"),
        (datetime.date, "1991-07-02", datetime.date(1991, 7, 2)),
        (regex("[a-z]+"), "Porto.", "porto"),
        (choice(["Yes", "None"]), "yes", "Yes"),
        (DELETE, "delete from orders\nWHERE year>5;", "DELETE FROM orders WHERE year > 5;"),
        (
            DELETE,
            '```sql\nDELETE FROM a WHERE status = "x"\n```',
            "DELETE FROM a WHERE status = 'x'",
        ),
        (FIND, "`find /a -name *.log -delete`", 'find /a -name "*.log" -delete'),
    ],
)
def test_entire_free_answer_is_aligned(constraint, free_answer, expected):
    result = generate(create_model(free_answer), constraint)
    assert (result.value, result.free_answer) == (expected, free_answer)


@pytest.mark.parametrize("can_rewind", [True, False])
def test_confident_direct_answer_skips_free_answer(can_rewind):
    result = generate(create_model(FLOOR * 9, direct="26", can_rewind=can_rewind), int)
    assert (result.value, result.free_answer) == (26, None)
    assert result.generated_token_count <= len(tokenize("I 26}"))


@pytest.mark.parametrize(
    ("free_answer", "direct", "restatement", "probability", "expected"),
    [
        ("2 + 5 = 7", "3", "7", 0.93, 7),
        ("2 + 5 = 7", "3", "7", 0.6, 7),
        ("2 + 5 = 7", "5", "7", 0.6, None),
        ("It is 1.70 now.", "3", "170", 0.7, None),
        ("It is 1.700 now.", "3", "1700", 0.7, 1700),
        ("2 + 5 = 7", "7", "7", 0.6, 7),
        ("It is seven.", "7", "7", 0.4, None),
        ("It is seven.", "7", "7", 0.85, 7),
    ],
)
def test_uncertain_direct_answer_only_supports_restatement(
    free_answer, direct, restatement, probability, expected
):
    model = create_model(free_answer, restatement, direct, probability)
    (result,) = constrain.generate_many(model, int, [CHAT_MESSAGES], **GREEDY)
    assert (result.value, result.free_answer) == (expected, free_answer)


@pytest.mark.parametrize(
    ("null_probability", "second_restatement", "expected"),
    [(0.6, "26", 26), (0.6, "null", None), (0.99, "26", None)],
)
def test_uncertain_null_is_requested_again(null_probability, second_restatement, expected):
    first_model = create_model(FLOOR, "null", "26", probability=0.7)
    second_model = create_model(FLOOR, second_restatement, "26", probability=0.7)

    def compute_logits(tokens):
        text = decode_tokens(tokens)
        if "use null" in text:
            return second_model.logits_function(tokens)
        logits = first_model.logits_function(tokens)
        if "final answer" in text and text.endswith('{"value":'):
            logits[ord("1")] = 20 + math.log(1 / null_probability - 1)
        return logits

    (result,) = constrain.generate_many(
        ScriptedModel(compute_logits), int, [CHAT_MESSAGES], **GREEDY
    )
    assert result.value == expected


def test_direct_answer_shows_labels_before_text_and_hides_bounds():
    def get_direct_prompt(constraint, direct):
        model = create_model("Well.", direct=direct)
        assert generate(model, constraint).free_answer is None
        return decode_tokens(model.session.tokens(0)).partition("<assistant>")[0]

    assert get_direct_prompt(CITIES, '"Porto"').endswith('"Theben"\n\nGo.')
    prompt = get_direct_prompt(Annotated[int, Field(le=60, description="in years")], "26")
    assert prompt.startswith("<user>Go.\n\n") and "in years" in prompt and "60" not in prompt


@pytest.mark.parametrize(
    ("constraint", "free_answer", "restatement", "expected"),
    [
        (Annotated[int, Field(ge=1, le=5)], "1 out of 5 stars", "1", 1),
        (choice(["dringend", "normal"]), "Die Anfrage ist nicht dringend.", '"Normal"', "normal"),
        (float, "Die Miete beträgt 2.400 Euro.", "2400", 2400),
        (float, "-$12.50 per share", "-12.50", -12.5),
        (int, "那里有3万人。", '"30000"', 30_000),
        (int, "It costs $72.00 in all.", "72.00", 72),
        (int, "26\nOr rather, 27.", "27", 27),
        (int | None, "The text does not say.", "null", None),
        (bool, "No, parental leave is fully paid.", "false", False),
        (bool, "Nein, sie ist bezahlt.", '"No"', False),
        (datetime.date, "Am 28. Juli 2018.", '"2018-07-28"', datetime.date(2018, 7, 28)),
        (regex(r"\d+(\.\d+)?"), "The version is 3.0.", "3.0", "3.0"),
        (regex("[a-z]+"), "Ines moved to Porto.", '"Porto"', "porto"),
        (
            DELETE,
            "Use:\n```sql\nDELETE FROM a\nWHERE year > 5\n```",
            "DELETE FROM a\nWHERE year > 5",
            "DELETE FROM a WHERE year > 5",
        ),
    ],
)
@pytest.mark.parametrize("can_rewind", [True, False])
def test_restatement_selects_value(constraint, free_answer, restatement, expected, can_rewind):
    model = create_model(free_answer, restatement, direct="[]", can_rewind=can_rewind)
    result = generate(model, constraint)
    assert (result.value, result.free_answer) == (expected, free_answer)


@pytest.mark.parametrize(
    ("constraint", "free_answer", "restatement", "message"),
    [
        (AGE, "Ada, of flat 12, is 74.", "74", "answered 74, but the maximum is 60. Widen"),
        (float, "Die Miete beträgt 2.400 Euro.", "2.400", "answered 2.400"),
        (int, "It weighs 2.5 kg.", "2.5", "answered 2.5, but it must be a whole number"),
        (int, "The 2023 report does not say.", "null", r"no value.*report.*int \| None"),
        (regex(r"\d+"), "It was -$7.", '"-$7"', r"answered '-\$7'"),
        (regex("[A-Z][a-z]+"), "She is in New York.", '"New York"', "answered 'New York'"),
        (regex("[A-Z]"), "The grade is A-.", '"A-"', "answered 'A-'"),
        (CITIES, "She studied in Braga.", '"Braga"', "answered 'Braga'"),
    ],
)
def test_invalid_restatement_raises_with_its_remedy(constraint, free_answer, restatement, message):
    model = create_model(free_answer, restatement, direct=restatement)
    with pytest.raises(constrain.SpoiledValue, match=message) as raised:
        generate(model, constraint, max_tokens=12, on_budget="raise")
    assert raised.value.generation.free_answer == free_answer
    assert generate(model, constraint, on_spoiled="keep").spoils == raised.value.spoils


def test_function_resolves_uncertain_value_without_instruction():
    def create_function(probability):
        model = create_model("2 + 5 = 7", "7", direct="3", probability=probability)
        return constrain.returns(model, int, **GREEDY)(lambda: "Add them.")

    assert create_function(0.95)() == 3
    result = create_function(0.6).generate()
    assert (result.value, result.free_answer) == (7, "2 + 5 = 7")


def test_function_does_not_retry_declined_answer():
    fake = FakeModel([answer("The text does not say.", None), 7])
    with pytest.raises(constrain.SpoiledValue, match="gave no value"):
        constrain.returns(fake, int)(lambda: "How many?")()
    assert len(fake.prompts) == 1


@pytest.mark.parametrize(("direct", "expected"), [("19", 19), ("18", None)])
def test_improbable_value_needs_both_previous_answers(direct, expected):
    hesitant = create_model("It is 19.", "19", probability=0.3)
    undecided = create_model("It is 19.", direct=direct, probability=0.7)
    model = ScriptedModel(
        lambda tokens: (
            hesitant if "final" in decode_tokens(tokens) else undecided
        ).logits_function(tokens)
    )
    (result,) = constrain.generate_many(model, int, [CHAT_MESSAGES], **GREEDY)
    assert result.value == expected


@pytest.mark.parametrize(
    ("free_answer", "expected"), [("It is A1/B2.", "A1-B2"), ("It is A1.", None)]
)
def test_other_layout_needs_support_of_free_answer(free_answer, expected):
    model = create_model(free_answer, '"A1/B2"', probability=0.9)
    (result,) = constrain.generate_many(model, regex("A1-B2"), [CHAT_MESSAGES], **GREEDY)
    assert result.value == expected


def test_restatement_with_repeated_key_raises():
    model = create_model("Not Accra, but Porto.", '"Porto", "value": "Accra"')
    with pytest.raises(constrain.SpoiledValue):
        generate(model, CITIES)


def test_improbable_value_after_declining_raises():
    model = create_model("I cannot tell you that.", restatement="7", probability=0.4)
    with pytest.raises(constrain.SpoiledValue, match="only guessed 7"):
        generate(model, int)


def test_template_restatement_has_key_per_placeholder():
    population = template("{city}: {count}", city=CITIES, count=AGE)
    model = FakeModel([answer("Not Accra.", {"city": "Porto", "count": n}) for n in (12, 74)])
    assert generate(model, population).text == "Porto: 12"
    with pytest.raises(constrain.SpoiledValue, match="/count: the model answered 74"):
        generate(model, population)


@pytest.mark.parametrize(
    ("constraint", "statement", "substitute"),
    [
        (DELETE, "DELETE FROM a WHERE status IN ('x')", "DELETE FROM a"),
        (DELETE, "DELETE FROM a\nWHERE year < 5", "DELETE FROM a WHERE year > 5"),
        (DELETE, "DELETE FROM a GROUP BY year", "DELETE FROM a WHERE year > 1"),
        (
            DELETE,
            "DELETE FROM a WHERE year = 1 OR year = 2",
            "DELETE FROM a WHERE year = 1 AND year = 2",
        ),
        (FIND, "find /a /b -delete", "find /a/b -delete"),
        (FIND, "find /a -L", "find /a -l"),
    ],
)
@pytest.mark.parametrize("wrapper", ["{}", "Run `{}` now.", "Use:\n```\n{}\n```\nThat is all."])
def test_inexpressible_statement_raises(constraint, statement, substitute, wrapper):
    for restatement in (statement, substitute):
        model = create_model(wrapper.format(statement), restatement, direct=substitute)
        with pytest.raises(constrain.SpoiledValue):
            generate(model, constraint)


def test_end_of_turn_closes_code_block():
    def get_reply(prompt):
        return "```sql\nDELETE FROM a" if "final answer" in prompt else "Run `DELETE FROM a` now."

    assert (
        generate(ScriptedModel(create_logits_function(get_reply)), DELETE).text == "DELETE FROM a"
    )


def test_rewrite_can_shorten_qualified_name():
    statement = "DELETE FROM a WHERE order_year > 5"
    model = create_model(f"`{statement}`", statement, direct="DELETE FROM a WHERE year > 5")
    assert generate(model, DELETE).text == "DELETE FROM a WHERE year > 5"


def test_grammar_lays_out_prose_answer():
    card = grammar('root ::= "Name: " [A-Za-z]+ ", age: " [0-9]+')
    model = create_model("Ada is 36.", "Ada, 36", direct="Name: Ada, age: 36")
    assert generate(model, card).text == "Name: Ada, age: 36"
    with pytest.raises(constrain.SpoiledValue):
        generate(create_model("Ada is 36.", "Ada, 36", direct="Name: Ada, age: 63"), card)
    with pytest.raises(constrain.SpoiledValue):
        generate(create_model("Ada is 36.", "36", direct="Name: Eve, age: 36"), card)


@pytest.mark.parametrize(
    ("constraint", "free_answer", "rewrite"),
    [
        (DELETE, "I cannot delete from orders.", "DELETE FROM orders"),
        (DELETE, "TRUNCATE TABLE orders", "DELETE FROM orders"),
        (FIND, "ls /a", "find /a"),
    ],
)
def test_statement_invented_after_other_answer_raises(constraint, free_answer, rewrite):
    with pytest.raises(constrain.SpoiledValue):
        generate(create_model(free_answer, free_answer, direct=rewrite), constraint)


@pytest.mark.parametrize(
    ("free_answer", "restatement", "expected"),
    [
        ("It is -$12.5 a share.", "-12.5", -12.5),
        ("It is -$12.5 a share.", "12.5", None),
        ("It is 12.5 a share.", "-12.5", None),
        ("It is in 10-12.5 a share.", "12.5", 12.5),
        ("Die Miete beträgt 2.400 Euro.", "2.4", None),
    ],
)
def test_free_answer_supports_only_number_with_same_value(free_answer, restatement, expected):
    model = create_model(free_answer, restatement, probability=0.6)
    (result,) = constrain.generate_many(model, float, [CHAT_MESSAGES], answer_first=True, **GREEDY)
    assert result.value == expected


@pytest.mark.parametrize(
    ("constraint", "text"),
    [
        (DELETE, "DELETE FROM orders\nWHERE status = 'x';"),
        (DELETE, "DELETE FROM orders GROUP BY status"),
        (DELETE, "DELETE FROM orders WHERE year = 1 AND status = 'x' AND year = 2"),
        (regex(r"DELETE FROM \w+( WHERE \w+)?"), "DELETE FROM orders\nWHERE x"),
        (regex("(red|blue)(, (red|blue))*"), "red and blue"),
    ],
)
@pytest.mark.parametrize("prompt", [CHAT_MESSAGES, "Go.<assistant>Code:<assistant>"])
def test_masked_output_ends_only_where_model_ends_it(constraint, text, prompt):
    with pytest.raises(constrain.SpoiledValue):
        generate(create_fixed_reply_model(text), constraint, prompt, answer_first=False)


@pytest.mark.parametrize(
    ("constraint", "text", "expected"),
    [
        (DELETE, "DELETE FROM orders;\nThat removes all.", "DELETE FROM orders;"),
        (DELETE, "DELETE FROM orders\n```\nThat removes all.", "DELETE FROM orders"),
        (regex(r"\d+"), "26 floors", "26"),
        (regex("(red|blue)(, (red|blue))*"), "red. It is bright.", "red"),
    ],
)
def test_text_after_model_has_ended_is_dropped(constraint, text, expected):
    assert generate(create_fixed_reply_model(text), constraint, answer_first=False).text == expected


@pytest.mark.parametrize("seed", range(10))
def test_statement_is_returned_complete_or_raises(seed):
    rng = random.Random(seed)
    clauses = ["WHERE year > 5", "AND status = 'x'", "OR year = 1", "LIMIT 3", "ORDER BY year"]
    for _ in range(6):
        parts = ["DELETE FROM orders", *clauses[: rng.randrange(3)]]
        parts += rng.sample(clauses[2:], rng.randrange(2))
        statement = "".join(part + rng.choice([" ", "\n", "\n  "]) for part in parts).strip()
        expected = " ".join(parts) if set(parts).isdisjoint(clauses[2:]) else None
        model = create_model(statement, statement, direct="DELETE FROM orders")
        (result,) = constrain.generate_many(model, DELETE, [CHAT_MESSAGES], **GREEDY)
        assert result.value == expected
        (result,) = constrain.generate_many(
            model, DELETE, [CHAT_MESSAGES], answer_first=False, **GREEDY
        )
        assert result.value in (expected, None)


@pytest.mark.parametrize("seed", range(10))
def test_number_is_returned_unchanged_or_raises(seed):
    rng = random.Random(seed)
    maximum = rng.randrange(5, 5000)
    for number in rng.sample(range(-200, 6000), 10):
        free_answer = rng.choice(["It is {}.", "About **{:,}** of them", "{} is the total!"])
        model = create_model(
            free_answer.format(number), str(number), rng.choice([None, str(number)])
        )
        bounded = Annotated[int, Field(ge=0, le=maximum)]
        (result,) = constrain.generate_many(model, bounded, [CHAT_MESSAGES], **GREEDY)
        assert result.value == (number if 0 <= number <= maximum else None)


def test_raw_prompt_is_resolved_if_mask_removes_its_probability():
    prompt = "Query: Is the leave unpaid?\nAnswer: "
    fake = FakeModel([answer("No, it is fully paid.", False), "true"])
    assert generate(fake, bool, prompt).value is False
    assert generate(fake, bool, prompt).free_answer is None


def test_raw_question_is_answered_in_assistant_turn():
    def get_reply(prompt):
        return "Yes." if prompt == "Is ice cold?<assistant>" else ""

    chat_model = create_logits_function(get_reply)
    end_logits = create_fixed_reply_model("").logits_function(tokenize("<assistant>"))
    model = ScriptedModel(
        lambda tokens: chat_model(tokens) if "<assistant>" in decode_tokens(tokens) else end_logits
    )
    assert generate(model, choice(["yes", "no"]), "Is ice cold?").value == "yes"


def test_raw_completion_in_mid_sentence_is_only_masked():
    colours = choice(["red", "blue"])
    result = generate(FakeModel(["very blue"]), colours, "The sky is", on_spoiled="keep")
    assert (result.text, result.free_answer) == ("blue", None)


def test_raw_completion_that_continues_its_text_is_unchanged():
    result = generate(
        FakeModel(["paris\nQ: And Italy?"]), regex("[a-z ]+"), "A:", on_spoiled="keep"
    )
    assert (result.text, result.free_answer, result.spoils) == ("paris", None, ())


def test_answer_first_applies_to_object():
    fake = FakeModel([answer("It is Ada.", {"name": "Ada"})])
    result = generate(fake, NAME_SCHEMA, answer_first=True)
    assert (result.value, result.free_answer) == ({"name": "Ada"}, "It is Ada.")


def test_free_answer_is_counted_but_does_not_use_max_tokens():
    result = generate(create_model(FLOOR, "26"), int, max_tokens=3, answer_first=True)
    assert result.value == 26
    assert result.generated_token_count == len(tokenize(FLOOR)) + len(tokenize(" 26}"))


def test_max_reasoning_tokens_limits_free_answer():
    cities = choice(["Accra", "Porto"], max_reasoning_tokens=10)
    result = generate(create_model("q" * 2000, '"Porto"'), cities)
    assert (result.value, result.free_answer) == ("Porto", "q" * 10)
    with pytest.raises(constrain.SpoiledValue, match=r"not ended after 10 tokens.*max_reasoning"):
        generate(create_model("q" * 2000, '"Porto"', probability=0.6), cities)


@pytest.mark.parametrize("context_size", range(12, 300, 9))
def test_nearly_full_context_gives_same_value_or_raises(context_size):
    model = create_model("She moved to Porto.", '"Porto"', context_size=context_size)
    (result,) = constrain.generate_many(model, CITIES, [CHAT_MESSAGES], **GREEDY)
    assert result.value == "Porto" or "context" in result.error
    assert result.value == "Porto" or context_size < 280


def test_stop_string_does_not_shorten_value(llama):
    with constrain.activate(llama, regex("26|27|2"), answer_first=False, on_spoiled="keep"):
        bias = dict.fromkeys(llama.tokenize(b"6", add_bos=False), 100)
        with pytest.raises(constrain.GenerationFailed, match="stop string"):
            llama.create_chat_completion(FLOOR_QUESTION, stop=["6"], logit_bias=bias, **GREEDY)


@pytest.mark.parametrize("beam_count", [1, 2])
def test_max_time_does_not_shorten_value(pipeline, beam_count):
    activation = constrain.activate(
        pipeline, regex("2|26{3}"), on_spoiled="keep", answer_first=False
    )
    with activation, pytest.raises(constrain.GenerationFailed, match="stopping criterion"):
        pipeline("26, 26, 26, ", max_new_tokens=8, max_time=1e-9, num_beams=beam_count)


@pytest.mark.parametrize("beam_count", [1, 2])
def test_activation_takes_time_limit_on_transformers(pipeline, beam_count):
    activation = constrain.activate(pipeline, int, time_limit=1e-9)
    with activation, pytest.raises(constrain.GenerationFailed, match="time limit"):
        pipeline(FLOOR_QUESTION, max_new_tokens=8, num_beams=beam_count)


def test_activation_takes_time_limit_on_llama(llama):
    activation = constrain.activate(llama, int, time_limit=1e-9)
    with activation, pytest.raises(constrain.GenerationFailed, match="time limit"):
        llama.create_chat_completion(FLOOR_QUESTION)


def test_stream_omits_discarded_start():
    chunks = constrain.stream(create_model("12 + 5 = 17", "17"), int, CHAT_MESSAGES, **GREEDY)
    assert "".join(chunk.text for chunk in chunks) == "17"


def test_constrained_logprob_is_probability_of_model():
    model = create_model("It is 7.", "7", direct="7", probability=0.6)
    (token,) = generate(model, int, logprobs=0).tokens
    assert math.exp(token.constrained_logprob) == pytest.approx(0.6, abs=0.01)


def test_banned_token_in_answer_raises():
    with pytest.raises(constrain.SpoiledValue):
        generate(create_model("It is 7.", "7"), int, banned_tokens=[ord("7")], max_tokens=9)


def test_resolution_follows_reasoning():
    fake = FakeModel([answer(f"<think>Floor 3, or 26?</think>{FLOOR}", 26)])
    result = generate(fake, int)
    assert (result.reasoning, result.free_answer, result.value) == ("Floor 3, or 26?", FLOOR, 26)


def test_free_answer_may_lead_to_tool_call_or_answer():
    def get_floor(name: str) -> int:
        """Look a floor up."""

    tools = constrain.tools([get_floor], answer=int)
    call = json.dumps({"name": "get_floor", "arguments": {"name": "Ines"}})
    text = f"Let me look. <tool_call>\n{call}\n</tool_call>"
    (tool_call,) = (
        RealTemplateModel("Qwen-Qwen2.5-7B-Instruct", text).generate_reply(tools).tool_calls
    )
    assert tool_call.arguments == {"name": "Ines"}
    assert generate(FakeModel([answer(FLOOR, 26)]), tools).value == 26


def complete_in_activation(llm):
    with constrain.activate(llm, int):
        return llm.create_chat_completion(CHAT_MESSAGES)["choices"][0]["message"]["content"]


ROUTES = {
    "async": lambda llm: asyncio.run(constrain.agenerate(llm, int, CHAT_MESSAGES)).text,
    "batch": lambda llm: next(constrain.generate_many(llm, int, [CHAT_MESSAGES])).text,
    "activation": complete_in_activation,
    "function": lambda llm: constrain.returns(llm, regex(r"\d+"))(lambda: "Go.")(),
    "typed function": lambda llm: str(constrain.returns(llm, int)(lambda: "Go.")()),
    "langchain": lambda llm: ChatConstrained(llm=llm).invoke("Go.", response_format=int).text,
    "llama-index": lambda llm: bind(ConstrainedLLM(llm), int).complete("Go.").text,
}


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("reply", [FLOOR, answer("Not floor 3, but the 26th.", 26)])
def test_every_route_resolves_answer(route, reply):
    assert ROUTES[route](FakeModel([reply])) == "26"


@pytest.mark.parametrize(
    ("constraint", "sentence", "expected"),
    [
        (int, "It holds **66,209** people.", 66209),
        (bool, "No, she does not live there.", False),
        (datetime.date, "It opened on July 28, 2018.", datetime.date(2018, 7, 28)),
        (regex(r"\d{2}:\d{2}"), "It leaves at 7:40 pm.", "19:40"),
        (CITIES, "The city is Porto.", "Porto"),
        (template("{c}: {n}", c=CITIES, n=int), "Porto has 12.", {"c": "Porto", "n": 12}),
    ],
)
def test_fake_restates_bare_sentence(constraint, sentence, expected):
    assert generate(FakeModel([sentence]), constraint).value == expected


def test_server_resolves_answer(serve):
    client = serve(FakeModel([FLOOR, answer("No idea.", None)]))
    result = constrain.generate(client, int, CHAT_MESSAGES)
    assert (result.value, result.free_answer) == (26, FLOOR)
    with pytest.raises(constrain.SpoiledValue, match=r"gave no value.*int \| None"):
        constrain.generate(client, int, CHAT_MESSAGES)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("answer_first", ["auto", True])
def test_activation_on_llama_returns_only_value(granite, stream, answer_first):
    messages = [{"role": "user", "content": "How many arms does an octopus have?"}]
    with constrain.activate(granite, int, answer_first=answer_first) as activation:
        reply = granite.create_chat_completion(messages, stream=stream, max_tokens=4, **GREEDY)
        choices = [response["choices"][0] for response in (reply if stream else [reply])]
    deltas = [choice.get("delta") or choice.get("message") or {} for choice in choices]
    assert "".join(message.get("content", "") for message in deltas) == "8"
    if not stream:
        assert reply["usage"]["completion_tokens"] == activation.results[0].generated_token_count


def test_llama_index_chat_prompt_is_resolved(granite_file):
    llm = LlamaCPP(model_path=str(granite_file), temperature=0, context_window=512, verbose=False)
    with constrain.activate(llm, int):
        assert llm.chat([ChatMessage(**FLOOR_QUESTION[0])]).message.content == "26"


def test_activation_on_transformers_returns_only_value(pipeline):
    with constrain.activate(pipeline, str) as activation:
        (reply,) = pipeline(FLOOR_QUESTION, do_sample=False, max_new_tokens=200)
    content = reply["generated_text"][-1]["content"]
    assert json.loads(content) == activation.results[0].free_answer


def test_forbidden_start_raises_with_beams(pipeline):
    def complete(**options):
        with constrain.activate(pipeline, regex("[0-9]{2}"), **options):
            return pipeline(FLOOR_QUESTION, num_beams=2, do_sample=False, max_new_tokens=5)

    with pytest.raises(constrain.SpoiledValue, match="answer_first=False"):
        complete()
    assert complete(on_spoiled="keep")[0]["generated_text"][-1]["content"].isdigit()


def create_devanagari_model(top_token):
    """Return a model that ranks `top_token` first, and a Devanagari digit above an ASCII one."""

    def compute_logits(tokens):
        logits = np.zeros(len(PIECES), np.float32)
        logits[list("५".encode())] = 5
        logits[ord("7")] = 4
        logits[top_token] = 20
        return logits

    return ScriptedModel(compute_logits)


@pytest.mark.parametrize(
    ("top_token", "prompt", "digit"),
    [(ord("q"), "?", "7"), (ord("q"), "४?", "५"), (0xE0, "?", "५")],
)
def test_digit_is_ascii_unless_prompt_or_top_token_has_other_script(top_token, prompt, digit):
    model = create_devanagari_model(top_token)
    result = constrain.generate(
        model, regex(r"\d"), prompt, on_spoiled="keep", answer_first=False, **GREEDY
    )
    assert result.text == digit
