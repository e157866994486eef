"""On third-party servers, a call returns the model's undistorted value or raises."""

import datetime
import json
import math
import re
import sys
from typing import Annotated

import httpx2
import llguidance
import pydantic
import pytest

import constrain
from support.mock_server import MockOpenAIServer
from support.scripted_model import CHAT_MESSAGES

OWNERS = ["llamacpp", "vllm", "sglang", "library", "organization_owner", "system", "a proxy"]
DIGITS = constrain.regex("[0-9]{1,2}")


class Person(pydantic.BaseModel):
    age: int = pydantic.Field(le=60)
    motto: Annotated[str, pydantic.Field(max_length=9), constrain.OwnWords]


class Meeting(pydantic.BaseModel):
    start: datetime.datetime
    room: str = pydantic.Field(pattern=r"^\d{2}$")


def create_scripted_server(owner, *replies, **response_fields):
    """Return a mock server that sends `replies` in order, each a text or a choice's fields."""
    server = MockOpenAIServer(owner)

    def create_response(_):
        scripted_reply = replies[min(len(server.request_bodies), len(replies)) - 1]
        choice = (
            {"message": {"content": scripted_reply}}
            if isinstance(scripted_reply, str)
            else scripted_reply
        )
        return httpx2.Response(
            200, json={"choices": [{"finish_reason": "stop"} | choice]} | response_fields
        )

    server.request_hook = create_response
    return server


def get_last_schema(server):
    return server.request_bodies[-1]["response_format"]["json_schema"]["schema"]


@pytest.mark.parametrize("owner", OWNERS)
def test_limit_is_omitted_from_request_and_validated_locally(owner):
    server = MockOpenAIServer(owner, '{"age": 74, "motto": "Onward"}')
    with pytest.raises(constrain.SpoiledValue) as exc_info:
        constrain.generate(server.client, Person, CHAT_MESSAGES)
    assert [(distortion.pointer, distortion.meant) for distortion in exc_info.value.spoils] == [
        ("/age", 74)
    ]
    properties = get_last_schema(server)["properties"]
    assert ("maximum" in properties["age"], properties["motto"]["maxLength"]) == (False, 9)
    assert server.request_bodies[-1]["response_format"]["json_schema"]["strict"] is True


def test_on_spoiled_keep_sends_limits_without_time_zone_format():
    server = MockOpenAIServer("llamacpp", '{"start": "2027-01-04T15:30:00", "room": "12"}')
    result = constrain.generate(server.client, Meeting, CHAT_MESSAGES, on_spoiled="keep")
    properties = get_last_schema(server)["properties"]
    assert (properties["room"]["pattern"], "format" in properties["start"]) == ("^[0-9]{2}$", False)
    assert (len(server.request_bodies), result.value.start.tzinfo) == (1, None)


def test_retry_that_clamps_value_to_limit_is_rejected():
    server = create_scripted_server("vllm", '{"age": 74, "motto": ""}', '{"age": 60, "motto": ""}')
    with pytest.raises(constrain.ConstrainError, match="74"):
        constrain.returns(server.client, Person)(lambda: "Ada was born long ago.")()


def create_scored_reply(value, probability):
    tokens = [
        create_token('{"value":', 1),
        create_token(f" {value}", probability),
        create_token("}", 1),
    ]
    content = "".join(token["token"] for token in tokens)
    return {"message": {"content": content}, "logprobs": {"content": tokens}}


def test_confident_direct_answer_skips_free_answer():
    server = create_scripted_server("vllm", create_scored_reply('"26"', 0.99), "26")
    result = constrain.generate(server.client, DIGITS, CHAT_MESSAGES)
    assert (result.value, result.free_answer) == ("26", None)
    direct_body, final_body = server.request_bodies
    assert direct_body["logprobs"] and "[0-9]{1,2}" in direct_body["messages"][-1]["content"]
    assert '"26"' in final_body["structured_outputs"]["grammar"]


def test_uncertain_direct_answer_leads_to_restatement():
    free_answer = "<think>3?</think>Not 3. Ines works on floor 26."
    server = create_scripted_server(
        "vllm", create_scored_reply(3, 0.4), free_answer, '{"value": 26}', "26"
    )
    result = constrain.generate(server.client, DIGITS, CHAT_MESSAGES)
    assert (result.value, result.free_answer) == ("26", "Not 3. Ines works on floor 26.")
    assert server.request_bodies[1]["messages"] == CHAT_MESSAGES
    assert server.request_bodies[2]["messages"][1] == {
        "role": "assistant",
        "content": result.free_answer,
    }


@pytest.mark.parametrize(
    ("constraint", "free_answer", "restatement", "masked_output"),
    [
        (DIGITS, "There are 250 of them.", "250", "25"),
        (DIGITS, "<think>It could be 19.</think>That is unknown.", "null", "19"),
        (DIGITS, "There are 12 of them.", "12", "13"),
        (constrain.regex("[A-Za-z ]{1,8}"), "It was Ada Lovelace.", '"Ada Lovelace"', "Ada Love"),
        (Annotated[int, pydantic.Field(le=60)], "Ada is 74.", "74", "74"),
    ],
)
def test_output_that_differs_from_restatement_raises(
    constraint, free_answer, restatement, masked_output
):
    server = create_scripted_server(
        "vllm", free_answer, f'{{"value": {restatement}}}', masked_output
    )
    with pytest.raises(constrain.SpoiledValue):
        constrain.generate(server.client, constraint, CHAT_MESSAGES, answer_first=True)


@pytest.mark.parametrize(
    ("constraint", "replies"),
    [
        (
            constrain.grammar('root ::= "Name: " [A-Za-z]+ ", age: " [0-9]+'),
            [
                "Ada is 36.",
                "```\nAda, 36\n```",
                "```\nName: Ada, age: 36\n```",
                "Name: Ada, age: 36",
            ],
        ),
        (
            constrain.regex(r"\(\d{3}\) \d{4}"),
            ["The number is 833-8030", '{"value": "833-8030"}', "(833) 8030"],
        ),
    ],
)
def test_constraint_can_add_formatting_to_restatement(constraint, replies):
    client = create_scripted_server("llamacpp", *replies).client
    assert (
        constrain.generate(client, constraint, CHAT_MESSAGES, answer_first=True).value
        == replies[-1]
    )


def test_usage_includes_preliminary_requests():
    usage = {"prompt_tokens": 10, "completion_tokens": 3, "total_tokens": 13}
    replies = ["It is 26.", "It is 26.", '{"value": 26}', "26"]
    client = create_scripted_server("vllm", *replies, usage=usage).client
    with constrain.activate(client, DIGITS) as activation:
        response = client.chat.completions.create(model="one", messages=CHAT_MESSAGES)
    (result,) = activation.results
    assert (result.input_token_count, result.generated_token_count) == (40, 12)
    assert (response.usage.completion_tokens, response.usage.total_tokens) == (12, 52)


def test_openai_receives_root_object_and_max_completion_tokens():
    server = create_scripted_server("system", "There are 3.", '{"value": 3}')
    assert constrain.generate(server.client, int, CHAT_MESSAGES, max_tokens=9).value == 3
    assert (
        get_last_schema(server)["type"],
        server.request_bodies[-1]["max_completion_tokens"],
    ) == (
        "object",
        9,
    )


def test_strict_is_omitted_for_incompatible_schema():
    server = MockOpenAIServer("system", "{}")
    constrain.generate(
        server.client, {"type": "object", "properties": {"a": {"type": "null"}}}, "a"
    )
    assert "strict" not in server.request_bodies[-1]["response_format"]["json_schema"]


@pytest.mark.parametrize("stream", [False, True])
def test_answer_in_reasoning_field_is_returned_as_content(stream):
    answer = '{"age": 7, "motto": ""}'
    client = MockOpenAIServer("organization_owner", "", reasoning_content=answer).client
    with constrain.activate(client, Person):
        response = client.chat.completions.create(
            model="one", messages=CHAT_MESSAGES, stream=stream
        )
    messages = (
        [message.choices[0].delta for message in response]
        if stream
        else [response.choices[0].message]
    )
    assert "".join(message.content or "" for message in messages) == answer


def test_stop_string_in_constrained_output_raises():
    server = MockOpenAIServer("vllm", "12,34")
    with constrain.activate(server.client, constrain.regex("[0-9,]+")):
        with pytest.raises(constrain.GenerationFailed, match="stop string"):
            server.client.chat.completions.create(model="one", messages=CHAT_MESSAGES, stop=",")
        assert not any("stop" in body for body in server.request_bodies)


def test_response_at_max_output_tokens_is_treated_as_truncated():
    server = MockOpenAIServer("llamacpp")
    item = {"type": "message", "content": [{"type": "output_text", "text": "12"}]}
    response_body = {"object": "response", "status": "completed", "output": [item]}
    server.request_hook = lambda _: httpx2.Response(
        200, json=response_body | {"usage": {"output_tokens": 2}}
    )
    context_manager = constrain.activate(server.client, DIGITS, on_spoiled="keep")
    with context_manager, pytest.raises(constrain.OutOfTokens):
        server.client.beta.responses.create(model="one", input="Go.", max_output_tokens=2)


def test_prompt_truncated_by_ollama_raises():
    server = create_scripted_server(
        "a user", "Yes", usage={"prompt_tokens": 2048}, system_fingerprint="fp_ollama"
    )
    assert constrain.generate(server.client, None, "word " * 2000).text == "Yes"
    with pytest.raises(constrain.GenerationFailed, match="read only 2048"):
        constrain.generate(server.client, None, "word " * 5000)


def test_activation_applies_to_existing_client_copy_but_not_other_client():
    server, other_server = MockOpenAIServer("vllm", "prose"), MockOpenAIServer("vllm", "prose")
    client_copy = server.client.with_options(timeout=5)
    with constrain.activate(server.client, Person):
        assert other_server.client.chat.completions.create(model="one", messages=CHAT_MESSAGES)
        with pytest.raises(constrain.InvalidOutput):
            client_copy.chat.completions.create(model="one", messages=CHAT_MESSAGES)
    assert client_copy.chat.completions.create(model="one", messages=CHAT_MESSAGES)


def test_extra_body_is_sent_with_every_request():
    server = MockOpenAIServer("sglang", "12")
    constrain.generate(server.client, DIGITS, CHAT_MESSAGES, extra_body={"priority": 1})
    assert [(body["priority"], "ebnf" in body) for body in server.request_bodies] == [
        (1, False),
        (1, False),
        (1, True),
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("pattern", "valid_text", "invalid_text"),
    [
        (r"\d+", "٣4", "4a"),
        (r"[\x00-\x1fa-f^\]-]+", "\t]a-^", "g"),
        (".+", "Köln 𝄞", "a\nb"),
        (r'"Köln\\"\n|Bonn', '"Köln\\"\n', "Koln"),
    ],
)
@pytest.mark.skipif(sys.version_info >= (3, 15), reason="xgrammar has no wheel for Python 3.15")
def test_serialized_grammar_is_valid_for_xgrammar_and_llguidance(pattern, valid_text, invalid_text):
    from xgrammar.testing import _is_grammar_accept_string as is_accepted  # noqa: PLC2701

    server = MockOpenAIServer("vllm", valid_text)
    constrain.generate(server.client, constrain.regex(pattern), CHAT_MESSAGES, on_spoiled="keep")
    grammar = server.request_bodies[-1]["structured_outputs"]["grammar"]
    assert is_accepted(grammar, valid_text) and not is_accepted(grammar, invalid_text)
    assert llguidance.LLMatcher.validate_grammar(llguidance.grammar_from("gbnf", grammar)) == ""


def create_token(text, probability, *alternatives):
    token = {"token": text, "logprob": math.log(probability)}
    return token | {"top_logprobs": [token, *alternatives]}


def test_classify_computes_probabilities_from_top_logprobs():
    tokens = [
        create_token("spam", 0.6, create_token("Ham", 0.2)),
        create_token(".", 0.5, create_token("my", 0.25)),
    ]
    choice = {"message": {"content": "spam."}, "logprobs": {"content": tokens}}
    result = constrain.classify(
        create_scripted_server("vllm", choice).client, ["spam", "spammy", "ham"], "Buy!"
    )
    assert result.coverage == pytest.approx(0.65)
    assert dict(result) == pytest.approx({"spam": 6 / 13, "spammy": 3 / 13, "ham": 4 / 13})


class Order(pydantic.BaseModel):
    item: Annotated[str, constrain.Verbatim]
    count: int = pydantic.Field(le=100)


def test_extraction_reports_spans_confidence_and_warnings():
    tokens = [
        create_token('{"item": "', 1),
        create_token("pens", 0.9),
        create_token('", "count": 12}', 1),
    ]
    text = "".join(token["token"] for token in tokens)
    server = create_scripted_server(
        "vllm", {"message": {"content": text}, "logprobs": {"content": tokens}}
    )
    grounded_record, ungrounded_record = constrain.extract(
        server.client, Order, ["12 pens", "12 cups"], confidence=True
    )
    assert (
        grounded_record.status,
        grounded_record.spans["/item"],
        grounded_record.confidence["/item"],
    ) == ("ok", (3, 7), 0.9)
    assert "not in the text" in ungrounded_record.doubts["/item"]
    assert re.search(r"\d{20}", json.dumps(server.request_bodies)) is None

    (record,) = constrain.extract(
        MockOpenAIServer("vllm", text.replace("12", "250")).client, Order, ["250 pens"]
    )
    assert (record.value.count, list(record.doubts)) == (250, ["/count"])


def test_extraction_retains_items_before_repetition():
    server = MockOpenAIServer(
        "vllm", '{"names": ["Ann", "Bo", "Bo", "Bo", "Bo", "Bo", "B', finish_reason="length"
    )
    names_schema = {
        "type": "object",
        "properties": {"names": {"type": "array", "items": {"type": "string"}}},
    }
    (record,) = constrain.extract(server.client, names_schema, ["Ann and Bo"])
    assert (record.status, record.value) == ("doubtful", {"names": ["Ann", "Bo"]})
    assert len(server.request_bodies) == 1


def test_extract_file_retries_on_429_and_resumes_after_connection_error(tmp_path):
    import openai

    source, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_text(
        "".join(json.dumps({"text": f"12 pens, row {index}"}) + "\n" for index in range(5))
    )
    server = MockOpenAIServer("vllm", '{"item": "pens", "count": 12}')
    server.client.api_key = "a secret"

    def inject_failures(_):
        if len(server.request_bodies) == 2:
            return httpx2.Response(429, json={}, headers={"retry-after": "0"})
        if len(server.request_bodies) == 5:
            raise httpx2.ConnectError("gone")
        return None

    server.request_hook = inject_failures
    with pytest.raises(openai.APIConnectionError):
        constrain.extract_file(server.client, Order, source, output, batch_size=1)
    summary = constrain.extract_file(server.client, Order, source, output, batch_size=1)
    assert (summary.ok, summary.ran) == (5, 2)
    assert not any(b"a secret" in file.read_bytes() for file in tmp_path.iterdir())
