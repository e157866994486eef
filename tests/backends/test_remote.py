"""The remote backend, tested against the constrain server and llama-server with real weights."""

import asyncio
import contextlib
import enum
import inspect
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import openai
import pydantic
import pytest

import constrain
from support import loopback_server

CAPITAL_PROMPT = "What is the capital of France? Answer in one word."
CAPITAL_MESSAGES = [{"role": "user", "content": CAPITAL_PROMPT}]
FOUR_UPPERCASE_LETTERS = constrain.regex("[A-Z]{4}")
GREEDY_OPTIONS = {"temperature": 0, "max_tokens": 60}


class City(pydantic.BaseModel):
    name: str


class CityName(enum.Enum):
    ROME = "Rome"
    PARIS = "Paris"


def weather(city: str) -> str:
    """Get the weather in a city."""


def clock() -> str:
    """Get the time."""


@contextlib.contextmanager
def run_llama_server(model_file, *arguments):
    search_path = os.pathsep.join(
        [str(Path(sys.prefix, "llama-server", "bin")), os.environ["PATH"]]
    )
    executable = shutil.which("llama-server", path=search_path)
    if executable is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("this needs llama-server")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    thread_count = os.environ.get("OMP_NUM_THREADS", "2")
    command = [executable, "-m", model_file, "-c", "4096", "-t", thread_count, "--port", str(port)]
    url = f"http://127.0.0.1:{port}/v1"

    def is_healthy():
        assert server.poll() is None
        with contextlib.suppress(httpx.TransportError):
            return httpx.get(f"{url}/health").is_success

    with subprocess.Popen([*command, *arguments, "--offline"], stderr=subprocess.DEVNULL) as server:
        try:
            loopback_server.wait_until(is_healthy)
            yield url
        finally:
            server.kill()


@pytest.fixture(scope="module", params=["constrain", "llama-server"])
def url(request, granite_file):
    if request.param == "llama-server":
        with run_llama_server(granite_file) as url:
            yield url
    else:
        with loopback_server.serve_model(request.getfixturevalue("granite")) as client:
            yield str(client.base_url)


@pytest.fixture
def client(url):
    with openai.OpenAI(base_url=url, api_key="none") as client:
        yield client


@pytest.fixture
async def async_client(url):
    async with openai.AsyncOpenAI(base_url=url, api_key="none") as client:
        yield client


@pytest.mark.parametrize(
    ("constraint", "value"),
    [
        (City, City(name="Paris")),
        (constrain.regex(r"\w+"), "Paris"),
        (constrain.regex(r"(?!R)(?i:p)[a-z]{4}"), "Paris"),
        (constrain.choice(CityName), CityName.PARIS),
        (constrain.grammar('root ::= "Rome" | "Paris"'), "Paris"),
        (constrain.grammar("<word> ::= <word> <letter> | 'P'\n<letter> ::= [a-z]"), "Paris"),
        (constrain.grammar('start: "P" REST\nREST: /[a-z]+/'), "Paris"),
        (
            constrain.template(
                'The "capital" {{é}}: {short}\nAs JSON: {city}',
                short=constrain.choice(CityName),
                city=City,
            ),
            {"short": CityName.PARIS, "city": City(name="Paris")},
        ),
    ],
)
def test_server_enforces_each_constraint_type(client, constraint, value):
    # The small model cannot restate a template, so only the server's mask selects its values.
    options = {"answer_first": False, "on_spoiled": "keep"} if isinstance(value, dict) else {}
    result = constrain.generate(client, constraint, CAPITAL_PROMPT, **GREEDY_OPTIONS, **options)
    assert result.value == value
    assert result.input_token_count > 0


def test_stream_chunks_concatenate_to_generation_text(client):
    chunks = list(constrain.stream(client, City, CAPITAL_MESSAGES, **GREEDY_OPTIONS))
    assert "".join(chunk.text for chunk in chunks) == chunks[-1].generation.text
    assert (chunks[-1].partial, chunks[-1].generation.value) == (
        {"name": "Paris"},
        City(name="Paris"),
    )


def test_exhausted_max_tokens_raises(client):
    with pytest.raises(constrain.OutOfTokens):
        constrain.generate(
            client, constrain.regex(".+"), "Tell a story.", max_tokens=3, seed=0, on_spoiled="keep"
        )


def test_generate_many_preserves_order_and_isolates_failure(client):
    prompts = [CAPITAL_PROMPT, "word " * 5000, CAPITAL_PROMPT.replace("France", "Norway")]
    capitals = constrain.choice(["Oslo", "Paris"])
    first, failed, last = constrain.generate_many(
        client, capitals, prompts, batch_size=2, **GREEDY_OPTIONS
    )
    assert (first.value, last.value) == ("Paris", "Oslo")
    assert "context" in failed.error


def test_decorated_function_returns_scalar(client):
    @constrain.returns(client, int, **GREEDY_OPTIONS)
    def extract_age(text):
        return f"{text} How old is she?"

    assert extract_age("Ada is 36 years old.") == 36
    assert "".join(chunk.text for chunk in extract_age.stream("Ada is 36 years old.")) == "36"


def test_tool_call_and_result_round_trip(client):
    messages = [{"role": "user", "content": "What is the weather in Oslo?"}]
    tools = constrain.tools([weather, clock])
    first_generation = list(constrain.stream(client, tools, messages, **GREEDY_OPTIONS))[
        -1
    ].generation
    (call,) = first_generation.tool_calls
    assert (call.name, call.arguments) == ("weather", {"city": "Oslo"})
    messages += [
        first_generation.message,
        {"role": "tool", "tool_call_id": call.id, "content": "17 degrees"},
    ]
    assert "17" in constrain.generate(client, tools, messages, **GREEDY_OPTIONS).value


@pytest.mark.parametrize("client_fixture", ["client", "async_client"])
async def test_async_functions_accept_sync_and_async_clients(client, async_client, client_fixture):
    llm = client if client_fixture == "client" else async_client

    @constrain.returns(llm, City, **GREEDY_OPTIONS)
    async def get_capital():
        return CAPITAL_PROMPT

    paris = City(name="Paris")
    assert (await constrain.agenerate(llm, City, CAPITAL_MESSAGES, **GREEDY_OPTIONS)).value == paris
    assert [
        chunk async for chunk in constrain.astream(llm, City, CAPITAL_MESSAGES, **GREEDY_OPTIONS)
    ][-1].generation.value
    results = constrain.agenerate_many(
        llm, City, [CAPITAL_MESSAGES, CAPITAL_MESSAGES], **GREEDY_OPTIONS
    )
    assert [result.value async for result in results] == [paris, paris]
    assert await get_capital() == paris


def generate_chat_text(client, **options):
    response = client.chat.completions.create(
        model="any", messages=CAPITAL_MESSAGES, **GREEDY_OPTIONS, **options
    )
    if options.get("stream"):
        return "".join(chunk.choices[0].delta.content or "" for chunk in response if chunk.choices)
    return response.choices[0].message.content


@pytest.mark.filterwarnings("ignore:deprecated")
def test_activation_constrains_each_route_but_not_concurrent_request(client):
    with ThreadPoolExecutor(1) as pool:
        can_start = threading.Event()
        concurrent_request = pool.submit(lambda: can_start.wait(30) and generate_chat_text(client))
        with constrain.activate(client, FOUR_UPPERCASE_LETTERS, on_spoiled="keep") as activation:
            can_start.set()
            texts = [
                generate_chat_text(client),
                generate_chat_text(client, stream=True),
                generate_chat_text(client.with_options(timeout=60)),
                client.completions.create(model="any", prompt=CAPITAL_PROMPT).choices[0].text,
                client.responses.create(model="any", input=CAPITAL_PROMPT).output_text,
            ]
            assert "Paris" in concurrent_request.result()
    assert all(re.fullmatch("[A-Z]{4}", text) for text in texts)
    assert [result.text for result in activation.results] == texts
    assert not any(inspect.ismethod(value) for value in vars(client).values())
    assert "Paris" in generate_chat_text(client)


async def test_constrained_decorator_supports_async_client(async_client):
    @constrain.constrained(async_client, City)
    async def get_capital(**options):
        create = async_client.chat.completions.create
        return await create(model="any", messages=CAPITAL_MESSAGES, **GREEDY_OPTIONS, **options)

    non_streaming_text = (await get_capital()).choices[0].message.content
    deltas = [
        chunk.choices[0].delta.content or "" async for chunk in await get_capital(stream=True)
    ]
    assert City.model_validate_json(non_streaming_text) == City.model_validate_json("".join(deltas))


async def release_finished_tasks():
    """Yield to the event loop until it frees its finished tasks, which retain the hooks."""
    for _ in range(5):
        await asyncio.sleep(0)


async def test_activation_constrains_llama_index_wrapper(url):
    from llama_index.llms.openai_like import OpenAILike

    llm = OpenAILike(
        model="any", api_base=url, api_key="none", is_chat_model=True, **GREEDY_OPTIONS
    )
    with constrain.activate(llm, FOUR_UPPERCASE_LETTERS, on_spoiled="keep"):
        texts = [llm.complete(CAPITAL_PROMPT).text, (await llm.acomplete(CAPITAL_PROMPT)).text]
        sync_stream = llm.stream_complete(CAPITAL_PROMPT)
        async_stream = await llm.astream_complete(CAPITAL_PROMPT)
    texts += [list(sync_stream)[-1].text, [chunk async for chunk in async_stream][-1].text]
    assert all(re.fullmatch("[A-Z]{4}", text) for text in texts)
    await release_finished_tasks()
    assert type(llm) is OpenAILike
    assert "Paris" in llm.complete(CAPITAL_PROMPT).text


async def test_activation_constrains_langchain_wrapper(url):
    from langchain_openai import ChatOpenAI

    llm = ChatOpenAI(model="any", base_url=url, api_key="none", **GREEDY_OPTIONS)
    with constrain.activate(llm, FOUR_UPPERCASE_LETTERS, on_spoiled="keep"):
        texts = [llm.invoke(CAPITAL_PROMPT).text, (await llm.ainvoke(CAPITAL_PROMPT)).text]
        texts += [message.text for message in llm.batch([CAPITAL_PROMPT, CAPITAL_PROMPT])]
        sync_stream = llm.stream(CAPITAL_PROMPT)
    texts.append("".join(chunk.text for chunk in sync_stream))
    assert all(re.fullmatch("[A-Z]{4}", text) for text in texts)
    await release_finished_tasks()
    assert type(llm) is ChatOpenAI
    assert "Paris" in llm.invoke(CAPITAL_PROMPT).text


def test_value_above_maximum_raises(client):
    class Age(pydantic.BaseModel):
        age: int = pydantic.Field(le=60)

    with pytest.raises(constrain.SpoiledValue, match="74"):
        constrain.generate(client, Age, "Ada is 74. Give her age as JSON.", **GREEDY_OPTIONS)


def test_classify_returns_label_probabilities(client):
    result = constrain.classify(client, ["positive", "negative"], "I loved this film.")
    assert result.label == "positive" and 0.5 < result["positive"] < 1


def test_extract_command_uses_server(url, tmp_path, capsys):
    from constrain import cli

    (tmp_path / "a.txt").write_text("We flew to Lima.")
    arguments = [str(tmp_path / "a.txt"), "--fields", "city", "--server", url, "--confidence"]
    cli.main(["extract", *arguments])
    record = json.loads(capsys.readouterr().out)
    assert (record["value"], record["spans"]) == ({"city": "Lima"}, {"/city": [11, 15]})
    assert 0 < record["confidence"]["/city"] <= 1


async def test_llama_index_structured_accepts_client_subclass(client):
    client.__class__ = type("ClientSubclass", (openai.OpenAI,), {})
    from llama_index.core import PromptTemplate

    from constrain_llama_index import structured

    llm = structured(client)
    question = PromptTemplate("We flew to Lima. Which city was it?")
    predict_options = {"llm_kwargs": GREEDY_OPTIONS}
    assert llm.structured_predict(City, question, **predict_options).name == "Lima"
    assert (await llm.astructured_predict(City, question, **predict_options)).name == "Lima"
    assert list(llm.stream_structured_predict(City, question, **predict_options))[-1].name == "Lima"


def test_reasoning_that_llama_server_leaves_in_content_is_separated(gguf_file):
    from support.real_templates import TEMPLATE_DIRECTORY

    # The template opens the reasoning, and the budget closes it for a model that never would.
    arguments = ["--chat-template-file", TEMPLATE_DIRECTORY / "Qwen3.5-4B.jinja"]
    options = {"extra_body": {"thinking_budget_tokens": 4}, "temperature": 0, "max_tokens": 16}
    with (
        run_llama_server(gguf_file, *arguments, "--reasoning-format", "none") as url,
        openai.OpenAI(base_url=url, api_key="none") as client,
    ):
        response = client.chat.completions.create(model="any", messages=CAPITAL_MESSAGES, **options)
        assert "</think>" in response.choices[0].message.content

        chunks = list(constrain.stream(client, None, CAPITAL_MESSAGES, **options))
        for result in (
            constrain.generate(client, None, CAPITAL_MESSAGES, **options),
            chunks[-1].generation,
        ):
            assert result.reasoning.strip() and result.text
            assert "think>" not in result.reasoning + result.text

        with constrain.activate(client, FOUR_UPPERCASE_LETTERS, on_spoiled="keep"):
            texts = [generate_chat_text(client), generate_chat_text(client, stream=True)]
        assert all(re.fullmatch("[A-Z]{4}", text) for text in texts)
