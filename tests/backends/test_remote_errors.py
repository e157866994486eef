"""The three kinds of server errors, and the fields that a server rejects."""

import json
import threading

import httpx2
import openai
import pytest

import constrain
from support.mock_server import (
    REASONING_MODEL,
    MockOpenAIServer,
    create_completion_response,
    create_error_response,
)
from support.scripted_model import NAME_SCHEMA

ANSWER = '{"name": "Lisbon"}'
TEXTS = ["In Lisbon.", "This row fails in Lisbon.", "Near Lisbon."]


@pytest.fixture(autouse=True)
def disable_backoff(monkeypatch):
    monkeypatch.setattr("constrain.backends.openai.recovery._INITIAL_RETRY_DELAY_SECONDS", 0)


def create_failing_server(status_code, message, should_fail, **fields):
    server = MockOpenAIServer("system", ANSWER)

    def respond(body):
        if not should_fail(body):
            return None
        if status_code is None:
            raise httpx2.ReadTimeout(message)
        return create_error_response(status_code, message, **fields)

    server.request_hook = respond
    return server


def is_failing_row(body):
    return TEXTS[1] in json.dumps(body)


async def collect_batch_errors(server, function_name):
    if function_name == "agenerate_many":
        results = constrain.agenerate_many(server.create_async_client(), NAME_SCHEMA, TEXTS)
        return [result.error async for result in results]
    results = getattr(constrain, function_name)(server.client, NAME_SCHEMA, TEXTS)
    return [result.error for result in results]


@pytest.fixture(params=["extract", "generate_many", "agenerate_many"])
def function_name(request):
    return request.param


@pytest.mark.parametrize("status_code", [408, 429, 500, 502, 503, 504, None])
async def test_transient_error_is_retried_and_logged(function_name, status_code, caplog):
    failures = iter([True, True])
    server = create_failing_server(
        status_code, "busy", lambda body: is_failing_row(body) and next(failures, False)
    )
    assert await collect_batch_errors(server, function_name) == [None] * 3
    assert "retry 2 of" in caplog.text


@pytest.mark.parametrize(
    ("status_code", "message"),
    [
        (400, "This model's maximum context length is 8 tokens."),
        (413, "The body is too large."),
        (429, "Request too large for one on tokens per min (TPM)."),
        (500, "prediction aborted, token repeat limit reached"),
        (None, "timed out"),
    ],
)
async def test_error_of_one_row_becomes_its_error(function_name, status_code, message):
    server = create_failing_server(status_code, message, is_failing_row)
    first_error, error, last_error = await collect_batch_errors(server, function_name)
    assert (first_error, last_error) == (None, None) and message in error


@pytest.mark.parametrize(
    ("status_code", "code"),
    [(401, None), (404, None), (429, None), (429, "insufficient_quota"), (500, None), (503, None)],
)
async def test_error_of_server_stops_batch(function_name, status_code, code):
    server = create_failing_server(status_code, "down", lambda _: True, code=code)
    with pytest.raises(openai.APIStatusError, match="down"):
        await collect_batch_errors(server, function_name)
    assert len(server.request_bodies) <= (1 if code else 11) * len(TEXTS)


@pytest.mark.parametrize("response_body", [{"error": "no credit"}, ["not a completion"]])
async def test_malformed_response_stops_batch(function_name, response_body):
    server = MockOpenAIServer("system")
    server.request_hook = lambda _: httpx2.Response(200, json=response_body)
    with pytest.raises(constrain.BackEndFailed):
        await collect_batch_errors(server, function_name)


def test_row_succeeds_if_server_recovers_before_probe():
    failures = iter([True] * 3)
    server = create_failing_server(500, "restarting", lambda _: next(failures, False))
    assert [
        record.status for record in constrain.extract(server.client, NAME_SCHEMA, TEXTS[:1])
    ] == ["ok"]


def test_run_resumes_without_loss_after_server_outage(tmp_path):
    input_path, output_path = tmp_path / "input.csv", tmp_path / "output.jsonl"
    input_path.write_text("\n".join(["text", *TEXTS]))
    server = create_failing_server(500, "crashed", lambda _: len(server.request_bodies) > 1)
    arguments = (server.client, NAME_SCHEMA, input_path, output_path)
    with pytest.raises(openai.InternalServerError):
        constrain.extract_file(*arguments, column="text", batch_size=1)
    server.request_hook = lambda _: None
    summary = constrain.extract_file(*arguments, column="text")
    assert (summary.ok, summary.ran) == (3, 2)


def test_closing_batch_ends_wait_for_retry():
    server = MockOpenAIServer("system", ANSWER)
    worker_threads = []
    is_rate_limited = threading.Event()

    def respond(body):
        if not is_failing_row(body):
            assert is_rate_limited.wait(30)
            return None
        worker_threads.append(threading.current_thread())
        is_rate_limited.set()
        return httpx2.Response(429, json={}, headers={"retry-after": "60"})

    server.request_hook = respond
    results = constrain.generate_many(server.client, NAME_SCHEMA, TEXTS[:2])
    next(results)
    results.close()
    del results
    worker_threads[0].join(30)
    assert not worker_threads[0].is_alive() and len(worker_threads) == 1


def test_single_call_leaves_retries_to_client():
    server = create_failing_server(503, "busy", lambda _: True)
    with pytest.raises(openai.InternalServerError):
        constrain.generate(server.client, NAME_SCHEMA, "Go.")
    assert len(server.request_bodies) == 1


def test_added_fields_are_dropped_once_per_model(caplog):
    server = MockOpenAIServer("system", ANSWER, models=[REASONING_MODEL])
    records = constrain.extract(server.client, NAME_SCHEMA, TEXTS, batch_size=1)
    assert [record.status for record in records] == ["ok"] * 3
    assert len(server.request_bodies) == len(TEXTS) + 2
    assert "without temperature" in caplog.text and "without logprobs" in caplog.text


def test_classify_supports_model_that_rejects_temperature_and_logprobs():
    server = MockOpenAIServer("system", "receipt", models=[REASONING_MODEL])
    assert constrain.classify(server.client, ["invoice", "receipt"], "Paid.").label == "receipt"
    assert server.request_bodies[-1].keys() == {"model", "messages", "max_completion_tokens"}


@pytest.mark.parametrize(
    "options", [{"temperature": 0}, {"top_p": 0.5}, {"extra_body": {"logprobs": True}}]
)
@pytest.mark.parametrize("function", [constrain.extract, constrain.generate_many])
def test_rejected_user_option_raises(function, options):
    client = MockOpenAIServer("system", ANSWER, models=[REASONING_MODEL]).client
    list(constrain.extract(client, NAME_SCHEMA, TEXTS[:1]))
    with pytest.raises(openai.APIStatusError):
        list(function(client, NAME_SCHEMA, TEXTS, **options))


def test_option_unsupported_by_dialect_stops_batch():
    with pytest.raises(constrain.InvalidOption, match="top_k"):
        list(constrain.generate_many(MockOpenAIServer("library").client, None, TEXTS, top_k=3))


def test_added_fields_are_dropped_in_activation():
    server = MockOpenAIServer("llamacpp", "12")
    server.request_hook = lambda body: (
        "chat_template_kwargs" in body
        and create_error_response(400, "chat_template_kwargs is not supported")
    )
    with constrain.activate(server.client, constrain.regex("[0-9]+")):
        response = server.client.chat.completions.create(
            model="one", messages=[{"role": "user", "content": "Go."}]
        )
    assert response.choices[0].message.content == "12"


def test_added_token_limit_is_dropped_if_it_exceeds_context():
    server = MockOpenAIServer("sglang")
    server.context_size = 2048
    server.request_hook = lambda body: (
        create_completion_response('{"name": "Lis', "length")
        if "max_tokens" in body
        else create_completion_response(ANSWER)
    )
    (record,) = constrain.extract(server.client, NAME_SCHEMA, TEXTS[:1])
    assert (record.status, record.value) == ("ok", {"name": "Lisbon"})
    with pytest.raises(openai.BadRequestError, match="context length"):
        constrain.generate(server.client, NAME_SCHEMA, "Go.", max_tokens=2048)
