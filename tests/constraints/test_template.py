"""Tests for the template constraint."""

import itertools
import pickle
import random
import re
from typing import Annotated

import pytest
from pydantic import BaseModel, Field

import constrain
from constrain import choice, regex, template
from constrain.testing import FakeModel
from support.scripted_model import (
    CHAT_MESSAGES,
    VOCABULARY,
    can_parse,
    create_fixed_reply_model,
    generate_random_output,
    is_allowed_by_mask,
)


class City(BaseModel):
    name: str
    tags: set[int] = set()


BOUNDED_INT = Annotated[int, Field(ge=0, le=100)]
WEATHER_TEMPLATE = template("Cold: {cold}\nWhere: {city}", cold=choice(["yes", "no"]), city=City)
PATTERNS = ["a*", "[ab]+", "a|ab", "b?", "[ab ]{1,3}", "(ab)+", "é|a"]


@pytest.mark.parametrize("seed", range(40))
def test_template_matches_concatenated_regex(seed, ignore_early_close):
    rng = random.Random(seed)
    patterns = rng.choices(PATTERNS, k=3)
    literals = rng.choices(["", "", "a", " ", "ab", "é"], k=4)
    constraint = template(
        "{}{{x}}{}{{y}}{}{{z}}{}".format(*literals),
        **dict(zip("xyz", map(regex, patterns), strict=True)),
    )
    combined_pattern = literals[0] + "".join(
        f"({pattern}){literal}" for pattern, literal in zip(patterns, literals[1:], strict=True)
    )
    outputs = [generate_random_output(constraint, seed + offset) for offset in range(3)]
    random_texts = ["".join(rng.choices("aab é", k=size)) for size in range(9) for _ in range(4)]
    for text in [*(output.text for output in outputs), *random_texts]:
        is_match = re.fullmatch(combined_pattern, text) is not None
        assert can_parse(constraint, text) == is_allowed_by_mask(constraint, text) == is_match, text
    for output in outputs:
        pairs = zip(output.value.values(), literals[1:], strict=True)
        assert literals[0] + "".join(itertools.chain(*pairs)) == output.text
        assert all(map(re.fullmatch, patterns, output.value.values(), strict=True))


def test_value_maps_placeholders_to_parsed_values():
    result = constrain.generate(
        create_fixed_reply_model('Cold: no\nWhere: {"name": "Lima"}'),
        WEATHER_TEMPLATE,
        CHAT_MESSAGES,
    )
    assert result.value == {"cold": "no", "city": City(name="Lima")}
    assert result.overruled == {}
    assert pickle.loads(pickle.dumps(template("{a}", a=int))).parse("1") == {"a": 1}


def test_placeholder_can_contain_following_literal():
    constraint = template("{name} {age}.", name=regex("[A-Za-z ]+"), age=int)
    result = constrain.generate(
        create_fixed_reply_model("Ada of the Lake 36."), constraint, CHAT_MESSAGES
    )
    assert result.value == {"name": "Ada of the Lake", "age": 36}


def test_ambiguous_split_prefers_shortest_first_placeholder():
    constraint = template("{a}-{b}", a=regex(".+"), b=regex(".+"))
    assert constraint.parse("x-y-z") == {"a": "x", "b": "y-z"}


def test_mask_enforces_unique_items_in_placeholder():
    assert is_allowed_by_mask(
        WEATHER_TEMPLATE, 'Cold: no\nWhere: {"name": "", "tags": [1, 2]}', VOCABULARY
    )
    assert not is_allowed_by_mask(WEATHER_TEMPLATE, 'Cold: no\nWhere: {"name": "", "tags": [1, 1]}')


def test_literals_require_no_forward_passes():
    def count_forward_passes(literal):
        model = create_fixed_reply_model(f"{literal}: yes, {literal}: no, {literal}")
        answer = choice(["yes", "no"])
        constraint = template(f"{literal}: {{a}}, {literal}: {{b}}, {literal}", a=answer, b=answer)
        assert constrain.generate(model, constraint, CHAT_MESSAGES).value == {"a": "yes", "b": "no"}
        return model.forward_pass_count

    assert count_forward_passes("Q") == count_forward_passes("A much longer text") == 2


@pytest.mark.parametrize(
    ("constraint", "text", "pointer"),
    [
        (template("Count: {n}\nEnd", n=BOUNDED_INT), "Count: 250\nEnd", "/n"),
        (template("Count: {n}", n=BOUNDED_INT), "Count: -5", "/n"),
        (template("It costs {n}.", n=BOUNDED_INT), "It costs 3.50", "/n"),
        (template("{a} {b}!", a=BOUNDED_INT, b=regex("[0-9]{2}")), "7 123!", "/b"),
        (template("{a}", a=template("<{b}>", b=BOUNDED_INT)), "<250>", "/a/b"),
        (template("{a}.", a=Annotated[list[int], Field(max_length=2)]), "[1, 2, 3].", "/a"),
    ],
)
def test_spoiled_value_reports_placeholder_pointer(constraint, text, pointer):
    with pytest.raises(constrain.SpoiledValue) as exc_info:
        constrain.generate(FakeModel([text]), constraint, CHAT_MESSAGES, answer_first=False)
    assert [distortion.pointer for distortion in exc_info.value.spoils] == [pointer]


def test_forced_literal_is_not_reported_as_overruled():
    result = constrain.generate(
        create_fixed_reply_model("Sure, 12 it is."),
        template("N={n}", n=choice(["a"])),
        CHAT_MESSAGES,
        answer_first=False,
    )
    assert (result.text, result.overruled) == ("N=a", {})


def test_exhausted_budget_raises_or_forces_completion():
    model = create_fixed_reply_model('Cold: no\nWhere: {"name": "' + "Lima " * 30)
    with pytest.raises(constrain.OutOfTokens):
        constrain.generate(model, WEATHER_TEMPLATE, CHAT_MESSAGES, max_tokens=40)
    with pytest.warns(constrain.ClosedEarlyWarning):
        result = constrain.generate(
            model, WEATHER_TEMPLATE, CHAT_MESSAGES, max_tokens=40, on_budget="close"
        )
    assert result.value["city"].name.startswith("Lima") and result.generated_token_count <= 40


def test_stream_yields_partial_placeholder_values():
    constraint = template(
        "{size} {n} {city}", size=choice(["small", "smaller", "large"]), n=int, city=City
    )
    chunks = list(
        constrain.stream(
            create_fixed_reply_model('smaller 123 {"name": "Lima"}'), constraint, CHAT_MESSAGES
        )
    )
    partials = [chunk.partial for chunk in chunks]
    assert {partial.get("size") for partial in partials} - {None} == {"smaller"}
    assert {partial.get("n") for partial in partials} == {None, 123}
    assert {"size": "smaller", "n": 123, "city": {"name": "Li"}} in partials
    assert constraint.parse_partial("small") == {}
    assert partials[-1] == {"size": "smaller", "n": 123, "city": {"name": "Lima"}}


def test_returns_decorator_includes_template_in_prompt():
    model = FakeModel([{"cold": "no", "city": City(name="Lima")}])
    constrain.returns(model, WEATHER_TEMPLATE)(lambda: "Go.")()
    assert "Cold: <cold>\nWhere: <city>" in model.prompts[0] and "yes, no" in model.prompts[0]


@pytest.mark.parametrize(
    ("text", "placeholders", "expected_message"),
    [
        ("{a}", {}, "no constraint"),
        ("{a}", {"a": int, "b": int}, "no placeholder {b}"),
        ("{a}{a}", {"a": int}, "twice"),
        ('{"a": {a}}', {"a": int}, "double it"),
        ("{a", {"a": int}, "cannot be parsed"),
        ("plain", {}, "at least one placeholder"),
        ("{a}", {"a": "[a-z]"}, "in {a}: a bare string"),
        ("{a}", {"a": regex("a", after="So:")}, "reasoning"),
    ],
)
def test_invalid_template_raises_descriptive_error(text, placeholders, expected_message):
    with pytest.raises(constrain.InvalidConstraint, match=re.escape(expected_message)):
        template(text, **placeholders)


def test_real_model_generates_placeholder_values(granite):
    constraint = template(
        "Capital: {city}\nIn Europe: {yes}", city=regex("[A-Z][a-z]+"), yes=choice(["yes", "no"])
    )
    messages = [{"role": "user", "content": "What is the capital of France, and is it in Europe?"}]
    assert (
        constrain.generate(granite, constraint, messages, temperature=0, answer_first=False).value[
            "city"
        ]
        == "Paris"
    )
    with constrain.activate(granite, constraint, answer_first=False):
        reply = granite.create_chat_completion(messages, temperature=0)
    assert reply["choices"][0]["message"]["content"].startswith("Capital: Paris\nIn Europe: ")
