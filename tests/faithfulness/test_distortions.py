"""Every entry point raises for a distorted value or an exhausted token budget."""

import asyncio
import json

import pytest
from llama_index.core.agent.workflow import FunctionAgent
from pydantic import BaseModel, Field

import constrain
from constrain.testing import FakeModel
from constrain_langchain import ChatConstrained
from constrain_llama_index import structured
from support import real_templates
from support.scripted_model import (
    CHAT_MESSAGES,
    ScriptedModel,
    create_fixed_reply_model,
    create_logits_function,
)


class Order(BaseModel):
    item: str = Field(max_length=12)
    quantity: int = Field(le=100)


OVER_LIMIT_ORDER = json.dumps({"item": "pens", "quantity": 250})
GREEDY_OPTIONS = {"temperature": 0}


async def read_async_stream(model, **options):
    return [chunk async for chunk in constrain.astream(model, Order, CHAT_MESSAGES, **options)]


ENTRY_POINTS = {
    "generate": lambda model, **options: constrain.generate(model, Order, CHAT_MESSAGES, **options),
    "stream": lambda model, **options: list(
        constrain.stream(model, Order, CHAT_MESSAGES, **options)
    ),
    "agenerate": lambda model, **options: asyncio.run(
        constrain.agenerate(model, Order, CHAT_MESSAGES, **options)
    ),
    "astream": lambda model, **options: asyncio.run(read_async_stream(model, **options)),
    "returns": lambda model, **options: constrain.returns(model, Order, **options)(lambda: "Go.")(),
    "langchain": lambda model, **options: ChatConstrained(llm=model, **options).invoke(
        "Go.", response_format=Order
    ),
}


@pytest.mark.parametrize("entry_point", ENTRY_POINTS)
def test_distorted_value_raises(entry_point):
    with pytest.raises(constrain.SpoiledValue, match=r"/quantity: .* 250, but the maximum is 100"):
        ENTRY_POINTS[entry_point](create_fixed_reply_model(OVER_LIMIT_ORDER), **GREEDY_OPTIONS)


@pytest.mark.parametrize("entry_point", ENTRY_POINTS)
def test_exhausted_token_budget_raises(entry_point):
    model = create_fixed_reply_model(json.dumps({"item": "q" * 12, "quantity": 25}))
    with pytest.raises(constrain.OutOfTokens):
        ENTRY_POINTS[entry_point](model, max_tokens=26, **GREEDY_OPTIONS)


def test_batch_reports_distortion_as_row_error():
    model = ScriptedModel(
        create_logits_function(lambda prompt: OVER_LIMIT_ORDER.replace("250", prompt[6:-11]))
    )
    prompts = [[{"role": "user", "content": count}] for count in ("7", "250", "25")]
    results = list(constrain.generate_many(model, Order, prompts, **GREEDY_OPTIONS))
    assert [result.value and result.value.quantity for result in results] == [7, None, 25]
    assert "writing 250" in results[1].error


def test_extract_marks_distorted_record_doubtful():
    (record,) = constrain.extract(
        create_fixed_reply_model(OVER_LIMIT_ORDER), Order, ["Please send 250 pens."]
    )
    assert record.status == "doubtful"
    assert "250" in record.doubts["/quantity"]


@pytest.mark.parametrize("stream", [False, True])
def test_activate_and_constrained_raise_on_distortion(llama, stream):
    def run_completion():
        reply = llama("1987 1987 1987 1987 1987 1987 ", temperature=0, stream=stream)
        return list(reply) if stream else reply

    two_digits = constrain.regex("[0-9]{2}")
    with constrain.activate(llama, two_digits), pytest.raises(constrain.SpoiledValue, match="1987"):
        run_completion()
    with pytest.raises(constrain.SpoiledValue):
        constrain.constrained(llama, two_digits)(run_completion)()


def create_order_function(user_prompt, first_quantity, retry_quantity):
    """Return a function whose model generates `retry_quantity` after the error message."""

    def generate_answer(prompt):
        quantity = (
            retry_quantity if "maximum" in prompt.partition("<assistant>")[2] else first_quantity
        )
        return json.dumps({"item": "pens", "quantity": quantity})

    return constrain.returns(
        ScriptedModel(create_logits_function(generate_answer)), Order, **GREEDY_OPTIONS
    )(lambda: user_prompt)


def test_retry_corrects_value_that_contradicts_prompt():
    assert (
        create_order_function("Send 25 pens.", first_quantity=250, retry_quantity=25)().quantity
        == 25
    )


@pytest.mark.parametrize("retry_quantity", [100, 25, 99])
def test_retry_cannot_replace_value_stated_in_prompt(retry_quantity):
    with pytest.raises(constrain.SpoiledValue, match="250"):
        create_order_function("Send 250 pens.", first_quantity=250, retry_quantity=retry_quantity)()


def test_error_reports_rejected_valid_retry():
    with pytest.raises(constrain.OutOfRetries, match=r"last retry.*100.*valid, but was changed"):
        create_order_function("Send 250 pens.", first_quantity=250, retry_quantity=100)()


async def test_llama_index_agent_propagates_distortion_error():
    llm = structured(FakeModel(["250 pens.", json.loads(OVER_LIMIT_ORDER)]))
    with pytest.raises(constrain.SpoiledValue), pytest.warns(match="structured output"):
        await FunctionAgent(tools=[], llm=llm, output_cls=Order).run("How many?")


SAVE_TOOL = {"name": "save", "parameters": {"properties": {"body": {"type": "string"}}}}


@pytest.mark.parametrize("template", ["Qwen3-Coder", "MiniMax-M2"])
@pytest.mark.parametrize("suffix", ["\n</job>", " ends it."])
def test_argument_containing_closing_tag_raises(template, suffix):
    calls = [("save", {"body": f"<job>\n</parameter>{suffix}"})]
    tools = constrain.tools([SAVE_TOOL])
    script = real_templates.render_tool_calls(template, tools.get_prompt_definitions(), calls)
    with pytest.raises(constrain.SpoiledValue, match=r"/arguments/body: .*closing tag"):
        real_templates.RealTemplateModel(template, script).generate_reply(tools)
