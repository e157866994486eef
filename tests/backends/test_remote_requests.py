"""Each server receives schemas and fields that it accepts, and no route bypasses an activation."""

import enum
import functools
import json
import re
from pathlib import Path
from typing import Annotated

import httpx2
import jsonschema
import openai
import pydantic
import pytest

import constrain
from support.mock_server import MockOpenAIServer
from support.scripted_model import CHAT_MESSAGES, NAME_SCHEMA

ANSWER = '{"name": "Lisbon"}'
WEBSOCKET_RESOURCES = [
    *("responses", "beta.responses", "realtime", "beta.realtime", "realtime.translations"),
    *("live", "live.forks", "live.sideband"),
]


class Region(enum.Enum):
    EUROPE = "Europe"


class City(pydantic.BaseModel):
    region: Region = pydantic.Field(description="Where it is.")


class Office(pydantic.BaseModel):
    city: City = pydantic.Field(description="Its city.")


class Tree(pydantic.BaseModel):
    children: list[Annotated[Tree, pydantic.Field(description="A subtree.")]]


OFFICE_JSON = '{"city": {"region": "Europe"}}'


@pytest.mark.parametrize(
    ("model_class", "content", "description"),
    [(Office, OFFICE_JSON, "Where it is."), (Tree, '{"value": {"children": []}}', "A subtree.")],
)
def test_described_reference_is_sent_to_openai_as_strict(model_class, content, description):
    server = MockOpenAIServer("system", content)
    assert isinstance(constrain.generate(server.client, model_class, "Go.").value, model_class)
    named_schema = server.request_bodies[-1]["response_format"]["json_schema"]
    assert named_schema["strict"] and description in json.dumps(named_schema)


@pytest.mark.parametrize("owner", ["system", "library"])
def test_nested_model_of_tool_is_inlined(owner):
    call = {"function": {"name": "visit", "arguments": OFFICE_JSON}}
    server = MockOpenAIServer(owner, tool_calls=[call])
    tools = constrain.tools([{"name": "visit", "parameters": Office.model_json_schema()}])
    assert constrain.generate(server.client, tools, CHAT_MESSAGES).tool_calls
    schema = server.request_bodies[-1]["tools"][0]["function"]["parameters"]
    assert schema["properties"]["city"]["properties"]["region"]["enum"] == ["Europe"]


def test_strict_is_omitted_for_dependent_keyword():
    server = MockOpenAIServer("system", ANSWER)
    constrain.generate(server.client, NAME_SCHEMA | {"dependentRequired": {"name": []}}, "Go.")
    assert "strict" not in server.request_bodies[-1]["response_format"]["json_schema"]


@pytest.mark.parametrize(
    "item_schema", [{"$ref": "#"}, {"type": "array", "items": {"$ref": "#/items"}}]
)
def test_reference_in_wrapped_schema_resolves_to_original_target(item_schema):
    server = MockOpenAIServer("system", '{"value": [1, [2]]}')
    nested_list = {"type": "array", "items": {"anyOf": [{"type": "integer"}, item_schema]}}
    assert constrain.generate(server.client, nested_list, "Go.").value == [1, [2]]
    schema = server.request_bodies[-1]["response_format"]["json_schema"]["schema"]
    is_valid = jsonschema.Draft202012Validator(schema).is_valid
    assert is_valid({"value": [1, [2]]}) and not is_valid({"value": [{"value": [2]}]})


def test_top_k_zero_is_sent_to_sglang_as_minus_one():
    server = MockOpenAIServer("sglang", ANSWER)
    constrain.generate(server.client, NAME_SCHEMA, "Go.", top_k=0)
    assert server.request_bodies[-1]["top_k"] == -1


def test_max_completion_tokens_is_sent_to_ollama_as_max_tokens():
    server = MockOpenAIServer("library", ANSWER)
    with constrain.activate(server.client, NAME_SCHEMA):
        server.client.chat.completions.create(
            model="one", messages=CHAT_MESSAGES, max_completion_tokens=50
        )
    (body,) = server.request_bodies
    assert body["max_tokens"] == 50 and "max_completion_tokens" not in body


def test_thinking_is_sent_to_responses_route_as_reasoning_object():
    server = MockOpenAIServer("system")
    item = {"type": "message", "content": [{"type": "output_text", "text": ANSWER}]}
    body = {"object": "response", "status": "completed", "output": [item]}
    server.request_hook = lambda _: httpx2.Response(200, json=body)
    with constrain.activate(server.client, NAME_SCHEMA, thinking=False):
        server.client.responses.create(model="one", input="Go.")
    assert server.request_bodies[-1]["reasoning"] == {"effort": "none"}


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("path", WEBSOCKET_RESOURCES)
def test_activation_rejects_websocket_by_name(path, is_async):
    server = MockOpenAIServer("system")
    client = server.create_async_client() if is_async else server.client
    resource = functools.reduce(getattr, path.split("."), client)
    with (
        constrain.activate(client, NAME_SCHEMA),
        pytest.raises(constrain.UnsupportedModel, match=f"constrain {path}.connect"),
    ):
        resource.connect()


def test_websocket_resources_match_installed_sdk():
    directory = Path(openai.__file__).parent / "resources"
    paths = {
        ".".join(dict.fromkeys(file.relative_to(directory).with_suffix("").parts))
        for file in directory.rglob("*.py")
        if b"    def connect(" in file.read_bytes()
    }
    assert paths == set(WEBSOCKET_RESOURCES)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        (
            "batches.create",
            {"completion_window": "24h", "endpoint": "/v1/responses", "input_file_id": "a"},
        ),
        ("beta.threads.create_and_run", {"assistant_id": "a"}),
        ("beta.threads.runs.create", {"thread_id": "a", "assistant_id": "a"}),
        ("decisions.create", {"input": "a", "model": "one", "questions": []}),
        ("responses.create", {"model": "one", "input": "a", "background": True}),
    ],
)
def test_activation_rejects_unconstrained_route_by_name(name, arguments):
    server = MockOpenAIServer("system")
    method = functools.reduce(getattr, name.split("."), server.client)
    with (
        constrain.activate(server.client, NAME_SCHEMA),
        pytest.raises(constrain.UnsupportedModel, match=re.escape(name)),
    ):
        method(**arguments)
    assert not server.request_bodies


@pytest.mark.parametrize("url", ["chat/completions", "http://127.0.0.1/v1/chat/completions"])
def test_activation_constrains_post_with_any_url_form(url):
    client = MockOpenAIServer("system", "prose").client
    with constrain.activate(client, NAME_SCHEMA), pytest.raises(constrain.InvalidOutput):
        client.post(url, body={"model": "one", "messages": CHAT_MESSAGES}, cast_to=object)
