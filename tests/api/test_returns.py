"""`@constrain.returns`, tested with a scripted model."""

import asyncio
import inspect
import pickle

import pydantic
import pytest

import constrain
from support.scripted_model import (
    CHAT_MESSAGES,
    ScriptedModel,
    create_fixed_reply_model,
    create_logits_function,
)


class City(pydantic.BaseModel):
    name: str = pydantic.Field(description="In English")

    @pydantic.field_validator("name")
    @classmethod
    def validate_capitalization(cls, name):
        if not name.istitle():
            raise ValueError("must begin with a capital")
        return name


def create_recording_model(get_answer, **options):
    """Return a model that answers with `get_answer`, and a dict whose keys are its prompts."""
    prompts = {}

    def record_prompt(prompt):
        prompts[prompt] = None
        return get_answer(prompt)

    return ScriptedModel(create_logits_function(record_prompt), **options), prompts


def test_returns_parses_value_and_adds_schema_to_prompt():
    model, prompts = create_recording_model(lambda _: '{"name": "Lima"}')

    @constrain.returns(model, City, temperature=0)
    def get_capital(country):
        """Return the capital."""
        return f"Name the capital of {country}."

    assert get_capital("Peru") == City(name="Lima")
    (prompt,) = prompts
    assert prompt.startswith("<user>Name the capital of Peru.\n\n")
    assert '"name": string  // In English' in prompt
    assert (get_capital.__name__, get_capital.__doc__) == ("get_capital", "Return the capital.")


def test_async_method_accepts_messages_without_mutating_them():
    model, prompts = create_recording_model(lambda _: "no")
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Rain?"}]

    class Forecaster:
        @constrain.returns(model, constrain.choice(["yes", "no"]), temperature=0)
        async def get_answer(self):
            return messages

    assert inspect.iscoroutinefunction(Forecaster.get_answer)
    assert asyncio.run(Forecaster().get_answer()) == "no"
    (prompt,) = prompts
    assert prompt.startswith("<system>Be brief.<user>Rain?") and "yes, no" in prompt
    assert messages[1]["content"] == "Rain?"


def call_sync(decorate):
    return decorate(lambda: "Capital?")()


def call_async(decorate):
    async def get_answer():
        return "Capital?"

    return asyncio.run(decorate(get_answer)())


@pytest.mark.parametrize("call_decorated", [call_sync, call_async])
def test_retry_prompt_includes_validator_message(call_decorated):
    model, prompts = create_recording_model(
        lambda prompt: '{"name": "Lima"}' if "with a capital" in prompt else '{"name": "lima"}'
    )
    assert call_decorated(constrain.returns(model, City, temperature=0)) == City(name="Lima")
    assert '<assistant>{"name": "lima"}<user>That answer was rejected' in list(prompts)[1]


@pytest.mark.parametrize("call_decorated", [call_sync, call_async])
@pytest.mark.parametrize("retries", [0, 2])
def test_out_of_retries_contains_all_attempts(call_decorated, retries):
    model, _ = create_recording_model(
        lambda prompt: f'{{"name": "try {prompt.count("rejected")}"}}'
    )
    with pytest.raises(constrain.OutOfRetries, match="must begin with a capital") as exc_info:
        call_decorated(constrain.returns(model, City, retries=retries, temperature=0))
    attempts = pickle.loads(pickle.dumps(exc_info.value)).attempts
    assert [attempt.text for attempt in attempts] == [
        f'{{"name": "try {n}"}}' for n in range(retries + 1)
    ]
    assert all(attempt.text in str(exc_info.value) and attempt.error for attempt in attempts)


def test_context_overflow_on_retry_preserves_attempts():
    model = create_fixed_reply_model('{"name": "lima"}', context_size=150)
    with pytest.raises(constrain.OutOfRetries) as exc_info:
        call_sync(constrain.returns(model, City, temperature=0))
    assert len(exc_info.value.attempts) == 1 and "context holds" in str(exc_info.value.__cause__)


def test_invalid_options_and_prompt_raise_invalid_option():
    with pytest.raises(constrain.InvalidOption, match="did you mean 'temperature'"):
        constrain.returns(ScriptedModel(), City, temprature=0)
    with pytest.raises(constrain.InvalidOption, match="retries"):
        constrain.returns(ScriptedModel(), City, retries=-1)
    with pytest.raises(constrain.InvalidOption, match="must return a str or a list of messages"):
        constrain.returns(ScriptedModel(), City)(lambda: None)()


def test_generation_message_continues_conversation():
    model, prompts = create_recording_model(lambda _: "yes")
    constraint = constrain.choice(["yes", "no"])
    first_generation = constrain.generate(model, constraint, CHAT_MESSAGES, temperature=0)
    constrain.generate(
        model, constraint, [*CHAT_MESSAGES, first_generation.message, *CHAT_MESSAGES]
    )
    assert list(prompts)[-1] == "<user>Go.<assistant>yes<user>Go.<assistant>"


class Item(pydantic.BaseModel):
    sku: str

    @pydantic.field_validator("sku")
    @classmethod
    def validate_stock(cls, sku, info):
        assert info.context is None or sku in info.context["skus"]
        return sku


def test_with_options_overrides_options_and_validation_context():
    model = constrain.testing.FakeModel(lambda _: {"sku": "B2"})

    class Shop:
        @constrain.returns(model, Item, retries=0)
        def select_item(self, request):
            return request

    select_item = Shop().select_item
    assert select_item.with_options(context={"skus": ["B2"]}, seed=7).generate("Any.").seed == 7
    with pytest.raises(constrain.OutOfRetries):
        select_item.with_options(context={"skus": ["A1"]})("Any.")
    assert select_item("Any.").sku == "B2"
    with pytest.raises(constrain.InvalidOption, match="temperature"):
        select_item.with_options(temprature=1)
