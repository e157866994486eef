"""Tests that tool call arguments match the function's signature in every call format."""

import datetime
import enum
import json

import pytest
from llama_index.core.agent.workflow import FunctionAgent, ToolCallResult
from pydantic import Field

import constrain
from constrain.testing import FakeModel, call
from constrain_llama_index import structured
from support import real_templates


class Room(enum.Enum):
    SINGLE = "single"


def book(room: Room, day: datetime.date, nights: int = Field(default=2)) -> str:
    """Book a room."""
    return f"{room.name} from {day:%A} for {nights}"


JSON_ARGUMENTS = {"room": "single", "day": "2024-02-29"}


def test_arguments_use_function_types_and_defaults():
    result = constrain.generate(
        FakeModel([call(book, **JSON_ARGUMENTS)]), constrain.tools([book]), "Go."
    )
    assert book(**result.tool_calls[0].arguments) == "SINGLE from Thursday for 2"
    assert json.loads(result.message["tool_calls"][0]["function"]["arguments"]) == JSON_ARGUMENTS
    assert result.to_dict()["tool_calls"][0]["arguments"] == JSON_ARGUMENTS


@pytest.mark.parametrize("streaming", [False, True])
async def test_agent_arguments_use_function_types_and_defaults(streaming):
    llm = structured(FakeModel([call(book, **JSON_ARGUMENTS), "Done."]))
    handler = FunctionAgent(tools=[book], llm=llm, streaming=streaming).run("Go.")
    events = [event async for event in handler.stream_events() if isinstance(event, ToolCallResult)]
    await handler
    assert [event.tool_output.content for event in events] == ["SINGLE from Thursday for 2"]


def create_template_model(monkeypatch, name, call_template, script):
    template = (
        "{{ tools | tojson if tools }}{% for m in messages %}<|{{ m.role }}|>{{ m.content or '' }}"
        f"{{% for c in m.tool_calls or () %}}{call_template}{{% endfor %}}<end>"
        "{% endfor %}<|assistant|>"
    )
    monkeypatch.setattr(real_templates, "read_template", lambda _: template)
    return real_templates.RealTemplateModel(name, script)


KEYWORD_CALL_TEMPLATE = (
    "{{ c.function.name }}({% for key, value in c.function.arguments.items() %}"
    "{{ key }}={{ value | tojson }}{{ ', ' if not loop.last }}{% endfor %})"
)
CALL_TEXT = 'book(room="single", day="2024-02-29")'


@pytest.mark.parametrize(
    ("script", "call_count"), [(f"[{CALL_TEXT}, {CALL_TEXT}]", 2), ("[booked] it.", 0)]
)
def test_untagged_call_list_is_parsed(monkeypatch, script, call_count):
    result = create_template_model(
        monkeypatch, "list", f"[{KEYWORD_CALL_TEMPLATE}]", script
    ).generate_reply(constrain.tools([book]))
    assert [tool_call.json_arguments for tool_call in result.tool_calls] == [
        JSON_ARGUMENTS
    ] * call_count
    assert result.text == ("" if call_count else script)


def test_untagged_call_in_unknown_format_raises(monkeypatch):
    model = create_template_model(
        monkeypatch, "word", f"INVOKE: {KEYWORD_CALL_TEMPLATE}", f"INVOKE: {CALL_TEXT}"
    )
    with pytest.raises(constrain.GenerationFailed, match="INVOKE:"):
        model.generate_reply(constrain.tools([book]))
