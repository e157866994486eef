"""Tests of reasoning and tool calls in the backends' native responses under an activation."""

import json

import pytest
import transformers
from llama_cpp.llama_chat_format import Jinja2ChatFormatter

import constrain
from support.scripted_model import NO_ANSWER_RESOLUTION

REASONING_TEMPLATE = (
    "{% for m in messages %}{{ m.content }}\n{% endfor %}<think>"
    "{% if enable_thinking is defined and not enable_thinking %}</think>{% endif %}"
)
MESSAGES = [{"role": "user", "content": "What is the weather in Oslo and in Rome?"}]
WORD_CONSTRAINT = constrain.regex("[a-z]{8}", max_reasoning_tokens=5)


def weather(city: str) -> str:
    """Get the current weather in a city."""


TOOLS_CONSTRAINT = constrain.tools([weather])


@pytest.fixture
def reasoning_llama(tiny_file):
    llm = constrain.load(tiny_file, n_ctx=512, n_threads=1)
    llm.chat_handler = Jinja2ChatFormatter(REASONING_TEMPLATE, "</s>", "<s>").to_chat_handler()
    return llm


@pytest.fixture
def reasoning_pipeline(tiny_model_directory):
    pipeline = constrain.load(tiny_model_directory, backend="transformers")
    pipeline.tokenizer.chat_template = REASONING_TEMPLATE
    return pipeline


def collect_message(response):
    """Return the message and the finish reason of a streaming or non-streaming `response`."""
    if isinstance(response, dict):
        return response["choices"][0]["message"], response["choices"][0]["finish_reason"]
    message = {}
    for chunk in response:
        (choice,) = chunk["choices"]
        for key, value in choice["delta"].items():
            if key != "tool_calls":
                message[key] = message.get(key, "") + value
        for delta in choice["delta"].get("tool_calls", ()):
            calls = message.setdefault("tool_calls", [])
            if delta.pop("index") == len(calls):
                calls.append(delta)
            else:
                calls[-1]["function"]["arguments"] += delta["function"]["arguments"]
    return message, choice["finish_reason"]


@pytest.mark.parametrize("stream", [False, True])
def test_chat_response_separates_reasoning_from_content(reasoning_llama, stream):
    with constrain.activate(reasoning_llama, WORD_CONSTRAINT, **NO_ANSWER_RESOLUTION) as activation:
        message, finish_reason = collect_message(
            reasoning_llama.create_chat_completion(MESSAGES, stream=stream, temperature=0)
        )
    (result,) = activation.results
    assert result.reasoning and message["reasoning_content"] == result.reasoning
    assert (message["content"], finish_reason) == (result.text, "stop")


def test_completion_text_excludes_reasoning(reasoning_llama):
    with constrain.activate(reasoning_llama, WORD_CONSTRAINT, **NO_ANSWER_RESOLUTION) as activation:
        text = reasoning_llama("a<think>", max_tokens=40, stop=list("0123456789"))["choices"][0][
            "text"
        ]
    assert text == activation.results[0].value and activation.results[0].reasoning


def test_thinking_false_disables_reasoning(reasoning_llama, reasoning_pipeline):
    with constrain.activate(
        reasoning_llama, WORD_CONSTRAINT, thinking=False, **NO_ANSWER_RESOLUTION
    ) as llama_activation:
        reasoning_llama.create_chat_completion(MESSAGES)
    with constrain.activate(
        reasoning_pipeline, WORD_CONSTRAINT, thinking=False, **NO_ANSWER_RESOLUTION
    ) as pipeline_activation:
        reasoning_pipeline(MESSAGES, max_new_tokens=40)
    assert llama_activation.results[0].reasoning is pipeline_activation.results[0].reasoning is None


def test_chat_format_without_template_rejects_tools_and_thinking(tiny_file):
    llm = constrain.load(tiny_file, n_ctx=256, chat_format="alpaca")
    for constraint, options in ((TOOLS_CONSTRAINT, {}), (WORD_CONSTRAINT, {"thinking": False})):
        with (
            constrain.activate(llm, constraint, **options),
            pytest.raises(constrain.UnsupportedModel, match="chat_format 'alpaca'"),
        ):
            llm.create_chat_completion(MESSAGES)


def test_chat_completion_prompt_matches_generate(tiny_file):
    llm = constrain.load(tiny_file, n_ctx=256, n_threads=1)
    messages = [{"role": "system", "content": "a </s> no"}, *MESSAGES]
    expected_tokens = constrain.generate(
        llm, WORD_CONSTRAINT, messages, input_logprobs=0, **NO_ANSWER_RESOLUTION
    ).input_tokens
    with constrain.activate(llm, WORD_CONSTRAINT, **NO_ANSWER_RESOLUTION):
        llm.reset()
        llm.create_chat_completion(messages)
    assert llm.input_ids[: len(expected_tokens)].tolist() == [token.id for token in expected_tokens]
    assert llm.token_eos() not in [token.id for token in expected_tokens]


def test_transformers_strips_reasoning_from_output_and_stream(reasoning_pipeline):
    model, tokenizer = reasoning_pipeline.model, reasoning_pipeline.tokenizer
    inputs = tokenizer("a<think>", return_tensors="pt")
    streamer = transformers.TextIteratorStreamer(
        tokenizer, skip_prompt=True, skip_special_tokens=True
    )
    with constrain.activate(
        reasoning_pipeline, WORD_CONSTRAINT, **NO_ANSWER_RESOLUTION
    ) as activation:
        output_ids = model.generate(**inputs, max_new_tokens=40, streamer=streamer)
        dict_output = model.generate(**inputs, max_new_tokens=40, return_dict_in_generate=True)
        responses = reasoning_pipeline(
            MESSAGES, max_new_tokens=40, do_sample=True, num_return_sequences=2
        )
    greedy_result, _, *sampled_results = activation.results
    answer = tokenizer.decode(
        output_ids[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True
    )
    assert greedy_result.reasoning and answer == "".join(streamer) == greedy_result.text
    assert "</think>" in tokenizer.decode(dict_output.sequences[0])
    assert [response["generated_text"][-1]["content"] for response in responses] == [
        result.text for result in sampled_results
    ]


@pytest.mark.parametrize("stream", [False, True])
def test_chat_completion_returns_tool_calls_and_accepts_tool_results(granite, stream):
    with constrain.activate(granite, TOOLS_CONSTRAINT) as activation:
        message, finish_reason = collect_message(
            granite.create_chat_completion(MESSAGES, stream=stream, temperature=0)
        )
        calls = message["tool_calls"]
        tool_messages = [
            {"role": "tool", "tool_call_id": call["id"], "content": "Snow"} for call in calls
        ]
        answer, _ = collect_message(
            granite.create_chat_completion(
                [*MESSAGES, message, *tool_messages], stream=stream, temperature=0
            )
        )
    cities = [json.loads(call["function"]["arguments"])["city"] for call in calls]
    assert (cities, finish_reason) == (["Oslo", "Rome"], "tool_calls") and not message["content"]
    assert calls == activation.results[0].message["tool_calls"]
    assert "snow" in answer["content"].lower()


def test_force_closed_tool_call_has_finish_reason_length(granite):
    with (
        constrain.activate(granite, TOOLS_CONSTRAINT, on_budget="close"),
        pytest.warns(constrain.ClosedEarlyWarning),
    ):
        messages = [
            {"role": "user", "content": "Weather in Llanfairpwllgwyngyllgogerychwyrndrobwll?"}
        ]
        message, finish_reason = collect_message(
            granite.create_chat_completion(messages, max_tokens=22, temperature=0)
        )
    assert finish_reason == "length" and json.loads(
        message["tool_calls"][0]["function"]["arguments"]
    )


def test_tool_arguments_conflicting_with_activation_raise(reasoning_llama):
    other_tool = {"type": "function", "function": {"name": "other", "parameters": {}}}
    with constrain.activate(reasoning_llama, TOOLS_CONSTRAINT):
        for options in (
            {"tools": [other_tool]},
            {"tool_choice": other_tool},
            {"tool_choice": "none"},
        ):
            with pytest.raises(constrain.InvalidOption):
                reasoning_llama.create_chat_completion(MESSAGES, **options)


def test_pipeline_response_includes_tool_calls(pipeline):
    with constrain.activate(pipeline, constrain.tools([weather], choice="weather")) as activation:
        (response,) = pipeline(MESSAGES, max_new_tokens=40, do_sample=False)
    assert response["generated_text"][-1] == activation.results[0].message
    assert activation.results[0].tool_calls[0].name == "weather"
    assert "preprocess" not in vars(pipeline)
