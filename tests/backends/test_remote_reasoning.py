"""A server's reasoning is separated from its answer, and is never scored or searched."""

import httpx2
import pytest

import constrain
from support.mock_server import MockOpenAIServer, create_completion_response
from support.scripted_model import CHAT_MESSAGES, NAME_SCHEMA

LABELS = ["invoice", "receipt"]
ANSWER = '{"name": "Lisbon"}'
REASONING = 'Is it {"name": "Porto"}?'
INLINE_OUTPUTS = [
    f"<think>{REASONING}</think>\n\n{ANSWER}",
    f"{REASONING}</think>{ANSWER}",
    f"\n[THINK]{REASONING}[/THINK]{ANSWER}",
    f"<|channel|>analysis<|message|>{REASONING}<|end|><|start|>assistant"
    f"<|channel|>final<|message|>{ANSWER}",
    f"<|START_THINKING|>{REASONING}<|END_THINKING|><|START_RESPONSE|>{ANSWER}<|END_RESPONSE|>",
]


@pytest.mark.parametrize("content", INLINE_OUTPUTS)
def test_inline_reasoning_is_separated_in_generate_and_stream(content):
    client = MockOpenAIServer("vllm", content).client
    for constraint in (NAME_SCHEMA, None):
        result = constrain.generate(client, constraint, CHAT_MESSAGES)
        assert (result.reasoning, result.text) == (REASONING, ANSWER)
    chunks = list(constrain.stream(client, NAME_SCHEMA, CHAT_MESSAGES))
    assert "".join(chunk.reasoning for chunk in chunks) == REASONING
    assert "".join(chunk.text for chunk in chunks) == ANSWER


def test_result_of_unconstrained_stream_excludes_reasoning_without_start_marker():
    client = MockOpenAIServer("vllm", INLINE_OUTPUTS[1]).client
    *_, final_chunk = constrain.stream(client, None, CHAT_MESSAGES)
    assert (final_chunk.generation.reasoning, final_chunk.generation.text) == (REASONING, ANSWER)


def test_inline_reasoning_and_answer_are_streamed_incrementally():
    client = MockOpenAIServer("vllm", INLINE_OUTPUTS[0]).client
    chunks = list(constrain.stream(client, None, CHAT_MESSAGES))
    assert sum(bool(chunk.reasoning) for chunk in chunks) > 1
    assert [chunk.text for chunk in chunks if chunk.text] == list(ANSWER)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("content", INLINE_OUTPUTS[:2])
def test_activation_moves_inline_reasoning_to_reasoning_content(content, stream):
    client = MockOpenAIServer("vllm", content).client
    with constrain.activate(client, NAME_SCHEMA):
        response = client.chat.completions.create(
            model="one", messages=CHAT_MESSAGES, stream=stream
        )
    messages = (
        [chunk.choices[0].delta for chunk in response] if stream else [response.choices[0].message]
    )
    assert "".join(message.content or "" for message in messages) == ANSWER
    assert "".join(getattr(message, "reasoning_content", "") for message in messages) == REASONING


def test_activation_removes_inline_reasoning_on_responses_route():
    server = MockOpenAIServer("vllm")
    item = {"type": "message", "content": [{"type": "output_text", "text": INLINE_OUTPUTS[0]}]}
    body = {"object": "response", "status": "completed", "output": [item]}
    server.request_hook = lambda _: httpx2.Response(200, json=body)
    with constrain.activate(server.client, NAME_SCHEMA):
        assert server.client.responses.create(model="one", input="Go.").output_text == ANSWER


@pytest.mark.parametrize(
    ("constraint", "content"),
    [
        (NAME_SCHEMA, '{"name": "a\\"</think>b"}'),
        (constrain.regex("<think>[a-z]+</think>[0-9]"), "<think>seven</think>7"),
        (None, "The tag `</think>` ends it."),
        (None, "The tag </think> ends it."),
        (None, "Write <think>this</think> first."),
        (None, " <thin"),
    ],
)
def test_marker_that_belongs_to_answer_is_retained(constraint, content):
    arguments = (MockOpenAIServer("vllm", content).client, constraint, CHAT_MESSAGES)
    assert constrain.generate(*arguments, on_spoiled="keep").text == content
    chunks = constrain.stream(*arguments, on_spoiled="keep")
    assert "".join(chunk.text for chunk in chunks) == content


def test_value_inside_closed_reasoning_is_not_returned():
    client = MockOpenAIServer("vllm", f"<think>{ANSWER}</think>").client
    with pytest.raises(constrain.InvalidOutput):
        constrain.generate(client, NAME_SCHEMA, CHAT_MESSAGES)


def test_masked_answer_after_start_marker_of_prompt_is_returned():
    client = MockOpenAIServer("llamacpp", "<think>Paris").client
    cities = constrain.choice(["Paris", "Rome"])
    assert constrain.generate(client, cities, CHAT_MESSAGES, on_spoiled="keep").value == "Paris"


@pytest.mark.parametrize(
    ("content", "reasoning_field", "reasoning_pieces"),
    [
        ("receipt", "invoice or receipt", ["invoice", " or", " receipt"]),
        ("receipt", "invoice or receipt", []),
        (
            "<think>invoice?</think>\n\nreceipt",
            None,
            ["<think>", "invoice", "?", "</think>", "\n\n"],
        ),
        ("invoice?</think>receipt", None, ["invoice", "?", "</", "think", ">"]),
        ("<think>\n\n</think>\n\nreceipt", None, []),
    ],
)
def test_classify_scores_only_answer_tokens(content, reasoning_field, reasoning_pieces):
    tokens = [*({piece: 1} for piece in reasoning_pieces), {"receipt": 0.9, "invoice": 0.1}]
    server = MockOpenAIServer("vllm")
    server.request_hook = lambda _: create_completion_response(
        content, tokens=tokens, reasoning=reasoning_field
    )
    assert constrain.classify(server.client, LABELS, "Paid.")["receipt"] == pytest.approx(0.9)


@pytest.mark.parametrize("prefix", ["", "<think>"])
def test_classify_does_not_score_unfinished_reasoning(prefix):
    def respond(body):
        if "response_format" in body:
            return create_completion_response('{"value": "receipt"}')
        if "logprobs" in body:
            tokens = [{"invoice": 1}, {" or": 1}]
            return create_completion_response(f"{prefix}invoice or", "length", tokens)
        return create_completion_response("receipt")

    server = MockOpenAIServer("library")
    server.request_hook = respond
    with pytest.warns(constrain.LowCoverageWarning):
        assert constrain.classify(server.client, LABELS, "Paid.").label == "receipt"


def test_probability_of_direct_answer_excludes_reasoning_tokens():
    pieces = ["<think>", "Form:", " {}", "</think>", '{"value":']
    tokens = [*({piece: 1} for piece in pieces), {" 19": 0.3, " 26": 0.7}, {"}": 1}]
    direct_answer = create_completion_response("".join([*pieces, " 19}"]), tokens=tokens)
    server = MockOpenAIServer("vllm", "26")
    server.request_hook = lambda _: len(server.request_bodies) == 1 and direct_answer
    assert constrain.generate(server.client, constrain.regex("[0-9]+"), "Floor?").value == "26"


def test_extraction_and_classify_disable_reasoning_on_ollama():
    server = MockOpenAIServer("library", ANSWER)
    list(constrain.extract(server.client, NAME_SCHEMA, ["Lisbon"]))
    server.message["content"] = "receipt"
    constrain.classify(server.client, LABELS, "Paid.")
    assert [body["reasoning_effort"] for body in server.request_bodies] == ["none", "none"]


def test_undelimited_restatement_without_logprobs_requires_support():
    def respond(body):
        is_constrained = body.keys() & {"response_format", "structured_outputs"}
        content = "1987" if is_constrained else "<think>Maybe 1987.</think>The year is unknown."
        return create_completion_response(content)

    server = MockOpenAIServer("vllm")
    server.request_hook = respond
    with pytest.raises(constrain.SpoiledValue):
        constrain.generate(server.client, constrain.regex("[0-9]{4}"), "When did it open?")
