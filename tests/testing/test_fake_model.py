"""`FakeModel` works with every API that accepts a real model."""

import datetime
import decimal
import enum
import json
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated

import pydantic
import pytest
from llama_index.core import Document, PromptTemplate, SummaryIndex
from llama_index.core.agent.workflow import FunctionAgent
from pydantic import BaseModel, Field
from starlette.testclient import TestClient

import constrain
from constrain.testing import FakeModel, call
from constrain_langchain import ChatConstrained
from constrain_llama_index import ConstrainedLLM, structured
from constrain_server import create_app
from support.scripted_model import CHAT_MESSAGES

YES_NO = constrain.choice(["yes", "no"])


class Order(BaseModel):
    item: str = Field(max_length=12)
    quantity: int = Field(le=100)


class Invoice(BaseModel):
    customer: str = Field(alias="Customer")
    day: datetime.date
    total: decimal.Decimal
    weight: float
    orders: list[Order]
    note: str | None = None


class Size(enum.Enum):
    SMALL = 1
    LARGE = 2


PENS = Order(item="pens", quantity=3)
INVOICE = Invoice(
    Customer='Zoë "Z" 日本', day="2024-03-05", total="12.50", weight=2.5, orders=[PENS, PENS]
)


def weather(city: str) -> str:
    """The weather in a city."""
    return f"Snow in {city}"


@pytest.mark.parametrize(
    ("constraint", "reply", "value"),
    [
        (Order, PENS, PENS),
        (Order, {"quantity": 3, "item": "pens"}, PENS),
        (Order, '{\n "quantity":3,"item":"pens"}', PENS),
        (constrain.json_schema(Order, whitespace="compact"), PENS, PENS),
        (Invoice, INVOICE, INVOICE),
        (list[Order], [PENS], [PENS]),
        (list[Order], [], []),
        (Order | None, None, None),
        (int, 36, 36),
        (int, "36", 36),
        (str, "36", "36"),
        (str, "a {b}", "a {b}"),
        (bool, False, False),
        (Size, Size.LARGE, Size.LARGE),
        (constrain.choice(Size), Size.LARGE, Size.LARGE),
        (constrain.regex("[0-9]+"), 12, "12"),
        (constrain.choice(["yes", "no"], after="Answer:"), "It is. Answer: yes", "yes"),
        (constrain.choice(["yes", "no"], after="Answer:"), "yes", "yes"),
        (YES_NO, "<think>Hm.</think>no", "no"),
        (constrain.template("{a}: {b}", a=YES_NO, b=Order), {"b": PENS, "a": "no"}, ...),
    ],
)
def test_reply_round_trips_through_every_api(constraint, reply, value):
    value = reply if value is ... else value
    model = FakeModel(lambda _: reply)
    assert constrain.generate(model, constraint, CHAT_MESSAGES).value == value
    assert constrain.generate(model, constraint, CHAT_MESSAGES).overruled == {}
    assert list(constrain.stream(model, constraint, CHAT_MESSAGES))[-1].generation.value == value
    assert constrain.returns(model, constraint)(lambda: "Go.")() == value
    with constrain.activate(model, constraint) as activation:
        model.create_chat_completion(CHAT_MESSAGES)
    assert activation.results[0].value == value


def test_random_text_round_trips_after_random_prompt():
    rng = random.Random(0)
    for _ in range(60):
        prompt, text = ("".join(rng.choices('the ab"{}\n\\é日<', k=12)) for _ in range(2))
        assert constrain.generate(FakeModel([text]), None, prompt).text == text
        assert constrain.generate(FakeModel([[text]]), list[str], prompt).value == [text]
        result = constrain.generate(FakeModel(["here"]), constrain.regex("[a-z]+"), prompt)
        assert result.text == "here"


def test_replies_are_consumed_in_order_and_prompts_are_recorded():
    model = FakeModel(["yes", "no", "yes"])
    answer_question = constrain.returns(model, YES_NO)(lambda question: question)
    assert model.prompts == []
    assert answer_question("Is ice cold?") == "yes"
    assert [result.text for result in constrain.generate_many(model, YES_NO, ["a", "b"])] == [
        "no",
        "yes",
    ]
    assert "Is ice cold?" in model.prompts[0] and model.prompts[1:] == ["a", "b"]
    with pytest.raises(constrain.GenerationFailed, match=r"no reply for call 4.*More"):
        answer_question("More?")


def test_reply_function_supports_concurrent_threads():
    model = FakeModel(lambda prompt: len(prompt))
    with ThreadPoolExecutor(8) as pool:
        values = pool.map(
            lambda size: constrain.generate(model, int, "x" * size).value, range(1, 30)
        )
    assert list(values) == list(range(1, 30))


@pytest.mark.parametrize(
    ("constraint", "reply", "error_type", "message_pattern"),
    [
        (Order, {"item": "pens", "quantity": 250}, constrain.SpoiledValue, "250.*100"),
        (Order, {"item": "blue fountain pens", "quantity": 3}, constrain.SpoiledValue, "/item"),
        (Annotated[list[int], Field(max_length=1)], [1, 2], constrain.SpoiledValue, "1"),
        (Order, {"item": "pens"}, constrain.InvalidOutput, "quantity"),
        (Order, "I would rather chat.", constrain.InvalidOutput, "chat"),
        (YES_NO, "maybe", constrain.InvalidOutput, "maybe"),
        (constrain.regex("[a-z]{3,}[0-9]"), "abc", constrain.InvalidOutput, "abc"),
        (constrain.tools([weather]), call("wether"), constrain.InvalidOutput, "not offered"),
        (
            constrain.tools([weather]),
            call(weather),
            constrain.InvalidOutput,
            "violates the constraint",
        ),
        (Order, call(weather, city="Oslo"), constrain.InvalidOutput, "no tools"),
        (Order, TimeoutError("too slow"), TimeoutError, "too slow"),
        (Order, object(), constrain.InvalidOption, "cannot serialize"),
    ],
)
def test_reply_violating_constraint_raises(constraint, reply, error_type, message_pattern):
    with pytest.raises(error_type, match=message_pattern):
        constrain.generate(FakeModel([reply]), constraint, CHAT_MESSAGES)


def test_on_spoiled_and_token_limits_apply():
    model = FakeModel(lambda _: {"item": "pens", "quantity": 250})
    result = constrain.generate(model, Order, CHAT_MESSAGES, on_spoiled="keep")
    assert result.value.quantity == 25 and list(result.overruled) == ["/quantity"]
    with pytest.raises(constrain.OutOfTokens):
        constrain.generate(FakeModel(["word " * 50]), str, CHAT_MESSAGES, max_tokens=20)
    with pytest.raises(constrain.PromptTooLong):
        constrain.generate(FakeModel([], context_size=20), None, "word " * 50)


def test_single_reply_outside_list_is_rejected():
    with pytest.raises(constrain.InvalidOption, match="in a list"):
        FakeModel("yes")


def test_scripted_tool_calls_are_parsed():
    model = FakeModel([[call(weather, city="Oslo"), call("weather", city="Lima")], "Cold."])
    tools = constrain.tools([weather])
    first_generation = constrain.generate(model, tools, CHAT_MESSAGES)
    assert [tool_call.arguments for tool_call in first_generation.tool_calls] == [
        {"city": "Oslo"},
        {"city": "Lima"},
    ]
    tool_message = {
        "role": "tool",
        "tool_call_id": first_generation.tool_calls[0].id,
        "content": "Snow",
    }
    assert (
        constrain.generate(
            model, tools, [*CHAT_MESSAGES, first_generation.message, tool_message]
        ).text
        == "Cold."
    )
    assert "The weather in a city." in model.prompts[0] and "Snow" in model.prompts[1]


def test_activation_constrains_completion_methods_until_exit():
    model = FakeModel(["yes", "no", "maybe", "maybe"])
    with constrain.activate(model, YES_NO):
        assert model("Cold?", temperature=0)["choices"][0]["text"] == "yes"
        chunks = model.create_chat_completion(CHAT_MESSAGES, stream=True)
        assert "".join(chunk["choices"][0]["delta"]["content"] for chunk in chunks) == "no"
        with pytest.raises(constrain.InvalidOutput):
            model("Cold?")
    assert model("Cold?")["choices"][0]["text"] == "maybe"


async def test_classify_returns_scripted_label():
    model = FakeModel(["no", Size.LARGE, "perhaps"])
    assert constrain.classify(model, ["no", "not at all"], "a")["no"] > 0.99
    assert (await constrain.aclassify(model, Size, "a")).label is Size.LARGE
    with pytest.raises(constrain.InvalidOutput, match="perhaps"):
        constrain.classify(model, ["yes", "no"], "a")


def test_extract_returns_scripted_value():
    text = 'Zoë "Z" 日本 took 3 pens and 3 pens, 2.5 kg for 12.50, on 2024-03-05.'
    (record,) = constrain.extract(FakeModel([INVOICE]), Invoice, [text])
    assert (record.status, record.value) == ("ok", INVOICE)


def test_image_input_is_accepted():
    image_url = "data:image/gif;base64,R0lGODlhAQABAIAAAAAAAP///yH5BAEAAAAALAAAAAABAAEAAAIBRAA7"
    message = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": image_url}}]}
    model = FakeModel([PENS])
    assert constrain.generate(model, Order, [message]).value == PENS
    assert "<|picture|>" in model.prompts[0]


async def test_llama_index_integration_accepts_fake_model():
    model = FakeModel(["yes", "maybe", "no", PENS, call(weather, city="Oslo"), "It snows."])
    index = SummaryIndex.from_documents([Document(text="Ice is cold.")])
    llm = ConstrainedLLM(model)
    with constrain.activate(llm, YES_NO):
        assert str(index.as_query_engine(llm=llm).query("Is ice cold?")) == "yes"
        with pytest.raises(constrain.InvalidOutput):
            await llm.acomplete("Is it?")
        streaming_response = index.as_query_engine(llm=llm, streaming=True).query("Is it hot?")
    assert "".join(streaming_response.response_gen) == "no"
    assert "Ice is cold." in model.prompts[0]
    assert structured(model).structured_predict(Order, PromptTemplate("Order.")) == PENS
    agent = FunctionAgent(tools=[weather], llm=structured(model))
    assert str(await agent.run("And Oslo?")) == "It snows."
    assert "Snow in Oslo" in model.prompts[-1]


def test_langchain_integration_accepts_fake_model():
    chat = ChatConstrained(llm=FakeModel([PENS, {"size": "large"}, call(weather, city="Oslo")]))
    assert chat.with_structured_output(Order).invoke("Order.") == PENS
    untitled_schema = {"type": "object", "properties": {"size": {"enum": ["large"]}}}
    assert chat.with_structured_output(untitled_schema).invoke("Which?") == {"size": "large"}
    assert chat.bind_tools([weather]).invoke("Oslo?").tool_calls[0]["args"] == {"city": "Oslo"}


def test_server_returns_scripted_reply():
    app = create_app(FakeModel([PENS]), "fake")
    body = {"messages": CHAT_MESSAGES, "json_schema": Order.model_json_schema()}
    with TestClient(app, base_url="http://127.0.0.1") as client:
        response = client.post("/v1/chat/completions", json=body).json()
    assert json.loads(response["choices"][0]["message"]["content"]) == PENS.model_dump()


def test_fake_model_imports_no_backend():
    program = (
        "import sys, constrain\n"
        "constrain.returns(constrain.testing.FakeModel([1]), int)(lambda: 'Go.')()\n"
        "print({'llama_cpp', 'torch', 'transformers'} & sys.modules.keys())"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"


def test_secret_value_is_serialized_unmasked():
    login_model = pydantic.create_model("Login", keys=(list[pydantic.SecretStr], ...))
    (key,) = constrain.generate(
        FakeModel([login_model(keys=["abc"])]), login_model, "Go."
    ).value.keys
    assert key.get_secret_value() == "abc"


@pytest.mark.parametrize("is_fake", [True, False])
def test_completion_defaults_to_16_tokens_only_outside_activation(tiny_file, is_fake):
    llm = FakeModel(["ab " * 40] * 3) if is_fake else constrain.load(tiny_file, n_ctx=256)
    assert llm("Go.", temperature=0)["usage"]["completion_tokens"] <= 20
    with constrain.activate(llm, constrain.regex("(ab ){40}"), on_spoiled="keep"):
        assert llm("Go.")["choices"][0]["text"] == "ab " * 40
        with pytest.raises(constrain.GenerationFailed):
            llm("Go.", max_tokens=16)
