"""Tests of the chat and completions routes, with a scripted model and OpenAI's client."""

import json
import random
import re
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pydantic
import pytest
from openai.types import Completion, completion_create_params
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.chat import completion_create_params as chat_create_params
from prometheus_client.parser import text_string_to_metric_families

import constrain
from constrain import cli
from support.loopback_server import CHAT_COMPLETIONS_ROUTE, LoopbackClient, wait_until
from support.model_families import TEMPLATES, ScriptedChatModel, decode_tokens, tokenize
from support.scripted_model import (
    CHAT_MESSAGES,
    LENIENT_OPTIONS,
    NAME_SCHEMA,
    ScriptedModel,
    create_fixed_reply_model,
)

pytestmark = pytest.mark.usefixtures("ignore_early_close")

WEATHER_TOOL = {"type": "function", "function": {"name": "weather", "parameters": NAME_SCHEMA}}
CLOCK_TOOL = {"type": "function", "function": {"name": "clock"}}
TOOL_CALL_TEXT = '<tool_call>\n{"name": "weather", "arguments": {"name": "Köln"}}\n</tool_call>'
NAME_RESPONSE_FORMAT = {
    "type": "json_schema",
    "json_schema": {"name": "named", "schema": NAME_SCHEMA},
}
LONG_OUTPUT_PARAMETERS = {"structured_outputs": {"regex": "[a-z]{3000}"}, "answer_first": False}


class Named(pydantic.BaseModel):
    name: str


def test_parse_returns_pydantic_model_and_usage(serve):
    client = serve(create_fixed_reply_model('{"name": "Zoë"}'))
    reply = client.chat.completions.parse(
        model="any",
        messages=CHAT_MESSAGES,
        response_format=Named,
        extra_body={"show_schema": False},
    )
    (choice,) = reply.choices
    assert (choice.message.parsed, choice.finish_reason) == (Named(name="Zoë"), "stop")
    assert choice.constrain == {"closed": False, "overruled": {}}
    assert (reply.model, reply.usage.prompt_tokens) == ("the/model", 5)
    assert reply.usage.total_tokens == 5 + reply.usage.completion_tokens > 5
    assert [model.id for model in client.models.list()] == ["the/model"]


def test_streamed_response_matches_non_streaming_response(serve):
    options = {
        "response_format": NAME_RESPONSE_FORMAT,
        "n": 3,
        "seed": 5,
        "temperature": 1,
        "max_tokens": 30,
    }
    options |= {"logprobs": True, "top_logprobs": 2, "extra_body": LENIENT_OPTIONS}
    non_streaming = serve(ScriptedModel()).create_chat_completion(**options)
    # Use a separate server, so that neither request has a prompt cache hit.
    with serve(ScriptedModel()).chat.completions.stream(
        model="any", messages=CHAT_MESSAGES, stream_options={"include_usage": True}, **options
    ) as stream:
        for event in stream:
            if event.type == "chunk":
                ChatCompletionChunk.model_validate(event.chunk.to_dict())
        streamed = stream.current_completion_snapshot
    ChatCompletion.model_validate(non_streaming.to_dict())
    assert len({choice.message.content for choice in non_streaming.choices}) == 3
    assert streamed.usage == non_streaming.usage
    for expected_choice, streamed_choice in zip(
        non_streaming.choices, streamed.choices, strict=True
    ):
        assert Named.model_validate_json(expected_choice.message.content)
        assert streamed_choice.message.content == expected_choice.message.content
        assert streamed_choice.finish_reason == expected_choice.finish_reason
        assert (
            streamed_choice.logprobs.to_dict()["content"]
            == expected_choice.logprobs.to_dict()["content"]
        )
        assert len(expected_choice.logprobs.content[0].top_logprobs) == 2


@pytest.mark.parametrize(
    "parameters",
    [
        {"response_format": NAME_RESPONSE_FORMAT},
        {"response_format": {"type": "json_schema", "json_schema": NAME_SCHEMA}},
        {"response_format": {"type": "json_schema", "schema": NAME_SCHEMA}},
        {"response_format": {"type": "json_object", "schema": NAME_SCHEMA}},
        {"response_format": {**NAME_SCHEMA, "type": "json_schema"}},
        {"response_format": NAME_SCHEMA},
        {"json_schema": NAME_SCHEMA},
        {"structured_outputs": {"json": NAME_SCHEMA}},
        {"structured_outputs": {"json": json.dumps(NAME_SCHEMA)}},
    ],
)
def test_schema_is_enforced_in_every_parameter_format(serve, parameters):
    assert list(
        json.loads(serve(create_fixed_reply_model('{"age": 3}')).generate_text(**parameters))
    ) == ["name"]


@pytest.mark.parametrize(
    ("parameters", "expected_pattern"),
    [
        ({"response_format": {"type": "text"}}, "Hello"),
        ({"response_format": {"type": "json_object"}}, r"\{.*\}"),
        ({"structured_outputs": {"regex": "[0-9]{3}"}, "answer_first": False}, "[0-9]{3}"),
        ({"structured_outputs": {"choice": ["hello", "go"]}}, "hello"),
        ({"structured_outputs": {"grammar": 'root ::= "Hello" | "b"'}}, "Hello"),
        ({"grammar": 'root ::= "a" | "b"', "answer_first": False}, "a|b"),
        ({"stop": "ll"}, "He"),
        ({"max_tokens": 2}, "He"),
        ({"max_completion_tokens": 3, "user": "u", "seed": -1, "tools": None}, "Hel"),
    ],
)
def test_constraint_and_limit_parameters_determine_output(serve, parameters, expected_pattern):
    assert re.fullmatch(
        expected_pattern, serve(create_fixed_reply_model("Hello")).generate_text(**parameters)
    )


@pytest.mark.parametrize("stream", [False, True])
def test_tool_loop_ends_with_answer_in_response_format(serve, stream):
    llm = ScriptedChatModel("hermes", TOOL_CALL_TEXT)
    client = serve(llm)

    def request_choice(messages):
        options = {
            "tools": [WEATHER_TOOL, CLOCK_TOOL],
            "response_format": NAME_RESPONSE_FORMAT,
            "messages": messages,
        }
        if not stream:
            return client.create_chat_completion(**options).choices[0]
        with client.chat.completions.stream(model="any", temperature=0, **options) as events:
            return events.get_final_completion().choices[0]

    tool_call_choice = request_choice(CHAT_MESSAGES)
    (call,) = tool_call_choice.message.tool_calls
    assert (tool_call_choice.finish_reason, tool_call_choice.message.content) == (
        "tool_calls",
        None,
    )
    assert (call.function.name, call.function.arguments) == ("weather", '{"name": "Köln"}')

    llm.script = '{"name": "rain"}'
    tool_result = {"role": "tool", "tool_call_id": call.id, "content": "It pours."}
    answer_choice = request_choice([*CHAT_MESSAGES, tool_call_choice.message, tool_result])
    assert (answer_choice.finish_reason, answer_choice.message.content) == ("stop", llm.script)
    assert "It pours." in decode_tokens(llm.session.tokens(0))


@pytest.mark.parametrize(
    ("options", "expected_names"),
    [
        ({}, ["weather", "weather"]),
        ({"parallel_tool_calls": False}, ["weather"]),
        ({"tool_choice": {"type": "function", "function": {"name": "clock"}}}, ["clock"]),
        ({"tool_choice": "none", "max_tokens": 9}, []),
    ],
)
def test_tool_choice_restricts_tool_calls(serve, options, expected_names):
    reply = serve(
        ScriptedChatModel("hermes", f"{TOOL_CALL_TEXT}\n{TOOL_CALL_TEXT}")
    ).create_chat_completion(tools=[WEATHER_TOOL, CLOCK_TOOL], **options)
    assert [
        call.function.name for call in reply.choices[0].message.tool_calls or ()
    ] == expected_names


def test_reasoning_is_separated_from_content(serve):
    client = serve(ScriptedChatModel("leaves it", '<think>Hm.</think>{"name": "A"}'))
    message = client.create_chat_completion(response_format=NAME_RESPONSE_FORMAT).choices[0].message
    assert (message.reasoning_content, message.content) == ("Hm.", '{"name": "A"}')
    deltas = [
        chunk.choices[0].delta
        for chunk in client.create_chat_completion(
            response_format=NAME_RESPONSE_FORMAT, stream=True
        )
    ]
    assert "".join(getattr(delta, "reasoning_content", "") for delta in deltas) == "Hm."
    message_without_reasoning = (
        client.create_chat_completion(response_format=NAME_RESPONSE_FORMAT, reasoning_effort="none")
        .choices[0]
        .message
    )
    assert not hasattr(message_without_reasoning, "reasoning_content")


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "parameters", [{"response_format": NAME_RESPONSE_FORMAT}, {"tools": [WEATHER_TOOL]}]
)
def test_exhausted_token_budget_sets_finish_reason_length(serve, parameters, stream):
    long_name = json.dumps({"name": "q" * 200})
    script = (
        TOOL_CALL_TEXT.replace('{"name": "Köln"}', long_name)
        if "tools" in parameters
        else long_name
    )
    client = serve(ScriptedChatModel("hermes", script))
    for extra_body, is_closed in [({}, False), ({"on_budget": "close"}, True)]:
        reply = client.create_chat_completion(
            max_tokens=60, stream=stream, extra_body=extra_body, **parameters
        )
        final_choice = (list(reply)[-1] if stream else reply).choices[0]
        assert (final_choice.finish_reason, final_choice.constrain["closed"]) == (
            "length",
            is_closed,
        )


def test_distorted_value_is_error_by_default_and_returned_with_keep(serve):
    client = serve(create_fixed_reply_model("74"))
    parameters = {"json_schema": {"type": "integer", "maximum": 60}}
    with pytest.raises(openai.UnprocessableEntityError, match="answered 74"):
        client.create_chat_completion(extra_body=parameters)
    with pytest.raises(openai.APIError, match="answered 74"):
        list(client.create_chat_completion(extra_body=parameters, stream=True))
    reply = client.create_chat_completion(extra_body=parameters | {"on_spoiled": "keep"})
    assert list(reply.choices[0].constrain["overruled"]) == [""]


@pytest.mark.filterwarnings("ignore:deprecated")
def test_completions_route_accepts_multiple_prompts_and_token_ids(serve):
    client = serve(ScriptedModel())
    options = {"model": "any", "prompt": ["a\n", "bb\n"], "n": 2, "seed": 1, "logprobs": 1}
    options["extra_body"] = {"structured_outputs": {"regex": "[a-z]{6}"}, "answer_first": False}
    reply = Completion.model_validate(client.completions.create(**options).to_dict())
    texts = [choice.text for choice in reply.choices]
    assert [len(text) for text in texts] == [6] * 4
    assert texts == ["".join(choice.logprobs.tokens) for choice in reply.choices]
    assert reply.usage.prompt_tokens == 5
    streamed = [""] * 4
    for chunk in client.completions.create(stream=True, **options):
        streamed[chunk.choices[0].index] += chunk.choices[0].text
    assert streamed == texts
    token_id_reply = client.completions.create(**options | {"prompt": list(b"a\n")})
    assert [choice.text for choice in token_id_reply.choices] == texts[:2]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("parameters", "expected_message"),
    [
        (
            {"json_schema": {"type": "integer", "minimum": 9, "maximum": 1}},
            "json_schema: .*minimum",
        ),
        ({"structured_outputs": {"regex": "(a"}}, "structured_outputs.regex: "),
        ({"response_format": {"type": "json_schema"}}, "needs a schema"),
        ({"response_format": {"type": "json_schema", "json_schema": {"name": "a"}}}, "needs a"),
        ({"response_format": {"type": "yaml"}}, "response_format: .*yaml"),
        ({"response_format": NAME_RESPONSE_FORMAT, "grammar": 'root ::= "a"'}, "clashes"),
        ({"response_format": NAME_RESPONSE_FORMAT, "max_tokens": 1}, "shortest valid output"),
        ({"response_format": NAME_RESPONSE_FORMAT, "stop": "}"}, "stop"),
        ({"messages": [{"role": "user", "content": "a" * 5000}]}, "5002 tokens"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "image_url"),
        ({"messages": []}, "messages"),
        ({"tool_choice": "required"}, "no tools"),
        ({"tools": [WEATHER_TOOL], "tool_choice": CLOCK_TOOL}, "clock"),
        ({"n": 17}, "n: .*16"),
        ({"temperature": -1}, "temperature"),
        ({"audio": {"voice": "a"}}, "audio is not supported"),
        ({"chat_template": "{{ 1 }}"}, "chat_template is not supported"),
        ({"chat_template_kwargs": {"chat_template": "a"}}, "not supported"),
        ({"lora": {"a.gguf": 1}}, "lora is not supported"),
    ],
)
def test_bad_request_error_message_names_cause(serve, parameters, expected_message, stream):
    with pytest.raises(openai.BadRequestError, match=expected_message) as raised:
        serve(ScriptedModel()).create_chat_completion(stream=stream, extra_body=parameters)
    assert raised.value.type == "invalid_request_error"


def test_file_references_in_constraints_are_rejected(serve, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "s.json").write_text(json.dumps(NAME_SCHEMA))
    (tmp_path / "g.gbnf").write_text('root ::= "a"')
    client = serve(ScriptedModel())
    references = [{"$ref": "s.json"}, {"$ref": (tmp_path / "s.json").as_uri()}, "s.json"]
    for parameters in [
        *({"json_schema": reference} for reference in references),
        {"grammar": "g.gbnf"},
    ]:
        with pytest.raises(openai.BadRequestError):
            client.generate_text(**parameters)


def test_every_openai_parameter_is_validated_or_deliberately_ignored(serve):
    client = serve(ScriptedModel())
    routes = {
        CHAT_COMPLETIONS_ROUTE: (chat_create_params, {"messages": CHAT_MESSAGES}),
        "/completions": (completion_create_params, {"prompt": "a"}),
    }
    ignored_names = set()
    for route, (params_module, body) in routes.items():
        for name in params_module.CompletionCreateParamsBase.__annotations__:
            response = client.post_raw_request(route, json=body | {"max_tokens": 1, name: [[0.5]]})
            if response.status_code != 400:
                ignored_names.add(name)
    metadata_names = {"model", "safety_identifier", "metadata", "store", "service_tier"}
    assert {name for name in ignored_names - metadata_names if "cache" not in name} == {
        "prediction",
        "verbosity",
    }


@pytest.mark.slow
def test_fuzzed_bodies_never_cause_server_error(serve):
    client = serve(ScriptedChatModel("hermes", None))
    call = {"id": "1", "function": {"name": "clock", "arguments": "{}"}}
    messages = [
        {"role": "user", "content": [{"type": "text", "text": "Go."}]},
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "noon"},
    ]
    body = {
        "messages": messages,
        "tools": [WEATHER_TOOL],
        "response_format": NAME_RESPONSE_FORMAT,
        "top_k": 3,
    }
    body |= {"tool_choice": "auto", "logit_bias": {"1": 2}, "temperature": 1, "seed": 1}
    invalid_values = [
        None,
        True,
        -1,
        1e300,
        2**70,
        "",
        "x",
        "\ud800",
        [],
        [None],
        [[]],
        {},
        {"type": {}},
    ]
    rng = random.Random(0)

    def corrupt_value(value):
        if not isinstance(value, dict | list) or rng.random() < 0.1:
            return rng.choice(invalid_values)
        corrupted = value.copy()
        key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
        corrupted[key] = corrupt_value(value[key])
        return corrupted

    with httpx.Client(base_url=str(client.base_url)) as http_client:
        for _ in range(150):
            content = json.dumps(corrupt_value(body)).replace(
                '{"messages"', '{"max_tokens": 20, "messages"'
            )
            assert http_client.post(CHAT_COMPLETIONS_ROUTE, content=content).status_code in (
                200,
                400,
                422,
            ), content
        for content in (b"", b"{", b"\xff", b"[" * 9999):
            assert (
                http_client.post(CHAT_COMPLETIONS_ROUTE, content=content).json()["error"]["code"]
                == "invalid_json"
            )
        assert http_client.get("/nothing").json()["error"]["code"] == "unknown_route"


def test_backend_failure_after_first_token_raises_in_client(serve):
    def compute_logits(tokens):
        return ScriptedModel().logits_function(tokens) * (float("nan") if len(tokens) > 10 else 1)

    llm = ScriptedModel(compute_logits)
    llm.forward_pass_hook = lambda feeds: time.sleep(0.01)
    client = serve(llm)
    with pytest.raises(openai.InternalServerError, match="logits contain NaN"):
        client.generate_text(**LONG_OUTPUT_PARAMETERS)
    with pytest.raises(openai.APIError, match="logits contain NaN"):
        list(client.create_chat_completion(stream=True, extra_body=LONG_OUTPUT_PARAMETERS))


def test_concurrent_requests_are_batched(serve):
    llm = ScriptedModel()
    client = serve(llm)
    all_requests_queued = threading.Event()
    llm.forward_pass_hook = lambda feeds: all_requests_queued.wait(30)
    with ThreadPoolExecutor(4) as pool:
        parameters = {"structured_outputs": {"regex": "[a-z]{400}"}, "answer_first": False}
        futures = [pool.submit(client.generate_text, **parameters) for _ in range(4)]
        wait_until(lambda: client.get_queue_size() == 4)
        all_requests_queued.set()
    assert len({future.result() for future in futures}) == 1
    assert llm.peak_batch_size == 4


@pytest.mark.parametrize("stream", [False, True])
def test_client_disconnect_releases_slot_and_queue_capacity(serve, stream):
    llm = ScriptedModel()
    client = serve(llm, max_queue=2)
    forward_pass_started, resume_forward_pass = threading.Event(), threading.Event()
    llm.forward_pass_hook = lambda feeds: (
        llm.forward_pass_count == 3 and (forward_pass_started.set() or resume_forward_pass.wait(30))
    )
    body = json.dumps(
        {"messages": CHAT_MESSAGES, "stream": stream, "n": 2, **LONG_OUTPUT_PARAMETERS}
    )
    with socket.create_connection((client.base_url.host, client.base_url.port)) as connection:
        request_head = (
            f"POST /v1{CHAT_COMPLETIONS_ROUTE} HTTP/1.1\r\nHost: localhost\r\n"
            f"Content-Length: {len(body)}"
        )
        connection.sendall(f"{request_head}\r\n\r\n{body}".encode())
        assert forward_pass_started.wait(30)
        with pytest.raises(openai.RateLimitError) as raised:
            client.create_chat_completion()
        assert raised.value.response.headers["Retry-After"] == "1"
    wait_until(lambda: client.get_queue_size() == 0)
    resume_forward_pass.set()
    wait_until(lambda: not llm.session.is_open)
    assert llm.forward_pass_count == 4


def test_slow_compilation_does_not_block_other_requests(serve, monkeypatch):
    client = serve(create_fixed_reply_model("Hello"))
    compilation_allowed = threading.Event()
    compile_regex = constrain.regex
    monkeypatch.setattr(
        constrain, "regex", lambda pattern: compilation_allowed.wait(30) and compile_regex(pattern)
    )
    with ThreadPoolExecutor(40) as pool:
        slow_futures = [
            pool.submit(client.generate_text, structured_outputs={"regex": "H.*"})
            for _ in range(40)
        ]
        wait_until(lambda: client.get_queue_size() == 40)
        assert client.generate_text() == "Hello"
        assert not any(future.done() for future in slow_futures)
        compilation_allowed.set()
    assert {future.result() for future in slow_futures} == {"Hello"}


def test_oversized_body_is_rejected_with_or_without_content_length(serve):
    client = serve(ScriptedModel(), max_body_bytes=1000)
    with pytest.raises(openai.APIStatusError, match="1,000 bytes") as raised:
        client.create_chat_completion(user="u" * 1000)
    assert raised.value.status_code == 413
    assert client.post_raw_request(content=iter([b" " * 600] * 2)).status_code == 413


@pytest.mark.parametrize(
    ("headers", "expected_status"),
    [
        ({"Host": "localhost:1"}, 200),
        ({"Host": "[::1]:1"}, 200),
        ({"Origin": "http://localhost:3000"}, 200),
        ({"Host": "site.test"}, 403),
        ({"Host": "127.0.0.1.site.test"}, 403),
        ({"Origin": "https://site.test"}, 403),
        ({"Origin": "null"}, 403),
    ],
)
def test_loopback_server_rejects_foreign_host_and_origin(serve, headers, expected_status):
    assert (
        serve(create_fixed_reply_model("a"))
        .post_raw_request(json={"messages": CHAT_MESSAGES}, headers=headers)
        .status_code
        == expected_status
    )


def test_api_key_is_required_except_for_health(serve):
    client = serve(create_fixed_reply_model("Hello"), api_key="secret")
    for send_request in (client.generate_text, client.models.list):
        with pytest.raises(openai.AuthenticationError):
            send_request()
    assert (
        client.post_raw_request(headers={"Authorization": "Bearer é".encode()}).status_code == 401
    )
    assert client.get_queue_size() == 0
    client.api_key = "secret"
    assert client.generate_text() == "Hello"


def test_non_loopback_host_without_api_key_fails_before_model_load(capsys, monkeypatch):
    monkeypatch.delenv("CONSTRAIN_API_KEY", raising=False)
    assert cli.main(["serve", "--host", "0.0.0.0", "--model", "missing.gguf"]) == 2
    assert "CONSTRAIN_API_KEY" in capsys.readouterr().err


@pytest.mark.slow
def test_serve_command_drains_requests_on_sigint_and_never_logs_prompts(tiny_file):
    command = [sys.executable, "-m", "constrain", "serve", "--model", tiny_file, "--port", "0"]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as server:
        try:
            url = server.stdout.readline().split()[-1]
            client = LoopbackClient(base_url=url, api_key="none")
            with pytest.raises(openai.BadRequestError, match="asserts nothing"):
                client.generate_text(json_schema={"name": "Ada"})
            chunks = client.create_chat_completion(
                messages=[{"role": "user", "content": "a secret"}],
                stream=True,
                extra_body={"structured_outputs": {"regex": "[A-Z]{1500}"}, "answer_first": False},
            )
            server.send_signal(signal.SIGINT)
            assert len("".join(chunk.choices[0].delta.content or "" for chunk in chunks)) == 1500
            log, _ = server.communicate(timeout=60)
        finally:
            server.kill()
    assert server.returncode == 0
    assert CHAT_COMPLETIONS_ROUTE in log
    assert "secret" not in log


def test_retrieve_model_accepts_id_with_slash(serve):
    client = serve(ScriptedModel())
    assert client.models.retrieve("the/model") == client.models.list().data[0]
    with pytest.raises(openai.NotFoundError, match="the only model is the/model"):
        client.models.retrieve("another")


def test_schema_is_appended_to_last_user_message_in_tool_loop(serve):
    llm = ScriptedChatModel("hermes", '{"name": "rain"}')
    call = {"id": "1", "function": {"name": "clock", "arguments": "{}"}}
    tool_result = {"role": "tool", "tool_call_id": "1", "content": "noon"}
    messages = [*CHAT_MESSAGES, {"role": "assistant", "tool_calls": [call]}, tool_result]
    serve(llm).create_chat_completion(
        messages=messages, tools=[CLOCK_TOOL], response_format=NAME_RESPONSE_FORMAT
    )
    assert re.search(
        r'(?s)Go\.\n\n.*"name": string  // Who.*noon', decode_tokens(llm.session.tokens(0))
    )


@pytest.mark.parametrize(
    "parameters",
    [
        {"response_format": NAME_RESPONSE_FORMAT, "show_schema": False},
        {"response_format": {"type": "json_object"}},
        {"grammar": 'root ::= "{}"'},
    ],
)
def test_prompt_is_unchanged_when_schema_is_hidden_or_absent(serve, parameters):
    reply = serve(create_fixed_reply_model('{"name": "A"}')).create_chat_completion(
        extra_body=parameters | {"on_spoiled": "keep"}
    )
    assert reply.usage.prompt_tokens == 5


@pytest.mark.parametrize("effort", ["minimal", "low", "medium", "high", "xhigh", "max"])
def test_reasoning_effort_is_passed_to_template_and_enables_reasoning(serve, effort):
    llm = ScriptedChatModel(
        "{{ reasoning_effort }} {{ enable_thinking }}" + TEMPLATES["plain"], "Hi"
    )
    serve(llm).create_chat_completion(reasoning_effort=effort)
    assert decode_tokens(llm.session.tokens(0)).startswith(f"{effort} True")


def test_usage_reports_reasoning_and_cached_tokens(serve):
    client = serve(ScriptedChatModel("leaves it", "<think>Hm.</think>Yes"))
    first_usage, second_usage = (
        client.create_chat_completion().usage,
        client.create_chat_completion().usage,
    )
    assert first_usage.completion_tokens_details.reasoning_tokens == len(tokenize("<think>Hm."))
    assert first_usage.prompt_tokens_details.cached_tokens == 0
    assert second_usage.prompt_tokens_details.cached_tokens == second_usage.prompt_tokens - 1


ROUTE_BODIES = {
    CHAT_COMPLETIONS_ROUTE: {"messages": CHAT_MESSAGES},
    "/completions": {"prompt": "The diagnosis is"},
    "/responses": {"input": "Go."},
}


@pytest.mark.parametrize("route", ROUTE_BODIES)
def test_cached_prefix_is_shared_only_between_requests_with_same_salt(serve, route):
    client = serve(create_fixed_reply_model("ok"))

    def count_cached_tokens(parameters):
        usage = client.post_raw_request(route, json=ROUTE_BODIES[route] | parameters).json()[
            "usage"
        ]
        return (usage.get("prompt_tokens_details") or usage["input_tokens_details"])[
            "cached_tokens"
        ]

    equivalent_parameters = [
        ({}, {"user": "", "prompt_cache_key": None}),
        ({"user": "a"}, {"user": "a"}),
        ({"user": "b"}, {"user": "b", "prompt_cache_key": ""}),
        ({"prompt_cache_key": "b", "user": "b"}, {"prompt_cache_key": "b", "user": "c"}),
        ({"cache_salt": "b", "prompt_cache_key": "b"}, {"cache_salt": "b", "user": "c"}),
        ({}, {}),
    ]
    for first_parameters, second_parameters in equivalent_parameters:
        assert count_cached_tokens(first_parameters) == 0
        assert count_cached_tokens(second_parameters) > 0


@pytest.mark.parametrize("route", ROUTE_BODIES)
def test_invalid_cache_salt_and_max_reasoning_tokens_are_rejected(serve, route):
    client = serve(ScriptedModel())
    for name, value in (("cache_salt", ""), ("user", []), ("max_reasoning_tokens", -1)):
        response = client.post_raw_request(route, json=ROUTE_BODIES[route] | {name: value})
        assert (response.status_code, response.json()["error"]["param"]) == (400, name)


@pytest.mark.parametrize(
    "parameters",
    [{}, {"response_format": NAME_RESPONSE_FORMAT}, {"tools": [WEATHER_TOOL]}],
    ids=["text", "json", "tools"],
)
def test_max_reasoning_tokens_limits_reasoning_of_one_request(serve, parameters):
    reasoning = "Hm. " * 10
    client = serve(ScriptedChatModel("leaves it", f'<think>{reasoning}</think>{{"name": "A"}}'))

    def generate_reasoning(**extra_body):
        reply = client.create_chat_completion(**parameters, extra_body=LENIENT_OPTIONS | extra_body)
        return getattr(reply.choices[0].message, "reasoning_content", "")

    assert generate_reasoning(max_reasoning_tokens=0) == ""
    assert 0 < len(generate_reasoning(max_reasoning_tokens=6)) <= 6
    assert generate_reasoning().strip() == reasoning.strip()


def test_max_reasoning_tokens_applies_to_responses_route(serve):
    client = serve(ScriptedChatModel("leaves it", f"<think>{'Hm. ' * 10}</think>Yes"))
    response = client.responses.create(
        model="any", input="Go.", temperature=0, extra_body={"max_reasoning_tokens": 6}
    )
    assert 0 < len(response.output[0].content[0].text) <= 6


def test_new_prompt_shared_by_choices_is_not_counted_as_cached(serve):
    # The choices start in a nondeterministic order, so a single request could pass by chance.
    options = {
        "response_format": NAME_RESPONSE_FORMAT,
        "n": 3,
        "max_tokens": 30,
        "extra_body": LENIENT_OPTIONS,
    }
    for _ in range(8):
        usage = serve(ScriptedModel()).create_chat_completion(**options).usage
        assert usage.prompt_tokens_details.cached_tokens == 0


def test_logprob_bytes_concatenate_to_multibyte_character(serve):
    (choice,) = serve(create_fixed_reply_model("🐙")).create_chat_completion(logprobs=True).choices
    token_bytes = b"".join(bytes(token.bytes) for token in choice.logprobs.content)
    assert token_bytes == "🐙".encode()


def test_allowed_tools_restricts_tool_calls(serve):
    client = serve(ScriptedChatModel("hermes", TOOL_CALL_TEXT))

    def request_tool_call(*allowed_tools):
        tool_choice = {
            "type": "allowed_tools",
            "allowed_tools": {"mode": "required", "tools": allowed_tools},
        }
        return (
            client.create_chat_completion(tools=[WEATHER_TOOL, CLOCK_TOOL], tool_choice=tool_choice)
            .choices[0]
            .message
        )

    assert [call.function.name for call in request_tool_call(CLOCK_TOOL).tool_calls] == ["clock"]
    with pytest.raises(openai.BadRequestError, match="other is not one of the tools"):
        request_tool_call({"type": "function", "function": {"name": "other"}})


@pytest.mark.parametrize("arguments", ['{"name": "K', "[1]", "name=K"])
def test_malformed_tool_arguments_in_history_are_rendered_as_invalid_json(serve, arguments):
    llm = ScriptedChatModel("hermes", TOOL_CALL_TEXT)
    call = {"id": "1", "function": {"name": "weather", "arguments": arguments}}
    tool_result = {"role": "tool", "tool_call_id": "1", "content": "Try again."}
    messages = [*CHAT_MESSAGES, {"role": "assistant", "tool_calls": [call]}, tool_result]
    assert (
        serve(llm)
        .create_chat_completion(messages=messages, tools=[WEATHER_TOOL])
        .choices[0]
        .message.tool_calls
    )
    assert json.dumps({"invalid_json": arguments}) in decode_tokens(llm.session.tokens(0))


@pytest.mark.parametrize("successful_pass_count", [0, 20])
@pytest.mark.parametrize(
    ("error", "expected_status"),
    [(constrain.GenerationFailed("status -2"), 503), (KeyError("secret"), 500)],
)
def test_backend_failure_returns_server_error(serve, successful_pass_count, error, expected_status):
    llm = ScriptedModel()

    def fail_forward_pass(feeds):
        time.sleep(0.005)
        if llm.forward_pass_count >= successful_pass_count:
            raise error

    llm.forward_pass_hook = fail_forward_pass
    client = serve(llm)
    with pytest.raises(openai.APIError) as raised:
        list(client.create_chat_completion(stream=True, extra_body=LONG_OUTPUT_PARAMETERS))
    assert raised.value.type == "server_error"
    assert "secret" not in raised.value.message
    assert client.post_raw_request(json={"messages": CHAT_MESSAGES}).status_code == expected_status


def test_error_message_with_unpaired_surrogate_is_serialized(serve):
    body = {"messages": CHAT_MESSAGES, "json_schema": '{"type": "\\ud800"}'}
    assert serve(ScriptedModel()).post_raw_request(json=body).status_code == 400


def test_stalled_request_body_times_out_with_408(serve, monkeypatch):
    monkeypatch.setattr("constrain_server.app._BODY_READ_TIMEOUT_SECONDS", 0.05)
    url = serve(ScriptedModel()).base_url
    with socket.create_connection((url.host, url.port), timeout=30) as connection:
        request_head = (
            f"POST /v1{CHAT_COMPLETIONS_ROUTE} HTTP/1.1\r\nHost: localhost\r\nContent-Length: 99"
        )
        connection.sendall(f"{request_head}\r\n\r\n{{".encode())
        assert connection.recv(100).startswith(b"HTTP/1.1 408")


def test_metrics_require_api_key_and_count_tokens_and_errors(serve):
    client = serve(create_fixed_reply_model("Hello"), api_key="key")
    url = str(client.base_url).replace("v1/", "metrics")
    usage = client.create_chat_completion().usage
    list(client.create_chat_completion(stream=True))
    with pytest.raises(openai.BadRequestError):
        client.create_chat_completion(n=99)
    assert httpx.get(url).status_code == 401
    metrics_text = httpx.get(url, headers={"Authorization": "Bearer key"}).text
    samples = [
        sample
        for family in text_string_to_metric_families(metrics_text)
        for sample in family.samples
    ]
    values = {(sample.name, *sorted(sample.labels.values())): sample.value for sample in samples}
    assert values["constrain_queue_outputs",] == 0
    assert values["constrain_tokens_total", "prompt"] == 2 * usage.prompt_tokens
    assert values["constrain_tokens_total", "completion"] == 2 * usage.completion_tokens
    assert values["constrain_time_to_first_token_seconds_count",] == 2
    assert values["constrain_refusals_total", "400", "invalid_value"] == 1
    assert values["constrain_refusals_total", "401", "invalid_api_key"] == 1


def test_reasoning_effort_none_is_accepted_when_reasoning_cannot_be_disabled(serve):
    reply = serve(
        ScriptedChatModel("always thinks", "<think>\nHm.</think>Yes")
    ).create_chat_completion(reasoning_effort="none")
    assert reply.choices[0].message.content == "Yes"
