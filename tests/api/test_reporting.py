"""Observability: the recorded prompt, log messages and OpenTelemetry spans."""

import logging
from typing import Annotated

import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from pydantic import Field

import constrain
from constrain.testing import FakeModel
from support.scripted_model import CHAT_MESSAGES

BOUNDED_INT = Annotated[int, Field(le=100)]


def test_generation_records_rendered_prompt(llama):
    result = constrain.generate(llama, constrain.choice(["a"]), CHAT_MESSAGES, answer_first=False)
    assert result.prompt == constrain.chat_prompt(llama, CHAT_MESSAGES)
    with constrain.activate(llama, constrain.choice(["a"])) as activation:
        llama("Go on.")
    assert activation.results[0].prompt == "Go on."


def test_user_text_is_logged_only_at_debug_level(caplog):
    generate_number = constrain.returns(FakeModel([2501, 42]), BOUNDED_INT)(lambda: "A secret: 42.")
    with caplog.at_level(logging.DEBUG, logger="constrain"):
        assert generate_number() == 42
    debug_messages = [
        record.getMessage() for record in caplog.records if record.levelno == logging.DEBUG
    ]
    other_messages = [
        record.getMessage() for record in caplog.records if record.levelno > logging.DEBUG
    ]
    assert len(debug_messages) == 2 and all("A secret" in message for message in debug_messages)
    assert other_messages == ["retrying after SpoiledValue (1 of 2)"]


@pytest.mark.usefixtures("cache")
def test_conversions_and_loads_are_logged(tiny_model_directory, caplog):
    with caplog.at_level(logging.INFO, logger="constrain"):
        constrain.load(tiny_model_directory)
    messages = [record.getMessage() for record in caplog.records if record.name == "constrain"]
    assert [message.split()[0] for message in messages] == ["converting", "loading"]


async def test_generation_span_is_child_of_caller_span(monkeypatch):
    exporter = InMemorySpanExporter()
    provider = TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr(trace, "get_tracer_provider", lambda: provider)
    model = FakeModel([42, 2501])
    with provider.get_tracer("app").start_as_current_span("request"):
        result = await constrain.agenerate(model, BOUNDED_INT, "A secret", temperature=0)
        with pytest.raises(constrain.SpoiledValue):
            constrain.generate(model, BOUNDED_INT, "A secret")
    success_span, error_span, request_span = exporter.get_finished_spans()
    assert success_span.parent.span_id == error_span.parent.span_id == request_span.context.span_id
    assert success_span.name == "chat fake" and success_span.start_time < success_span.end_time
    assert success_span.attributes["gen_ai.usage.input_tokens"] == result.input_token_count
    assert success_span.attributes["gen_ai.request.temperature"] == 0
    assert success_span.attributes["gen_ai.response.finish_reasons"] == ("stop",)
    assert success_span.status.is_ok and error_span.attributes["error.type"] == "SpoiledValue"
    assert "secret" not in success_span.to_json() + error_span.to_json()
