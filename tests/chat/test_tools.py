import datetime
import functools
import json
import random
from typing import Annotated, Literal

import jsonschema
import pytest
from pydantic import BaseModel, Field, RootModel, field_validator

import constrain
from constrain.api.request import create_request
from support.model_families import (
    ADDED_TOKEN_TEXTS,
    CONTROL_TOKEN_TEXTS,
    ScriptedChatModel,
    decode_tokens,
)
from support.scripted_model import CHAT_MESSAGES, LENIENT_OPTIONS, NAME_SCHEMA


def weather(city: str, days: Annotated[int, Field(ge=1, le=7)] = 1) -> str:
    """Get the forecast.

    Args:
        city: Where.
    """


def add(a: int, b: int) -> int:
    """Add."""


TOOLS = constrain.tools([weather, add])
CALLS = [("weather", {"days": 2, "city": "Köln </tool_call>"}), ("add", {"a": 1, "b": 2})]
WEATHER_JSON, ADD_JSON = (json.dumps(arguments, ensure_ascii=False) for _, arguments in CALLS)
HARMONY_TURN_HEADER = "<|end|><|start|>assistant"


def format_json_call(name, arguments, key="arguments"):
    return f'{{"name": "{name}", "{key}": {arguments}}}'


def format_hermes_call(name, arguments):
    return f"<tool_call>\n{format_json_call(name, arguments)}\n</tool_call>"


TWO_CALL_SCRIPTS = {
    "hermes": (
        f"{format_hermes_call('weather', WEATHER_JSON)}\n{format_hermes_call('add', ADD_JSON)}"
    ),
    "llama3": (
        f"{format_json_call('weather', WEATHER_JSON, 'parameters')}\n"
        f"{format_json_call('add', ADD_JSON, 'parameters')}"
    ),
    "mistral": f"[TOOL_CALLS]weather[ARGS]{WEATHER_JSON}[TOOL_CALLS]add[ARGS]{ADD_JSON}",
    "mistral list": (
        f"[TOOL_CALLS][{format_json_call('weather', WEATHER_JSON)}, "
        f"{format_json_call('add', ADD_JSON)}]"
    ),
    "plain": f"{format_json_call('weather', WEATHER_JSON)}\n{format_json_call('add', ADD_JSON)}",
    "xml": f"{format_json_call('weather', WEATHER_JSON)}\n{format_json_call('add', ADD_JSON)}",
}


def generate_scripted_reply(script, tools=TOOLS, family="hermes", **options):
    return constrain.generate(
        ScriptedChatModel(family, script), tools, CHAT_MESSAGES, temperature=0, **options
    )


def get_calls(result):
    return [(call.name, call.arguments) for call in result.tool_calls]


@pytest.mark.parametrize("preamble", ["", "Let me see.\n"])
@pytest.mark.parametrize("family", TWO_CALL_SCRIPTS)
def test_calls_are_parsed_in_native_format(family, preamble):
    result = generate_scripted_reply(preamble + TWO_CALL_SCRIPTS[family], family=family)
    assert (get_calls(result), result.text, result.value) == (CALLS, preamble.strip(), None)
    assert result.tool_format == {"plain": "json", "xml": "json"}.get(family, family.split()[0])
    assert not result.overruled and len({call.id for call in result.tool_calls}) == 2


def test_harmony_parses_call_or_answer_after_reasoning():
    reasoning = f"{HARMONY_TURN_HEADER}<|channel|>analysis<|message|>Hm.{HARMONY_TURN_HEADER}"
    call = f"<|channel|>commentary to=functions.add <|constrain|>json<|message|>{ADD_JSON}"
    result = generate_scripted_reply(reasoning + call, family="harmony")
    assert (result.reasoning, get_calls(result), result.tool_format) == (
        "Hm.",
        CALLS[1:],
        "harmony",
    )
    assert (
        generate_scripted_reply(f"{reasoning}<|channel|>final<|message|>Hi", family="harmony").text
        == "Hi"
    )


def test_llama3_accepts_optional_python_tag():
    assert (
        get_calls(
            generate_scripted_reply("<|python_tag|>" + TWO_CALL_SCRIPTS["llama3"], family="llama3")
        )
        == CALLS
    )


def test_prompt_replaces_unknown_call_format_with_json():
    history = [*CHAT_MESSAGES, generate_scripted_reply(TWO_CALL_SCRIPTS["hermes"]).message]
    prompt = constrain.chat_prompt(ScriptedChatModel("xml"), history, tools=TOOLS)
    assert "<function=" not in prompt and format_json_call("add", ADD_JSON) in prompt


@pytest.mark.parametrize("family", TWO_CALL_SCRIPTS)
def test_stream_yields_call_index_name_and_argument_deltas(family):
    llm = ScriptedChatModel(family, "Wait. " + TWO_CALL_SCRIPTS[family])
    chunks = list(constrain.stream(llm, TOOLS, CHAT_MESSAGES, temperature=0))
    assert "".join(chunk.text for chunk in chunks) == "Wait."
    deltas = [delta for chunk in chunks for delta in chunk.tool_calls]
    for index, call in enumerate(chunks[-1].generation.tool_calls):
        first_delta, *other_deltas = [delta for delta in deltas if delta.index == index]
        assert (first_delta.id, first_delta.name) == (call.id, CALLS[index][0])
        assert other_deltas and not any(delta.id or delta.name for delta in other_deltas)
        assert (
            "".join(delta.arguments for delta in [first_delta, *other_deltas])
            == (WEATHER_JSON, ADD_JSON)[index]
        )


@pytest.mark.parametrize("text", ["No tool <to> call, é.\n", "A <tool", '{"a": 1}', ""])
@pytest.mark.parametrize("family", ["hermes", "plain"])
def test_reply_without_calls_is_unconstrained(family, text):
    chunks = list(
        constrain.stream(ScriptedChatModel(family, text), TOOLS, CHAT_MESSAGES, temperature=0)
    )
    result = chunks[-1].generation
    assert "".join(chunk.text for chunk in chunks) == result.value == text
    assert result.message == {"role": "assistant", "content": text}


def test_unconstrained_reply_is_truncated_at_max_tokens():
    result = generate_scripted_reply("q" * 50, max_tokens=9)
    assert (result.text, result.finish_reason, result.closed) == ("q" * 9, "max_tokens", False)


def test_choice_and_parallel_options_restrict_calls():
    def generate_call_names(script, **options):
        result = generate_scripted_reply(script, constrain.tools([weather, add], **options))
        return [call.name for call in result.tool_calls]

    assert generate_call_names(TWO_CALL_SCRIPTS["hermes"], parallel=False) == ["weather"]
    assert generate_call_names(TWO_CALL_SCRIPTS["hermes"], choice="required") == ["weather", "add"]
    assert generate_call_names(TWO_CALL_SCRIPTS["hermes"], choice="add") == ["add"]
    assert len(generate_call_names("Hello", choice="required")) == 1
    no_call_result = generate_scripted_reply(
        TWO_CALL_SCRIPTS["hermes"], constrain.tools([weather], choice="none")
    )
    assert not no_call_result.tool_calls and "<tool_call>" not in no_call_result.text


@pytest.mark.parametrize("family", TWO_CALL_SCRIPTS)
def test_answer_constraint_allows_call_or_structured_answer(family, ignore_early_close):
    tools = constrain.tools([weather, add], answer=NAME_SCHEMA)
    assert get_calls(generate_scripted_reply(TWO_CALL_SCRIPTS[family], tools, family)) == CALLS
    assert generate_scripted_reply('{"name": "weather"}', tools, family).value == {
        "name": "weather"
    }
    prose_result = generate_scripted_reply("Hello", tools, family, max_tokens=60, **LENIENT_OPTIONS)
    assert prose_result.tool_calls or "name" in prose_result.value


def test_overruled_reports_tool_name_and_argument():
    with pytest.raises(constrain.SpoiledValue, match="writing 14") as exc_info:
        generate_scripted_reply(format_hermes_call("weather", '{"city": "Oslo", "days": 14}'))
    assert list(exc_info.value.overruled) == ["/tool_calls/0/arguments/days"]
    assert (
        "/tool_calls/0/name"
        in generate_scripted_reply(format_hermes_call("search", "{}")).overruled
    )


def test_call_is_completed_within_budget_or_raises():
    with pytest.warns(constrain.ClosedEarlyWarning):
        result = generate_scripted_reply(
            format_hermes_call("weather", f'{{"city": "{"q" * 99}"}}'),
            max_tokens=40,
            on_budget="close",
        )
    assert result.closed and result.tool_calls[0].arguments["city"].startswith("qqq")
    with pytest.raises(constrain.GenerationFailed, match="unfinished"):
        generate_scripted_reply(
            format_hermes_call("weather", f'{{"city": "{"q" * 99}"}}'), max_tokens=40
        )


def test_jump_forward_saves_forward_passes_and_preserves_calls():
    jump_forward_model, baseline_model = (
        ScriptedChatModel("hermes", TWO_CALL_SCRIPTS["hermes"]) for _ in range(2)
    )
    result = constrain.generate(jump_forward_model, TOOLS, CHAT_MESSAGES, temperature=0)
    baseline_result = constrain.generate(
        baseline_model, TOOLS, CHAT_MESSAGES, temperature=0, jump_forward=False
    )
    assert (
        get_calls(result) == get_calls(baseline_result)
        and jump_forward_model.forward_pass_count < baseline_model.forward_pass_count - 20
    )


VALIDATED_SCHEMA = {
    "properties": {
        "tags": {
            "type": "array",
            "items": {"enum": ["a", "b", "[ARGS]"]},
            "uniqueItems": True,
            "minItems": 2,
        },
        "n": {"type": "integer", "not": {"multipleOf": 2}},
    },
    "required": ["tags", "n"],
}


@pytest.mark.parametrize("family", [*TWO_CALL_SCRIPTS, "harmony", "opens", "leaves it"])
@pytest.mark.slow
def test_random_logits_produce_valid_calls(family, ignore_early_close):
    definitions = [{"name": "f", "parameters": VALIDATED_SCHEMA}, {"name": "ff"}, weather]
    schemas = {"f": VALIDATED_SCHEMA, "ff": {"maxProperties": 0}, "weather": {"required": ["city"]}}
    rng = random.Random(family)
    call_count = 0
    for seed in range(12):
        choice = rng.choice(["auto", "required", "f"])
        tools = constrain.tools(definitions, choice=choice, answer=rng.choice([None, NAME_SCHEMA]))
        max_tokens = rng.randrange(90, 120)
        stream = constrain.stream(
            ScriptedChatModel(family, None),
            tools,
            f"{seed}",
            max_tokens=max_tokens,
            seed=seed,
            **LENIENT_OPTIONS,
        )
        try:
            *_, last_chunk = chunks = list(stream)
        except constrain.GenerationFailed as error:
            assert family == "xml" and "cannot read" in str(error)
            continue
        result = last_chunk.generation
        assert "".join(chunk.text for chunk in chunks) == result.text
        assert result.tool_calls or choice == "auto"
        if isinstance(result.value, str):
            assert not any(
                tag in result.text
                for tag in CONTROL_TOKEN_TEXTS + ADDED_TOKEN_TEXTS[:2] * (family == "hermes")
            )
        for call in result.tool_calls:
            jsonschema.validate(call.arguments, schemas[call.name])
            call_count += 1
    assert call_count


class Booking(BaseModel):
    """Book a table."""

    title: str
    day: datetime.date

    @field_validator("title")
    @classmethod
    def _validate_title(cls, title):
        assert title.strip(), "it is blank"
        return title


def get_prompt_definition(tool):
    llm = ScriptedChatModel("hermes")
    prompt = constrain.chat_prompt(llm, CHAT_MESSAGES, tools=constrain.tools([tool]))
    return json.loads(prompt.removeprefix("<turn>tools ").partition("<turn>")[0])[0]["function"]


def test_function_definition_uses_signature_and_docstring():
    def f(
        schema: Annotated[str, "Which."], _mode: Literal["a"] = Field("a", description="How.")
    ): ...

    assert get_prompt_definition(weather)["description"] == "Get the forecast."
    assert get_prompt_definition(weather)["parameters"] == {
        "type": "object",
        "properties": {
            "city": {"type": "string", "description": "Where."},
            "days": {"type": "integer", "minimum": 1, "maximum": 7, "default": 1},
        },
        "required": ["city"],
    }
    properties = get_prompt_definition(f)["parameters"]["properties"]
    assert {name: schema["description"] for name, schema in properties.items()} == {
        "schema": "Which.",
        "_mode": "How.",
    }


def test_pydantic_model_tool_runs_validators():
    assert get_prompt_definition(Booking)["description"] == "Book a table."
    assert list(get_prompt_definition(Booking)["parameters"]["properties"]) == ["title", "day"]
    with pytest.raises(constrain.InvalidOutput, match=r"arguments of Booking.*blank"):
        generate_scripted_reply(
            format_hermes_call("Booking", '{"title": " ", "day": "2026-01-02"}'),
            constrain.tools([Booking]),
        )


class McpTool(BaseModel):
    name: str
    input_schema: dict = Field(alias="inputSchema")


@pytest.mark.parametrize(
    "definition",
    [
        {"type": "function", "function": {"name": "f", "parameters": NAME_SCHEMA}},
        {"type": "function", "name": "f", "parameters": NAME_SCHEMA, "strict": True},
        {"name": "f", "inputSchema": NAME_SCHEMA},
        {"name": "f", "input_schema": NAME_SCHEMA},
        McpTool(name="f", inputSchema=NAME_SCHEMA),
    ],
)
def test_openai_anthropic_and_mcp_definitions_are_normalized(definition):
    assert get_prompt_definition(definition) == {
        "name": "f",
        "description": "",
        "parameters": NAME_SCHEMA,
    }


def untyped(a): ...
def variadic(*a: int): ...
def opaque(a: ScriptedChatModel): ...
def dangling(a: Missing): ...  # noqa: F821


@pytest.mark.parametrize(
    ("definitions", "options", "expected_message"),
    [
        ([add, {"name": "add"}], {}, "two tools are named add"),
        ([], {}, "at least one"),
        (add, {}, "a list of tools"),
        ([untyped], {}, "untyped: parameter a has no type annotation"),
        ([variadic], {}, "a is variadic positional"),
        ([opaque], {}, "opaque: a parameter has no JSON Schema"),
        ([dangling], {}, "Missing"),
        ([lambda: 1], {}, "requires a name"),
        ([functools.partial(add, 1)], {}, "requires a name"),
        ([type("Ints", (RootModel[list[int]],), {})], {}, "must be an object"),
        ([{"name": "f", "parameters": {"type": "string"}}], {}, "of an object"),
        ([{"name": "f", "parameters": {"required": 1}}], {}, "the tool f: /required"),
        ([add], {"choice": "sum"}, "choice must be one of .*'add'"),
    ],
)
def test_tools_raises_on_invalid_definition(definitions, options, expected_message):
    with pytest.raises(constrain.InvalidConstraint, match=expected_message):
        constrain.tools(definitions, **options)


def test_logits_processor_and_returns_reject_tools():
    with pytest.raises(constrain.InvalidConstraint, match="chat template"):
        constrain.logits_processor(ScriptedChatModel("hermes"), TOOLS)
    with pytest.raises(constrain.InvalidConstraint, match="cannot return tool calls"):
        constrain.returns(ScriptedChatModel("hermes"), TOOLS)


class ProsePreferringModel(ScriptedChatModel):
    """A scripted model whose top token at the start of the answer begins prose, not a call."""

    def _compute_scripted_logits(self, tokens):
        logits = super()._compute_scripted_logits(tokens)
        is_at_answer_start = decode_tokens(tokens).endswith(
            "</think>" if "<think>" in self.script else "<go>"
        )
        logits[ord("I")] = logits.max() + 3 if is_at_answer_start else 0
        return logits


@pytest.mark.parametrize(("last_role", "is_called"), [("tool", False), ("user", True)])
def test_prose_top_token_after_tool_result_selects_answer(last_role, is_called):
    llm = ProsePreferringModel(
        "hermes", '<tool_call>\n{"name": "clock", "arguments": {}}\n</tool_call>'
    )
    tools = constrain.tools([{"name": "clock"}], answer=constrain.choice(["noon"]))
    call = {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "clock"}}]}
    messages = [*CHAT_MESSAGES, call, {"role": last_role, "tool_call_id": "1", "content": "12:00"}]
    assert (
        bool(constrain.generate(llm, tools, messages, temperature=0, answer_first=False).tool_calls)
        == is_called
    )


@pytest.mark.parametrize(
    ("model_class", "results", "expected_tool"),
    [
        (ProsePreferringModel, ["12:00", "12:00"], "finish"),
        (ProsePreferringModel, ["12:00", "12:01"], "clock"),
        (ProsePreferringModel, ["12:00"], "clock"),
        (ScriptedChatModel, ["12:00", "12:00"], "clock"),
    ],
)
@pytest.mark.parametrize(
    ("family", "reasoning"),
    [("hermes", ""), ("opens", "<think>Hm.</think>"), ("leaves it", "<think>Hm.</think>")],
)
def test_required_choice_excludes_repeated_tool(
    family, reasoning, model_class, results, expected_tool
):
    llm = model_class(
        family, reasoning + '<tool_call>\n{"name": "clock", "arguments": {}}\n</tool_call>'
    )
    definitions = [{"name": "clock"}, {"name": "finish"}]
    tools = constrain.tools(definitions, choice="required", parallel=False)
    call = {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "clock"}}]}
    messages = list(CHAT_MESSAGES)
    for result in results:
        messages += [call, {"role": "tool", "tool_call_id": "1", "content": result}]
    result = constrain.generate(llm, tools, messages, temperature=0)
    assert result.tool_calls[0].name == expected_tool
    assert result.reasoning == ("Hm." if reasoning else None)


def truncate_tool_calls(script, retained_text, tools=TOOLS, family="hermes"):
    """Truncate `script` to `retained_text`, as a backend does for a stopping criterion."""
    output = create_request(ScriptedChatModel(family, script), {"temperature": 0}).create_output(
        tools, CHAT_MESSAGES
    )
    output.run()
    output.cursor.trim(
        output.cursor.data.index(retained_text.encode()) + len(retained_text.encode())
    )
    return output.get_result(constrain.FinishReason.STOP_SEQUENCE)


@pytest.mark.parametrize("suffix", ["", '\n<tool_call>\n{"name": "ad'])
def test_stop_before_later_parallel_call_raises(suffix):
    with pytest.raises(constrain.GenerationFailed, match="stop string"):
        truncate_tool_calls(
            TWO_CALL_SCRIPTS["hermes"],
            format_hermes_call("weather", WEATHER_JSON) + suffix,
        )


def test_stop_after_only_permitted_call_returns_call():
    script = format_hermes_call("weather", WEATHER_JSON)
    tools = constrain.tools([weather, add], parallel=False)
    result = truncate_tool_calls(script, script.removesuffix("\n</tool_call>"), tools)
    assert get_calls(result) == CALLS[:1]


def test_stop_after_closed_call_list_returns_all_calls():
    script = TWO_CALL_SCRIPTS["mistral list"]
    assert get_calls(truncate_tool_calls(script, script, family="mistral list")) == CALLS
