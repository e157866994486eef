"""The `JobModel` for a remote server, which exposes neither its tokenizer nor its logits."""

import dataclasses
import itertools
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from constrain.api.jobs.base import (
    Confidence,
    JobModel,
    JobResult,
    RepetitionFinder,
    compute_confidences,
)
from constrain.backends import registry
from constrain.chat.escaping import strip_data_delimiters
from constrain.chat.messages import Message, extract_message_text
from constrain.compiler.json_schema.outline import format_json
from constrain.constraints.json_schema import JsonConstraint
from constrain.decoding.constrained_sampler import SampledToken
from constrain.engine.job_runner import Job
from constrain.results import FinishReason, Generation, Producer
from constrain.utils.partial_json import find_current_path, parse_partial_json

if TYPE_CHECKING:
    from constrain.backends.openai.output import RemoteOutput
    from constrain.backends.openai.request import RemoteRequest

_BYTES_PER_TOKEN = 3
"""Lower than the average for prose, so that the token count is rarely underestimated."""
_TOKENS_PER_MESSAGE = 8
_DEFAULT_CONTEXT_SIZE = 4096
"""Used if the server reports no context size. This is Ollama's default."""


class RemoteJobModel(JobModel):
    _request: RemoteRequest

    def __init__(
        self, llm: object, options: Mapping[str, Any], default_options: Mapping[str, Any]
    ) -> None:
        from constrain.backends.openai import server
        from constrain.backends.openai.dialects import DIALECTS
        from constrain.backends.openai.request import RemoteRequest

        # Only the constrain server supports `on_budget`, so `generate` closes the output locally.
        user_options, defaults = dict(options), dict(default_options)
        on_budget = user_options.pop("on_budget", defaults.pop("on_budget", None))
        self._can_close_output = on_budget == "close"
        client = registry.resolve_adapter_layers(llm)[-1].llm
        self._request = RemoteRequest(client, user_options, defaults)
        target = self._request.target
        model_list = server.fetch_model_list(target.require_sync_client())
        self.name = model_list.resolve_model(target.model)
        self.context_size = model_list.context_sizes.get(self.name) or _DEFAULT_CONTEXT_SIZE
        dialect = target.dialect or model_list.detect_dialect(self.name)
        self._has_reasoning_switch = DIALECTS[dialect].can_disable_reasoning
        self._request.producer = Producer(self.name)

    def count_tokens(self, messages: list[Message]) -> int:
        """Estimate the token count of `messages` from their size in bytes."""
        texts = (strip_data_delimiters(extract_message_text(message)) for message in messages)
        byte_counts = (len(text.encode(errors="replace")) for text in texts)
        return sum(
            byte_count // _BYTES_PER_TOKEN + _TOKENS_PER_MESSAGE for byte_count in byte_counts
        )

    def can_reason(self) -> bool:
        return self.options.thinking is not False

    def _can_disable_reasoning(self) -> bool:
        return self._has_reasoning_switch

    def validate_request(self, constraint: JsonConstraint, messages: list[Message]) -> None:
        self._create_output(constraint, messages).validate_request()

    def _create_output(
        self, constraint: JsonConstraint, messages: list[Message], **overrides: Any
    ) -> RemoteOutput:
        messages = [
            {**message, "content": strip_data_delimiters(extract_message_text(message))}
            for message in messages
        ]
        return self._request.create_output(constraint.strip_verbatim(), messages, **overrides)

    def generate(
        self,
        constraint: JsonConstraint,
        messages: list[Message],
        *,
        max_tokens: int | None = None,
        logits_processor: object = None,
        repetition_finder: RepetitionFinder | None = None,
        record_confidence: bool = False,
    ) -> Job[JobResult]:
        """Generate one output on the server.

        `logits_processor` is ignored, and a repetition is detected only after `max_tokens` has
        truncated the output.
        """
        added_fields = {"logprobs": True} if record_confidence else {}
        output = self._create_output(
            constraint, messages, max_tokens=max_tokens, added_fields=added_fields
        )
        generation = yield from output.run_as_job()
        if generation.finish_reason is FinishReason.MAX_TOKENS:
            limit = FinishReason.MAX_TOKENS if output.has_token_limit else FinishReason.TOKEN_LIMIT
            return self._close_truncated_output(generation, repetition_finder, limit)
        if generation.spoils:
            generation = dataclasses.replace(
                generation, error=None, finish_reason=FinishReason.EOS_TOKEN
            )
        return JobResult(
            generation,
            {}
            if generation.error
            else _compute_response_confidences(generation, output.answer_tokens),
        )

    def _close_truncated_output(
        self,
        generation: Generation,
        repetition_finder: RepetitionFinder | None,
        limit: FinishReason,
    ) -> JobResult:
        """Drop any repetition from `generation` and close its JSON, if `on_budget` is "close"."""
        answer = generation.text.encode(errors="replace")
        repetition = repetition_finder.find_in_answer(answer) if repetition_finder else None
        retained_prefix = answer[: repetition.start] if repetition else answer
        try:
            value = (
                parse_partial_json(retained_prefix.decode(errors="ignore"))
                if self._can_close_output
                else None
            )
        except ValueError:
            value = None
        if value is None:
            return JobResult(generation, exhausted_limit=limit)
        closed_generation = dataclasses.replace(
            generation, text=format_json(value), value=value, closed=True, error=None
        )
        if repetition is None:
            return JobResult(closed_generation, exhausted_limit=limit)
        return JobResult(
            closed_generation,
            repetition_paths=(find_current_path(retained_prefix)[: repetition.depth],),
        )


def _compute_response_confidences(
    generation: Generation, tokens: list[Any]
) -> dict[Any, Confidence]:
    """Return each value's confidence, or an empty dict if `tokens` do not contain the answer."""
    answer = generation.text.encode(errors="replace")
    pieces = [token.piece for token in tokens]
    answer_start = b"".join(pieces).rfind(answer)
    if answer_start < 0:
        return {}
    spans = itertools.pairwise(itertools.accumulate(map(len, pieces), initial=-answer_start))
    return dict(
        compute_confidences(
            answer,
            {
                span: SampledToken(token.logprob, b"")
                for span, token in zip(spans, tokens, strict=True)
            },
        )
    )
