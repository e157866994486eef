"""The requests sent to each server dialect, and the validation of non-compliant responses."""

import json
import re
import threading
from typing import Annotated

import httpx2
import lmformatenforcer
import openai
import pydantic
import pytest

import constrain
from constrain.testing import FakeModel
from support.mock_server import MockOpenAIServer
from support.scripted_model import CHAT_MESSAGES, NAME_SCHEMA, can_parse, create_fixed_reply_model

DIGITS = constrain.regex("[0-9]+")
KEEP_OPTIONS = {"on_spoiled": "keep"}
TOOLS = [{"name": "weather", "parameters": NAME_SCHEMA}, {"name": "clock"}]


class Order(pydantic.BaseModel):
    quantity: int = pydantic.Field(le=100)


class Quote(pydantic.BaseModel):
    words: Annotated[str, constrain.Verbatim]


def generate_in_activation(client, constraint, stream=False, raw=False, **options):
    with constrain.activate(client, constraint, **options):
        route = client.chat.completions.with_raw_response if raw else client.chat.completions
        response = route.create(model="one", messages=CHAT_MESSAGES, stream=stream)
    if raw:
        return json.loads(response.text)["choices"][0]["message"]["content"]
    if stream:
        return "".join(chunk.choices[0].delta.content or "" for chunk in response)
    return response.choices[0].message.content


CALL_METHODS = {
    "generate": lambda client, constraint: (
        constrain.generate(client, constraint, CHAT_MESSAGES).text
    ),
    "stream": lambda client, constraint: "".join(
        chunk.text for chunk in constrain.stream(client, constraint, CHAT_MESSAGES)
    ),
    "activation": generate_in_activation,
    "streamed activation": lambda client, constraint: generate_in_activation(
        client, constraint, stream=True
    ),
    "raw activation": lambda client, constraint: generate_in_activation(
        client, constraint, raw=True
    ),
}


@pytest.fixture(params=CALL_METHODS)
def generate_text(request):
    return CALL_METHODS[request.param]


def parse_vllm_constraint(body):
    """Return the constraint that vLLM 0.36 would read from `body`.

    This follows its `ChatCompletionRequest`, `StructuredOutputsParams` and XGrammar backend. vLLM
    ignores unknown fields, such as llama-server's `grammar`.
    """
    constraint_fields = dict(body.get("structured_outputs", {}))
    if body.get("response_format", {}).get("type") == "json_schema":
        assert "name" in body["response_format"]["json_schema"]
        constraint_fields["json"] = body["response_format"]["json_schema"]["schema"]
    ((field_name, value),) = constraint_fields.items()
    assert field_name != "grammar" or re.search("^root ::=", value, re.MULTILINE)
    constraint_factories = {"json": constrain.json_schema, "choice": constrain.choice}
    return constraint_factories.get(
        field_name, lambda text: constrain.grammar(text, syntax="gbnf")
    )(value)


@pytest.mark.parametrize(
    ("constraint", "valid_text", "invalid_text"),
    [
        (Order, '{"quantity": 7}', '{"quantity": 250}'),
        (constrain.regex(r"(?!.*x)\w+"), "Köln", "Köxln"),
        (constrain.choice(["yes", "no"]), "no", "maybe"),
        (constrain.grammar("sum = sum, '+', sum | '1';"), "1+1+1", "1+"),
        (constrain.template("{a}: {b}", a=DIGITS, b=Order), '1: {"quantity": 7}', "1: 7"),
    ],
)
def test_vllm_receives_equivalent_constraint_and_output_is_validated(
    generate_text, constraint, valid_text, invalid_text
):
    server = MockOpenAIServer("vllm", valid_text)
    assert generate_text(server.client, constraint) == valid_text
    assert can_parse(parse_vllm_constraint(server.request_bodies[-1]), valid_text)
    constrain.generate(server.client, constraint, CHAT_MESSAGES, on_spoiled="keep")
    server_constraint = parse_vllm_constraint(server.request_bodies[-1])
    assert can_parse(server_constraint, valid_text) and not can_parse(
        server_constraint, invalid_text
    )
    with pytest.raises(constrain.InvalidOutput):
        generate_text(MockOpenAIServer("vllm", invalid_text).client, constraint)


@pytest.mark.parametrize("constraint", [DIGITS, constrain.choice(["12", "34"])])
def test_json_only_server_receives_string_wrapper_schema(generate_text, constraint):
    server = MockOpenAIServer("library", '{ "value": "12" }')
    assert generate_text(server.client, constraint) == "12"
    schema = server.request_bodies[-1]["response_format"]["json_schema"]["schema"]
    assert can_parse(schema, '{"value": "12"}') and not can_parse(schema, '{"value": "12x"}')
    for invalid_content in ("12", '{"value": "x"}'):
        with pytest.raises(constrain.InvalidOutput):
            generate_text(MockOpenAIServer("library", invalid_content).client, constraint)


def test_dialect_and_model_options_override_detection():
    server = MockOpenAIServer("proxy", "12", models=("one", "two"))
    with pytest.raises(constrain.InvalidOption, match="one, two; select one"):
        constrain.generate(server.client, DIGITS, CHAT_MESSAGES)
    constrain.generate(
        server.client, DIGITS, CHAT_MESSAGES, model="two", dialect="llama.cpp", **KEEP_OPTIONS
    )
    generate_in_activation(server.client, DIGITS, dialect="llama.cpp", **KEEP_OPTIONS)
    assert [("grammar" in body, body["model"]) for body in server.request_bodies] == [
        (True, "two"),
        (True, "one"),
    ]
    assert generate_in_activation(MockOpenAIServer("", '{"quantity": 1}', models=()).client, Order)
    with pytest.raises(constrain.InvalidOption, match="only for an openai client"):
        constrain.generate(FakeModel(["1"]), DIGITS, CHAT_MESSAGES, model="two")


def test_options_are_sent_under_dialect_field_names():
    server = MockOpenAIServer("vllm", "12")
    options = {"repeat_penalty": 1.1, "thinking": False, "system_prompt": "Count.", "seed": 0}
    constrain.generate(server.client, DIGITS, "Go.", show_constraint=True, **options)
    *_, body = server.request_bodies
    assert (body["repetition_penalty"], body["seed"], "temperature" in body) == (1.1, 0, False)
    assert body["chat_template_kwargs"]["enable_thinking"] is False
    assert re.fullmatch(
        r"(?s)Count\.Go\..*\[0-9\]\+", "".join(message["content"] for message in body["messages"])
    )


@pytest.mark.parametrize(
    ("owner", "constraint", "options", "message_pattern"),
    [
        ("constrain", lmformatenforcer.RegexParser("a"), {}, "character-level parser"),
        ("constrain", Quote, {}, "Verbatim"),
        ("constrain", constrain.template("{q}", q=Quote), {}, "Verbatim"),
        ("constrain", constrain.regex("a", after="Answer:"), {}, "after="),
        ("constrain", DIGITS, {"draft": constrain.PromptLookup()}, "draft"),
        ("constrain", DIGITS, {"time_limit": 1}, "set a timeout on the client"),
        ("vllm", DIGITS, {"on_budget": "close"}, "on_budget"),
        ("vllm", constrain.tools(TOOLS, answer=Order), {}, "answer= with tools"),
        ("library", DIGITS, {"top_k": 3}, "top_k"),
        ("library", DIGITS, {"logit_bias": {1: -9}}, "logit_bias"),
        ("vllm", DIGITS, {"answer_first": False}, "only a free answer"),
        ("library", constrain.grammar('root ::= "a"'), {}, "only a JSON Schema"),
    ],
)
def test_unsupported_feature_raises_before_request(owner, constraint, options, message_pattern):
    server = MockOpenAIServer(owner)
    with pytest.raises(
        (constrain.InvalidConstraint, constrain.InvalidOption), match=message_pattern
    ):
        constrain.generate(server.client, constraint, CHAT_MESSAGES, **options)
    assert not server.request_bodies


def test_logits_processor_and_sync_call_on_async_client_raise():
    with pytest.raises(constrain.UnsupportedModel, match="remote server"):
        constrain.logits_processor(MockOpenAIServer("vllm").client, DIGITS)
    with pytest.raises(constrain.InvalidOption, match="async form"):
        constrain.generate(openai.AsyncOpenAI(base_url="http://127.0.0.1", api_key="a"), None, "a")


def test_response_format_inside_activation_is_rejected():
    client = MockOpenAIServer("vllm", "12").client
    with constrain.activate(client, Order):
        with pytest.raises(constrain.InvalidOption, match="response_format conflicts"):
            client.chat.completions.parse(
                model="one", messages=CHAT_MESSAGES, response_format=Order
            )
        assert constrain.generate(client, DIGITS, CHAT_MESSAGES).value == "12"


@pytest.mark.parametrize(
    ("finish_reason", "error_type"),
    [
        ("length", constrain.OutOfTokens),
        ("content_filter", constrain.GenerationFailed),
        (None, constrain.BackEndFailed),
    ],
)
def test_valid_text_with_abnormal_finish_reason_raises(generate_text, finish_reason, error_type):
    with pytest.raises(error_type):
        generate_text(MockOpenAIServer("vllm", "12", finish_reason=finish_reason).client, DIGITS)


def create_tool_calling_client(*calls):
    functions = [{"name": name, "arguments": arguments} for name, arguments in calls]
    tool_calls = [
        {"index": index, "id": str(index), "function": function}
        for index, function in enumerate(functions)
    ]
    return MockOpenAIServer("vllm", tool_calls=tool_calls).client


@pytest.mark.parametrize(
    ("calls", "options", "message_pattern"),
    [
        ([("weather", '{"name": 1}')], {}, "arguments of weather"),
        ([("erase", "{}")], {}, "called erase"),
        ([("clock", "{}")], {"choice": "weather"}, "called clock"),
        ([], {"choice": "required"}, "called none"),
        ([("clock", "{}")] * 2, {"parallel": False}, "2 calls"),
    ],
)
def test_invalid_tool_calls_raise(generate_text, calls, options, message_pattern):
    with pytest.raises(constrain.InvalidOutput, match=message_pattern):
        generate_text(create_tool_calling_client(*calls), constrain.tools(TOOLS, **options))


def test_constrain_server_reports_distorted_value(serve, generate_text):
    client = serve(create_fixed_reply_model('{"quantity": 250}'))
    with pytest.raises(constrain.SpoiledValue, match="writing 250") as exc_info:
        generate_text(client, Order)
    assert (exc_info.value.generation.value, exc_info.value.spoils[0].meant) == (
        Order(quantity=25),
        250,
    )
    assert list(exc_info.value.overruled) == ["/quantity"]


def test_constrain_server_applies_on_spoiled_and_on_budget(serve):
    result = constrain.generate(
        serve(create_fixed_reply_model('{"quantity": 250}')),
        Order,
        CHAT_MESSAGES,
        on_spoiled="keep",
    )
    assert list(result.overruled) == ["/quantity"]
    client = serve(create_fixed_reply_model(json.dumps({"name": "q" * 99})))
    with pytest.warns(constrain.ClosedEarlyWarning):
        assert constrain.generate(
            client, NAME_SCHEMA, CHAT_MESSAGES, max_tokens=20, on_budget="close"
        ).closed


def test_decorated_function_retries_with_error_message():
    server = MockOpenAIServer("vllm", '{"quantity": 250}')
    server.request_hook = lambda body: (
        len(body["messages"]) > 1 and server.message.update(content='{"quantity": 25}')
    )
    assert constrain.returns(server.client, Order)(lambda: "Send 25.")() == Order(quantity=25)
    question, _, reason = (message["content"] for message in server.request_bodies[1]["messages"])
    assert question.startswith("Send 25.\n\nThe JSON must have this form")
    assert reason.startswith("That answer was rejected: /quantity")


@pytest.mark.parametrize("is_async", [False, True])
async def test_batch_size_limits_concurrent_requests(is_async):
    server = MockOpenAIServer("vllm", "12")
    barrier = threading.Barrier(3, timeout=30)
    active_requests, active_counts = [], []

    def wait_for_batch(body):
        active_requests.append(body)
        barrier.wait()
        active_counts.append(len(active_requests))
        barrier.wait()
        active_requests.pop()

    server.request_hook = wait_for_batch
    arguments = (server.client, None, iter(["a"] * 30))
    if is_async:
        results = [result async for result in constrain.agenerate_many(*arguments, batch_size=3)]
    else:
        results = list(constrain.generate_many(*arguments, batch_size=3))
    assert [result.value for result in results] == ["12"] * 30
    assert max(active_counts) == 3


def test_authentication_error_propagates_from_generate_many():
    server = MockOpenAIServer("vllm")
    server.request_hook = lambda body: httpx2.Response(401, json={})
    with pytest.raises(openai.AuthenticationError):
        list(constrain.generate_many(server.client, DIGITS, ["a", "b"]))
