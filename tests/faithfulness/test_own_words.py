"""Truncation of `OwnWords` values at their limits, and repair of unescaped quotes."""

import json
import random
from typing import Annotated

import pytest
from pydantic import BaseModel, Field

import constrain
from constrain import OwnWords
from constrain.testing import FakeModel, call
from support.scripted_model import NAME_SCHEMA, create_fixed_reply_model


def create_bounded_string(max_length):
    return Annotated[str, Field(max_length=max_length), OwnWords]


class Post(BaseModel):
    summary: create_bounded_string(32)
    tags: Annotated[list[str], Field(max_length=2), OwnWords]
    total: int = Field(le=100)


def create_post_model(summary="Short.", tags=(), total=25):
    return FakeModel([{"summary": summary, "tags": list(tags), "total": total}])


@pytest.mark.parametrize(
    ("model_text", "expected_text"),
    [
        ("It was approved. Work begins in May.", "It was approved."),
        ("It was approved. Work begins soon. Good.", "It was approved."),
        ("It was approved. Work has begun. Good.", "It was approved. Work has begun."),
        ("A bridge over the river, approved today", "A bridge over the river"),
        ("So Dr. Adams approved the new footbridge", "So Dr. Adams approved the new"),
        ("It was approved. Work begins", "It was approved. Work begins"),
    ],
)
def test_string_is_truncated_at_sentence_or_word_boundary(model_text, expected_text):
    chunks = list(constrain.stream(create_post_model(model_text), Post, "Go."))
    assert chunks[-1].generation.value == Post(summary=expected_text, tags=[], total=25)
    assert json.loads("".join(chunk.text for chunk in chunks))["summary"] == expected_text


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("can_rewind", [True, False])
def test_truncation_never_splits_word(seed, can_rewind):
    rng = random.Random(seed)
    words = rng.choices(["sunny", "the", "Bridge", "fell.", "x", "José", "today,"], k=20)
    max_length = rng.randrange(8, 60)
    model = create_fixed_reply_model(
        json.dumps(" ".join(words), ensure_ascii=False), can_rewind=can_rewind
    )
    text = constrain.generate(
        model, create_bounded_string(max_length), "<assistant>", temperature=0
    ).value
    assert text and [word.strip(".,") for word in text.split()] == [
        word.strip(".,") for word in words[: len(text.split())]
    ]


def test_list_is_truncated_after_complete_item():
    result = constrain.generate(create_post_model(tags=["paper", "office", "bulk"]), Post, "Go.")
    assert (result.value.tags, result.spoils) == (["paper", "office"], ())


def test_unannotated_field_raises_with_remedies():
    with pytest.raises(constrain.SpoiledValue, match=r"^/total: .*OwnWords") as exception_info:
        constrain.generate(create_post_model("q " * 40, total=250), Post, "Send 250.")
    assert "int | None" not in str(exception_info.value)
    with pytest.raises(constrain.SpoiledValue, match=r"int \| None"):
        constrain.generate(create_post_model(total=999), Post, "Send some.")


class Name(BaseModel):
    name: str = Field(max_length=8)


class ComposedName(Name, OwnWords):
    pass


class Both(BaseModel):
    invented: Annotated[Name, OwnWords]
    read: Name


@pytest.mark.parametrize(
    "constraint",
    [ComposedName, Annotated[Name, OwnWords], Name.model_json_schema() | {"x-own-words": True}],
    ids=["base", "annotated", "schema"],
)
def test_own_words_applies_to_entire_class(constraint):
    result = constrain.generate(FakeModel([{"name": "Ada Lovelace"}]), constraint, "Invent one.")
    assert result.text == '{"name": "Ada"}'


def test_own_words_applies_only_to_annotated_field():
    model = FakeModel([{key: {"name": "Ada Lovelace"} for key in Both.model_fields}])
    with pytest.raises(constrain.SpoiledValue) as exception_info:
        constrain.generate(model, Both, "Go.")
    assert [distortion.pointer for distortion in exception_info.value.spoils] == ["/read/name"]


def test_own_words_applies_to_tool_argument():
    def publish(summary: create_bounded_string(20)) -> None:
        """Publish it."""

    model = FakeModel([call(publish, summary="It is done. More will follow.")])
    (tool_call,) = constrain.generate(model, constrain.tools([publish]), "Go.").tool_calls
    assert tool_call.arguments == {"summary": "It is done."}


@pytest.mark.parametrize("sentence", ['Buy the 27" monitor today.', 'He said "hello" to me.'])
def test_unescaped_quote_is_repaired_if_string_occurs_in_prompt(sentence):
    reply = f'{{"name": "{sentence}"}}'
    chunks = list(constrain.stream(FakeModel([reply]), NAME_SCHEMA, f"Copy this: {sentence}"))
    assert json.loads("".join(chunk.text for chunk in chunks)) == {"name": sentence}
    with pytest.raises(constrain.SpoiledValue, match="quote"):
        constrain.generate(FakeModel([reply]), NAME_SCHEMA, "Say something.")
