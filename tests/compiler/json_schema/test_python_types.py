import dataclasses
import datetime
import enum
import uuid
from decimal import Decimal
from typing import Annotated, Literal, TypedDict

import pydantic
import pytest
from pydantic import BaseModel, Field

import constrain
from support.scripted_model import (
    CHAT_MESSAGES,
    create_fixed_reply_model,
    generate_random_output,
    is_allowed_by_mask,
)


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Cat(BaseModel):
    kind: Literal["cat"]
    colour: Colour


class Dog(BaseModel):
    kind: Literal["dog"]
    born: datetime.date | None = None


class Tree(BaseModel):
    pet: Annotated[Cat | Dog, Field(discriminator="kind")]
    children: list[Tree] = []


@dataclasses.dataclass
class Point:
    x: int
    y: float


class Label(TypedDict):
    text: str


Price = Annotated[Decimal, Field(max_digits=5, decimal_places=2, ge=0)]


@pytest.mark.parametrize(
    ("annotation", "expected_type"),
    [
        (Tree, Tree),
        (Point, Point),
        (Label, dict),
        (list[Point], list),
        (dict[int, bool], dict),
        (tuple[int, str], tuple),
        (set[Colour], set),
        (Price, Decimal),
        (Decimal, Decimal),
        (Annotated[Decimal, Field(max_digits=3)], Decimal),
        (datetime.datetime, datetime.datetime),
        (datetime.time, datetime.time),
        (datetime.timedelta, datetime.timedelta),
        (uuid.UUID, uuid.UUID),
        (int | None, int | None),
    ],
)
@pytest.mark.slow
def test_random_logits_generate_instance_of_type(annotation, expected_type, ignore_early_close):
    adapter = pydantic.TypeAdapter(
        dict[Literal["text"], str] if annotation is Label else annotation
    )
    for seed in range(6):
        output = generate_random_output(annotation, seed, max_tokens=80)
        assert isinstance(output.value, expected_type)
        assert output.value == adapter.validate_json(output.text)


@pytest.mark.parametrize(
    "create_annotation",
    [lambda: list[Point], lambda: dict[str, Cat | None], lambda: Literal["a", 1000], lambda: Price],
)
def test_equivalent_annotations_share_cached_constraint(create_annotation):
    assert constrain.json_schema(create_annotation()) is constrain.json_schema(create_annotation())


def test_cache_distinguishes_annotations_that_compare_equal():
    assert constrain.json_schema(list[int | str]).schema["items"]["anyOf"][0]["type"] == "integer"
    assert constrain.json_schema(list[str | int]).schema["items"]["anyOf"][0]["type"] == "string"
    assert is_allowed_by_mask(Literal[1], "1") and is_allowed_by_mask(Literal[True], "true")


def test_generate_returns_pydantic_model_instance():
    cat_json = '{"pet": {"kind": "cat", "colour": "red"}}'
    text = f'{{"pet": {{"kind": "dog", "born": "2020-02-29"}}, "children": [{cat_json}]}}'
    value = constrain.generate(
        create_fixed_reply_model(text), Tree, CHAT_MESSAGES, temperature=0
    ).value
    child = Tree(pet=Cat(kind="cat", colour=Colour.RED))
    assert value == Tree(pet=Dog(kind="dog", born=datetime.date(2020, 2, 29)), children=[child])


def test_decimal_mask_enforces_digit_limits():
    constraint = constrain.json_schema(Price)
    texts = ['"999.99"', "12.5", '"1000"', '"1.234"', "1.234", '"-1"']
    assert [text for text in texts if is_allowed_by_mask(constraint, text)] == texts[:2]
    assert constraint.parse('"0.10"') == Decimal("0.10")


class Even(BaseModel):
    number: int

    @pydantic.field_validator("number")
    @classmethod
    def is_even(cls, number):
        if number % 2:
            raise ValueError("must be even")
        return number


def test_field_validator_runs_after_generation():
    enforcement_by_keyword = {
        row.keyword: row.enforcement for row in constrain.json_schema(Even).explain()
    }
    assert enforcement_by_keyword["is_even()"] == "checked afterwards"
    with pytest.raises(constrain.InvalidOutput, match=r"/number: .*must be even") as error_info:
        constrain.generate(
            create_fixed_reply_model('{"number": 3}'), Even, CHAT_MESSAGES, temperature=0
        )
    assert error_info.value.text == '{"number": 3}'


def test_json_schema_rejects_unsupported_type():
    class Opaque:
        pass

    with pytest.raises(constrain.InvalidConstraint, match="has no JSON Schema"):
        constrain.json_schema(Opaque)
