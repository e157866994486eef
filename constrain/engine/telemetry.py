"""Reporting of each finished output to the log, and to OpenTelemetry if the program uses it."""

import logging
import sys
import time
from typing import Any

from constrain.constraints.base import Constraint
from constrain.decoding.options import Options
from constrain.results import FinishReason, Generation, get_library_version

_logger = logging.getLogger("constrain")

_REPORTED_OPTIONS = (
    "max_tokens",
    "temperature",
    "top_k",
    "top_p",
    "frequency_penalty",
    "presence_penalty",
)
_FINISH_REASONS = {
    FinishReason.EOS_TOKEN: "stop",
    FinishReason.STOP_SEQUENCE: "stop",
    FinishReason.MAX_TOKENS: "length",
    FinishReason.TOKEN_LIMIT: "length",
}


def report_generation(
    generation: Generation,
    constraint: Constraint,
    options: Options | None,
    error: Exception | None = None,
    remote_model: str | None = None,
) -> None:
    """Log `generation` and record its span. Prompt and output text appear only in the DEBUG log."""
    _logger.debug(
        "%s wrote %d tokens in %.2f s (%s)\nprompt: %s\noutput: %s%s",
        generation.producer.model,
        generation.generated_token_count,
        generation.timings.total_seconds,
        generation.error or generation.finish_reason,
        generation.prompt,
        generation.text,
        "".join(f"\ncall: {call.name}({call.arguments})" for call in generation.tool_calls),
    )
    # A program that has not imported OpenTelemetry has no span exporter.
    if (trace := sys.modules.get("opentelemetry.trace")) is not None:
        attributes = _create_span_attributes(generation, constraint, options, remote_model)
        span_kind = trace.SpanKind.INTERNAL if remote_model is None else trace.SpanKind.CLIENT
        _record_span(trace, generation, attributes, span_kind, error)


def _create_span_attributes(
    generation: Generation,
    constraint: Constraint,
    options: Options | None,
    remote_model: str | None,
) -> dict[str, Any]:
    finish_reason = _FINISH_REASONS.get(generation.finish_reason, generation.finish_reason.value)
    attributes = {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": "constrain",
        "gen_ai.request.model": remote_model or generation.producer.model,
        "gen_ai.response.model": generation.producer.model or None,
        "gen_ai.request.seed": generation.seed,
        "gen_ai.output.type": "json" if constraint.is_json else "text",
        "gen_ai.response.finish_reasons": ["tool_call" if generation.tool_calls else finish_reason],
        "gen_ai.usage.input_tokens": generation.input_token_count,
        "gen_ai.usage.output_tokens": generation.generated_token_count,
    }
    # A remote server applies its own defaults, so report only the explicit options.
    explicit_names = (
        options.model_fields_set if options and remote_model is not None else _REPORTED_OPTIONS
    )
    reported_names = (name for name in _REPORTED_OPTIONS if name in explicit_names)
    attributes |= {
        f"gen_ai.request.{name}": getattr(options, name, None) for name in reported_names
    }
    return {name: value for name, value in attributes.items() if value is not None}


def _record_span(
    trace: Any,
    generation: Generation,
    attributes: dict[str, Any],
    span_kind: Any,
    error: Exception | None,
) -> None:
    """Record the span retroactively, because any waiting thread may have decoded the output."""
    end_time = time.time_ns()
    span = trace.get_tracer("constrain", get_library_version()).start_span(
        f"chat {attributes['gen_ai.request.model']}",
        kind=span_kind,
        attributes=attributes,
        start_time=end_time - round(generation.timings.total_seconds * 1e9),
    )
    if error is not None:
        # Omit the error message, which may quote the output.
        span.set_attribute("error.type", type(error).__name__)
        span.set_status(trace.StatusCode.ERROR)
    span.end(end_time)
