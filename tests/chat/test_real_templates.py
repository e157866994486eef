"""Round-trip tests for llama.cpp's chat templates: render a call, replay it, and parse it."""

import json
import random
import re
from pathlib import Path

import jsonschema
import pytest

import constrain
from support.real_templates import (
    TEMPLATE_NAMES,
    USER_MESSAGE,
    RealTemplateModel,
    render_tool_calls,
)
from support.scripted_model import LENIENT_OPTIONS

FIELDS = {
    "city": {"type": "string"},
    "days": {"type": "integer", "minimum": 1, "maximum": 30},
    "is_metric": {"type": "boolean"},
    "note": {"type": "string", "maxLength": 8},
    "place": {"type": "object", "additionalProperties": True},
    "tags": {"type": "array", "items": {"type": "string"}, "maxItems": 2},
}
PARAMETERS = {
    "type": "object",
    "properties": {name: field | {"description": "A field."} for name, field in FIELDS.items()},
    "required": ["city"],
}
DEFINITIONS = [
    {"type": "function", "function": {"name": name, "description": "Do.", "parameters": PARAMETERS}}
    for name in ("forecast", "forecast_all")
]
TOOLS = constrain.tools(DEFINITIONS)
ARGUMENTS = {
    "city": "Köln, 5 < 6",
    "days": 12,
    "is_metric": True,
    "place": {"height": -1.5, "name": "x"},
    "tags": ["p", "7"],
}
CALLS = [("forecast", ARGUMENTS), ("forecast_all", {"city": "1999"})]

UNSUPPORTED_TEMPLATES = ["MiniMax-M3"]
SUPPORTED_TEMPLATES = [
    name
    for name in TEMPLATE_NAMES
    if render_tool_calls(name, DEFINITIONS, CALLS[:1]) and name not in UNSUPPORTED_TEMPLATES
]
ARGUMENT_FORMAT_TEMPLATES = [
    *("Qwen3.5-4B", "GLM-4.7-Flash", "google-gemma-4-31B-it", "LFM2.5-8B-A1B", "Kimi-K3"),
    *("deepseek-ai-DeepSeek-V4", "openbmb-MiniCPM5-1B", "thinkingmachines-Inkling"),
]

pytestmark = pytest.mark.slow


def get_calls(result):
    return [(call.name, call.arguments) for call in result.tool_calls]


def create_calling_model(name, calls, **options):
    return RealTemplateModel(name, render_tool_calls(name, DEFINITIONS, calls), **options)


def test_docs_list_all_tool_templates():
    page = (Path(__file__).parents[2] / "docs" / "tools.md").read_text()
    assert len(SUPPORTED_TEMPLATES) >= 65
    assert set(SUPPORTED_TEMPLATES + UNSUPPORTED_TEMPLATES) <= set(re.findall(r"[\w.-]*\w", page))


@pytest.mark.parametrize("has_control_tokens", [True, False])
@pytest.mark.parametrize("name", SUPPORTED_TEMPLATES)
def test_tool_call_round_trips(name, has_control_tokens):
    result = create_calling_model(
        name, CALLS[:1], has_control_tokens=has_control_tokens
    ).generate_reply(TOOLS)
    assert (get_calls(result), result.text, result.overruled) == (CALLS[:1], "", {})
    assert result.tool_format != "json"


@pytest.mark.parametrize("name", SUPPORTED_TEMPLATES)
def test_stream_yields_all_rendered_calls(name):
    script = render_tool_calls(name, DEFINITIONS, CALLS) or ""
    calls = CALLS if "forecast_all" in script else CALLS[:1]
    chunks = list(create_calling_model(name, calls).generate_reply(TOOLS, constrain.stream))
    assert get_calls(chunks[-1].generation) == calls
    deltas = [delta for chunk in chunks for delta in chunk.tool_calls]
    for index, (_, arguments) in enumerate(calls):
        pieces = [delta.arguments for delta in deltas if delta.index == index]
        assert json.loads("".join(pieces)) == arguments and len(pieces) > 2


@pytest.mark.parametrize("name", SUPPORTED_TEMPLATES)
def test_next_prompt_includes_call_and_result(name):
    model = create_calling_model(name, CALLS[:1])
    reply = model.generate_reply(TOOLS)
    result = {"role": "tool", "tool_call_id": reply.tool_calls[0].id, "content": "Snow"}
    prompt = constrain.chat_prompt(model, [USER_MESSAGE, reply.message, result], tools=TOOLS)
    assert re.search("K.{1,6}ln.*Snow", prompt, re.DOTALL)


@pytest.mark.parametrize("name", UNSUPPORTED_TEMPLATES)
def test_call_in_unsupported_format_raises(name):
    with pytest.raises(constrain.GenerationFailed, match="began a tool call with <"):
        create_calling_model(name, CALLS[:1]).generate_reply(TOOLS)


@pytest.mark.parametrize(
    ("name", "script"),
    [
        ("LFM2.5-Instruct", '<|tool_call_start|>[forecast(city="Oslo")]<|tool_call_end|>'),
        (
            "ibm-granite-granite-3.3-2B-Instruct",
            '<|tool_call|>[{"name": "forecast", "arguments": {"city": "Oslo"}}]',
        ),
        (
            "meta-llama-Llama-3.1-8B-Instruct",
            '{"type": "function", "name": "forecast", "parameters": {"city": "Oslo"}}',
        ),
        (
            "openai-gpt-oss-120b",
            "<|channel|>commentary<|message|>One moment.<|end|><|start|>assistant"
            '<|channel|>commentary to=functions.forecast<|message|>{"city": "Oslo"}',
        ),
        ("Qwen3.5-4B", "Hm.<tool_call>\n<function=forecast>\n<parameter=city>\nOslo</parameter>"),
    ],
)
def test_call_variant_absent_from_template_is_parsed(name, script):
    script += "\n</function>" * name.startswith("Qwen")
    assert get_calls(RealTemplateModel(name, script).generate_reply(TOOLS)) == [
        ("forecast", {"city": "Oslo"})
    ]


@pytest.mark.parametrize("name", ARGUMENT_FORMAT_TEMPLATES)
@pytest.mark.parametrize(
    ("field", "value"),
    [("days", 250), ("days", -5), ("days", 2.5), ("note", "far too long"), ("tags", list("pqr"))],
)
def test_distorted_argument_raises_in_every_argument_format(name, field, value):
    model = create_calling_model(name, [("forecast", {"city": "Oslo", field: value})])
    with pytest.raises(constrain.SpoiledValue, match=f"/tool_calls/0/arguments/{field}"):
        model.generate_reply(TOOLS, on_budget="close", max_tokens=300)


@pytest.mark.parametrize("name", ARGUMENT_FORMAT_TEMPLATES)
def test_random_logits_produce_valid_arguments(name, ignore_early_close):
    tools = constrain.tools(
        DEFINITIONS, choice="required", answer=constrain.choice(["-"], max_reasoning_tokens=0)
    )
    for seed in range(2):
        max_tokens = random.Random(seed).randrange(150, 170)
        result = RealTemplateModel(name, None).generate_reply(
            tools, max_tokens=max_tokens, temperature=1, seed=seed, **LENIENT_OPTIONS
        )
        assert result.tool_calls
        for call in result.tool_calls:
            jsonschema.validate(call.arguments, PARAMETERS)


@pytest.mark.parametrize(
    ("raw_text", "expected_value"),
    [("None", None), ("null", None), ("5", "5"), ("Nonesuch", "Nonesuch"), ('"b"\n\\', '"b"\n\\')],
)
def test_raw_argument_is_parsed_by_parameter_type(raw_text, expected_value):
    parameters = {"properties": {"a": {"type": ["string", "null"]}}}
    script = (
        f"</think><tool_call>\n<function=f>\n<parameter=a>\n{raw_text}\n</parameter>\n</function>"
    )
    result = RealTemplateModel("Qwen3.5-4B", script).generate_reply(
        constrain.tools([{"name": "f", "parameters": parameters}])
    )
    assert get_calls(result) == [("f", {"a": expected_value})]


@pytest.mark.parametrize(
    "name",
    ["Qwen3.5-4B", "openai-gpt-oss-120b", "mistralai-Ministral-3-14B-Reasoning-2512", "Kimi-K3"],
)
def test_prompt_includes_reasoning_before_tool_result(name):
    call = {"id": "abcdefghi", "function": {"name": "forecast", "arguments": {"city": "Oslo"}}}
    reply = {
        "role": "assistant",
        "content": None,
        "reasoning_content": "PLAN",
        "tool_calls": [call],
    }
    result = {"role": "tool", "tool_call_id": "abcdefghi", "content": "Snow"}
    prompt = constrain.chat_prompt(
        RealTemplateModel(name, ""), [USER_MESSAGE, reply, result], tools=TOOLS
    )
    assert re.search("PLAN.*Oslo.*Snow", prompt, re.DOTALL)


@pytest.mark.parametrize("constraint", [None, constrain.choice(["Yes", "No"]), TOOLS])
@pytest.mark.parametrize(
    ("name", "script"),
    [
        ("ibm-granite-granite-3.3-2B-Instruct", "<think>Hm.</think><response>No</response>"),
        (
            "Kimi-K3",
            "Hm.<|close|>think<|sep|><|open|>response<|sep|>No<|close|>response<|sep|><|close|>",
        ),
        ("Cohere2MoE", "Hm.<|END_THINKING|><|START_TEXT|>No<|END_TEXT|>"),
        ("muse-glimmer", " to=self<|message|>Hm.<|eom|><|start|>assistant to=user<|message|>No"),
        (
            "thinkingmachines-Inkling",
            "<|content_thinking|>Hm.<|end_message|><|message_model|><|content_text|>No"
            "<|end_message|>",
        ),
    ],
)
def test_answer_markup_is_stripped(name, script, constraint):
    result = RealTemplateModel(name, script).generate_reply(constraint)
    assert (result.reasoning, result.text, result.tool_calls) == ("Hm.", "No", ())


def test_thinking_false_is_accepted_for_non_reasoning_model():
    assert (
        RealTemplateModel("LFM2.5-Instruct", "No").generate_reply(None, thinking=False).text == "No"
    )
