"""Soak test of `constrain serve` on a tiny model, for invalid outputs, HTTP 500s and memory growth.

python benchmarks/server_soak.py [--requests N]
"""

import argparse
import json
import os
import random
import re
import socket
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import urlsplit

import httpx
import jsonschema
import psutil

import constrain
import llama_server

CLIENT_COUNT = 12
REPORT_COUNT = 10
CHAT_ROUTE = "/v1/chat/completions"
RESPONSES_ROUTE = "/v1/responses"
FALLBACK_TOKEN_LIMITS = {CHAT_ROUTE: {"max_completion_tokens": 80}, RESPONSES_ROUTE: {}}
"""A second token limit, which still applies if `max_tokens` is corrupted."""
SCHEMA = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "age": {"type": "integer", "maximum": 120}},
    "required": ["name", "age"],
}
TOOL = {"type": "function", "function": {"name": "note", "parameters": SCHEMA}}
INVALID_VALUES = [
    None,
    True,
    -1,
    0,
    1e99,
    2**70,
    "",
    "x",
    "\ud800",
    [],
    [None],
    [[]],
    {},
    {"type": 1},
]


def matches_schema(text):
    return jsonschema.Draft202012Validator(SCHEMA).is_valid(json.loads(text))


def create_valid_request(rng):
    """Return a valid chat request body, and a predicate that validates a choice's text."""
    digit_count = rng.randrange(1, 6)
    pattern = f"[a-z]{{2}}-[0-9]{{{digit_count}}}"
    response_format = {"type": "json_schema", "json_schema": {"name": "p", "schema": SCHEMA}}
    constraint_parameters, is_valid = rng.choice(
        [
            ({"response_format": response_format}, matches_schema),
            (
                {"tools": [TOOL], "tool_choice": "required", "parallel_tool_calls": False},
                matches_schema,
            ),
            ({"structured_outputs": {"regex": pattern}}, re.compile(pattern).fullmatch),
            ({"structured_outputs": {"choice": ["yes", "no"]}}, ("yes", "no").__contains__),
            ({"grammar": 'root ::= "a" | "b"'}, ("a", "b").__contains__),
        ]
    )
    body = {
        "messages": [{"role": "user", "content": f"Number {rng.randrange(1000)}"}],
        "max_tokens": 80 if "tools" in constraint_parameters else 32,
        # The prompts have no correct answer, so only the validity of an output is checked.
        "on_spoiled": "keep",
        "on_budget": "close",
        "n": rng.choice([1, 1, 2]),
        "stream": rng.random() < 0.5,
        "logprobs": rng.random() < 0.1,
    }
    return body | constraint_parameters, is_valid


def convert_to_responses_request(body):
    """Convert the chat request `body` to the equivalent Responses API request."""
    responses_parameters = {"input": body["messages"], "max_output_tokens": body["max_tokens"]}
    if "response_format" in body:
        responses_parameters["text"] = {
            "format": {"type": "json_schema", "name": "p", "schema": SCHEMA}
        }
    if "tools" in body:
        responses_parameters["tools"] = [{"type": "function", **TOOL["function"]}]
    chat_only_keys = {"messages", "max_tokens", "response_format", "n", "logprobs"}
    return {
        key: value for key, value in body.items() if key not in chat_only_keys
    } | responses_parameters


def corrupt_value(value, rng):
    """Return a copy of `value` in which one node, at any depth, is one of `INVALID_VALUES`."""
    if not isinstance(value, dict | list) or not value or rng.random() < 0.2:
        return rng.choice(INVALID_VALUES)
    corrupted = value.copy()
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    corrupted[key] = corrupt_value(value[key], rng)
    return corrupted


def parse_chat_texts(response, is_stream):
    """Return the content or the tool call arguments of each choice in a chat `response`."""
    if is_stream:
        *events, terminator = [
            line.removeprefix("data: ") for line in response.text.split("\n") if line
        ]
        assert terminator == "[DONE]", terminator
        choices = [choice for event in events for choice in json.loads(event)["choices"]]
    else:
        choices = response.json()["choices"]
    texts = {}
    for choice in choices:
        message = choice["delta" if is_stream else "message"]
        arguments = [call["function"]["arguments"] for call in message.get("tool_calls", ())]
        new_text = (message.get("content") or "") + "".join(arguments)
        texts[choice["index"]] = texts.get(choice["index"], "") + new_text
    return list(texts.values())


def parse_responses_texts(response, is_stream):
    if not is_stream:
        (item,) = response.json()["output"]
        return [item.get("arguments") or item["content"][0]["text"]]
    lines = [line for line in response.text.split("\n") if line.startswith("data: ")]
    events = [json.loads(line.removeprefix("data: ")) for line in lines]
    assert events[-1]["type"] in ("response.completed", "response.incomplete"), events[-1]
    return ["".join(event.get("delta", "") for event in events)]


def send_and_disconnect(url, route, body, rng):
    """Send all or part of a request, and close the connection without reading the response."""
    data = json.dumps(body).encode()
    request_head = (
        f"POST {route} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(data)}\r\n\r\n"
    )
    address = urlsplit(url)
    with socket.create_connection((address.hostname, address.port)) as connection:
        connection.sendall(request_head.encode() + data[: rng.choice([10, None, None])])
        time.sleep(rng.random() / 10)


def send_random_request(client, seed):
    """Send a valid, corrupted or aborted request that `seed` determines, and return its outcome."""
    rng = random.Random(seed)
    body, is_valid = create_valid_request(rng)
    route = rng.choice([CHAT_ROUTE, RESPONSES_ROUTE])
    if route == RESPONSES_ROUTE:
        body = convert_to_responses_request(body)
    request_kind = rng.choices(["valid", "corrupted", "disconnect"], [6, 3, 1])[0]
    if request_kind == "disconnect":
        send_and_disconnect(str(client.base_url), route, body, rng)
        return "disconnected"
    if request_kind == "corrupted":
        content = json.dumps(corrupt_value(body | FALLBACK_TOKEN_LIMITS[route], rng))
        response = client.post(route, content=content[: rng.choice([20, *[None] * 9])])
        if response.status_code >= 500:
            print(content)
        return f"corrupted body: {response.status_code}"
    response = client.post(route, json=body)
    if response.status_code != 200:
        print(response.text)
        return f"valid body: {response.status_code}"
    texts = (parse_chat_texts if route == CHAT_ROUTE else parse_responses_texts)(
        response, body["stream"]
    )
    is_response_valid = len(texts) == body.get("n", 1) and all(map(is_valid, texts))
    return f"{route}: {'valid' if is_response_valid else 'INVALID'}"


def create_tiny_model_file(directory):
    sys.path.append(str(Path(__file__).parent.parent / "tests"))
    from support import tiny_models

    os.environ["CONSTRAIN_CACHE"] = directory
    return constrain.model_file(f"{tiny_models.save_sentencepiece_llama(directory)}:F32")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--requests", type=int, default=5000)
    request_count = parser.parse_args().requests
    outcome_counts = Counter()
    with tempfile.TemporaryDirectory() as directory:
        command = [
            sys.executable,
            "-m",
            "constrain",
            "serve",
            "--model",
            create_tiny_model_file(directory),
        ]
        with (
            llama_server.run_server([*command, "--n-ctx", 1024, "--threads", 1]) as url,
            httpx.Client(base_url=url, timeout=60) as client,
            ThreadPoolExecutor(CLIENT_COUNT) as pool,
        ):
            (server,) = (
                child for child in psutil.Process().children() if "serve" in child.cmdline()
            )
            outcomes = pool.map(
                lambda seed: send_random_request(client, seed), range(request_count)
            )
            for completed_count, outcome in enumerate(outcomes, start=1):
                outcome_counts[outcome] += 1
                if completed_count % (request_count // REPORT_COUNT) == 0:
                    print(
                        f"{completed_count} requests: {server.memory_info().rss >> 20} MB",
                        flush=True,
                    )
            print(dict(outcome_counts), client.get("/health").json())


if __name__ == "__main__":
    main()
