"""Tests of `/v1/responses`. Every response and event is validated against OpenAI's types."""

import json

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent, response_create_params

from constrain.testing import FakeModel
from support.model_families import ScriptedChatModel, decode_tokens
from support.scripted_model import NAME_SCHEMA, ScriptedModel, create_fixed_reply_model

WEATHER_TOOL = {"type": "function", "name": "weather", "parameters": NAME_SCHEMA, "strict": True}
CLOCK_TOOL = {"type": "function", "name": "clock"}
TOOL_CALL_TEXT = '<tool_call>\n{"name": "weather", "arguments": {"name": "Köln"}}\n</tool_call>'
BOUNDED_INTEGER_FORMAT = {
    "type": "json_schema",
    "name": "n",
    "schema": {"type": "integer", "maximum": 60},
}
EVENT_ADAPTER = pydantic.TypeAdapter(ResponseStreamEvent)


class Named(pydantic.BaseModel):
    name: str


@pytest.fixture(params=["non_streaming", "streaming"])
def create_response(request):
    """A function that sends a request and returns the validated response, in either mode."""

    def create_non_streaming(client, **options):
        response = client.responses.create(**{"model": "any", "input": "Go."} | options)
        return Response.model_validate(response.to_dict())

    def create_streaming(client, **options):
        options = {"model": "any", "input": "Go.", "stream": True} | options
        events = [
            EVENT_ADAPTER.validate_python(event.to_dict())
            for event in client.responses.create(**options)
        ]
        assert [event.sequence_number for event in events] == list(range(len(events)))
        assert events[0].type == "response.created"
        response = events[-1].response
        completed_items = [
            event.item for event in events if event.type == "response.output_item.done"
        ]
        assert completed_items == response.output
        for index, item in enumerate(response.output):
            item_deltas = [
                event
                for event in events
                if event.type.endswith(".delta") and event.output_index == index
            ]
            text = getattr(item, "arguments", None) or (item.content or item.summary)[0].text
            assert "".join(event.delta for event in item_deltas) == text
        return response

    return create_non_streaming if request.param == "non_streaming" else create_streaming


def get_last_prompt(llm):
    return decode_tokens(llm.session.tokens(0))


def test_response_returns_text_and_prepends_instructions(serve, create_response):
    llm = ScriptedChatModel("hermes", "Lima")
    response = create_response(serve(llm), instructions="Be brief.")
    assert (response.status, response.output_text) == ("completed", "Lima")
    assert response.usage.total_tokens > response.usage.input_tokens > 0
    assert get_last_prompt(llm).index("Be brief.") < get_last_prompt(llm).index("Go.")


def test_openai_parse_and_stream_helpers_return_pydantic_model(serve):
    client = serve(create_fixed_reply_model('{"name": "Zoë"}'))
    options = {"model": "any", "input": "Go.", "text_format": Named}
    assert client.responses.parse(**options).output_parsed == Named(name="Zoë")
    with client.responses.stream(**options) as events:
        assert events.get_final_response().output_parsed == Named(name="Zoë")


@pytest.mark.parametrize("use_previous_response_id", [False, True])
def test_tool_loop_returns_reasoning_item_and_preserves_history(
    serve, create_response, use_previous_response_id
):
    llm = ScriptedChatModel("leaves it", f"<think>Hm.</think>{TOOL_CALL_TEXT}\n{TOOL_CALL_TEXT}")
    client = serve(llm)
    first_response = create_response(client, tools=[WEATHER_TOOL], instructions="Only once.")
    reasoning_item, *calls = first_response.output
    assert reasoning_item.content[0].text == "Hm."
    assert [json.loads(call.arguments) for call in calls] == [{"name": "Köln"}] * 2
    assert first_response.usage.output_tokens_details.reasoning_tokens > 0

    llm.script = "Rain."
    tool_outputs = [
        {"type": "function_call_output", "call_id": call.call_id, "output": f"It pours {index}."}
        for index, call in enumerate(calls)
    ]
    previous_items = [
        {"role": "user", "content": [{"type": "input_text", "text": "Go."}]},
        *first_response.output,
    ]
    history = (
        {"previous_response_id": first_response.id}
        if use_previous_response_id
        else {"input": previous_items + tool_outputs}
    )
    second_response = create_response(
        client, **{"input": tool_outputs, "tools": [WEATHER_TOOL]} | history
    )
    assert second_response.output_text == "Rain."
    prompt = get_last_prompt(llm)
    assert prompt.index("Go.") < prompt.rindex("Köln") < prompt.index("It pours 1.")
    assert "Only once." not in prompt


def test_reasoning_is_returned_as_summary_when_requested(serve, create_response):
    client = serve(ScriptedChatModel("leaves it", "<think>Hm.</think>Yes"))
    response = create_response(client, reasoning={"effort": "low", "summary": "auto"})
    assert (response.output[0].summary[0].text, response.output_text) == ("Hm.", "Yes")


@pytest.mark.parametrize(
    "tool_choice",
    [CLOCK_TOOL, {"type": "allowed_tools", "mode": "required", "tools": [CLOCK_TOOL]}],
)
def test_tool_choice_restricts_tool_calls(serve, create_response, tool_choice):
    response = create_response(
        serve(ScriptedChatModel("hermes", TOOL_CALL_TEXT)),
        tools=[WEATHER_TOOL, CLOCK_TOOL],
        tool_choice=tool_choice,
    )
    assert [item.name for item in response.output] == ["clock"]


def test_logprob_tokens_concatenate_to_output_text(serve, create_response):
    response = create_response(
        serve(create_fixed_reply_model("Lima")), include=["message.output_text.logprobs"]
    )
    assert "".join(logprob.token for logprob in response.output[0].content[0].logprobs) == "Lima"


def test_exhausted_token_budget_sets_status_incomplete(serve, create_response):
    response = create_response(serve(create_fixed_reply_model("Hello")), max_output_tokens=2)
    assert (response.status, response.output_text) == ("incomplete", "He")
    assert response.incomplete_details.reason == "max_output_tokens"


def test_distorted_value_raises_api_error(serve, create_response):
    with pytest.raises(openai.APIError, match="answered 74"):
        create_response(
            serve(create_fixed_reply_model("74")), text={"format": BOUNDED_INTEGER_FORMAT}
        )


def test_previous_response_id_requires_stored_response(serve, monkeypatch):
    monkeypatch.setattr("constrain_server.responses.store._MAX_STORED_CHARACTERS", 3000)
    client = serve(create_fixed_reply_model("Yes"))

    def create_response_id(**options):
        return client.responses.create(model="any", input="Go.", **options).id

    evicted_id, unstored_id, _, newest_id = (
        create_response_id(),
        create_response_id(store=False),
        create_response_id(),
        create_response_id(),
    )
    for missing_id in (evicted_id, unstored_id, "resp_1"):
        with pytest.raises(openai.BadRequestError, match="there is no response"):
            create_response_id(previous_response_id=missing_id)
    assert create_response_id(previous_response_id=newest_id)


@pytest.mark.parametrize(
    ("parameters", "expected_message"),
    [
        ({"input": []}, "conversation is empty"),
        ({"input": [{"id": "msg_1"}]}, "no item 'msg_1'"),
        ({"input": [{"role": "user", "content": [{"type": "input_file"}]}]}, "input_file"),
        (
            {"input": [{"role": "user", "content": [{"type": "input_image", "image_url": "a"}]}]},
            "nothing is fetched",
        ),
        ({"tools": [{"type": "web_search"}]}, "tools"),
        ({"truncation": "auto"}, "truncation"),
        ({"background": True}, "background"),
    ],
)
def test_bad_request_error_message_names_cause(
    serve, create_response, parameters, expected_message
):
    with pytest.raises(openai.BadRequestError, match=expected_message):
        create_response(serve(ScriptedModel()), **parameters)


def test_every_openai_parameter_is_validated_or_deliberately_ignored(serve):
    client = serve(ScriptedModel())
    ignored_names = set()
    for name in response_create_params.ResponseCreateParamsBase.__annotations__:
        body = {"input": "a", "max_output_tokens": 1, name: [[0.5]]}
        if client.post_raw_request("/responses", json=body).status_code != 400:
            ignored_names.add(name)
    metadata_names = {"model", "safety_identifier", "metadata", "service_tier"}
    assert {name for name in ignored_names if "cache" not in name} == metadata_names


def test_stored_response_can_be_referenced_retrieved_and_deleted(serve):
    fake_model = FakeModel(["Hello.", "Again."])
    client = serve(fake_model)
    first_response = client.responses.create(model="any", input="Go.")
    input_items = [
        {"type": "item_reference", "id": first_response.output[0].id},
        {"role": "user", "content": "On."},
    ]
    assert client.responses.create(model="any", input=input_items).output_text == "Again."
    assert "Hello." in fake_model.prompts[-1]
    assert client.responses.retrieve(first_response.id).output_text == "Hello."
    client.responses.delete(first_response.id)
    with pytest.raises(openai.NotFoundError):
        client.responses.retrieve(first_response.id)
    with pytest.raises(openai.BadRequestError, match="no item"):
        client.responses.create(model="any", input=input_items)
