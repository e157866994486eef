"""Accumulates a server's response, and converts each choice to a `RawResult`."""

import dataclasses
import functools
import json
import re
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any, NamedTuple

from constrain.backends.openai import protocol
from constrain.backends.openai.constraint_serialization import WRAPPER_KEY, WrapperKind
from constrain.backends.openai.reasoning import ReasoningSplitter, select_answer_tokens
from constrain.backends.openai.schemas import remove_limits
from constrain.chat.messages import extract_message_text
from constrain.chat.reasoning import SplitOutput
from constrain.compiler.json_schema.outline import format_json
from constrain.constraints.base import Constraint
from constrain.constraints.json_schema import JsonConstraint, json_schema
from constrain.constraints.reply import ReplySpec
from constrain.constraints.tools import ToolsConstraint
from constrain.decoding.options import Options
from constrain.decoding.timer import GenerationTimer
from constrain.engine.output_processor import OutputProcessor, RawResult, ToolCallIds, mark_failed
from constrain.errors import (
    BackEndFailed,
    ConstrainError,
    GenerationFailed,
    InvalidOutput,
    OutOfTokens,
    SpoiledValue,
)
from constrain.faithfulness.limit_messages import get_numeric_bounds
from constrain.faithfulness.resolution import Resolution
from constrain.matchers.base import RawToolCall
from constrain.matchers.segments.formats import ReplyFormat
from constrain.results import Chunk, FinishReason, Generation, Producer, Spoil, ToolCallDelta
from constrain.utils.json_lexer import iterate_leaves
from constrain.utils.json_pointer import format_pointer

_NORMAL_FINISH_REASONS = ("stop", "tool_calls")
_WORD = re.compile(r"[^\W_]{1,20}")


class ResponseExpectations(NamedTuple):
    """The properties of a request that are needed to validate its response."""

    wrapper_kind: WrapperKind = None
    resolution: Resolution | None = None
    previous_usage: protocol.Usage = protocol.Usage()
    """The token usage of the requests for answer resolution."""
    has_omitted_limits: bool = False
    stop_strings: tuple[str, ...] = ()
    unreported_token_limit: int | None = None
    """An output with this many tokens is truncated, regardless of the reported status."""
    prompt: Any = None
    can_truncate_prompt: bool = False
    model: str | None = None
    split_content: bool = False
    """Remove any reasoning from `content`."""

    @property
    def prompt_text(self) -> str:
        messages = self.prompt if isinstance(self.prompt, list) else [{"content": self.prompt}]
        return "\n".join(
            extract_message_text(message) for message in messages if isinstance(message, dict)
        )


@dataclass
class ChoiceAccumulator:
    """The accumulated content of one choice, with the reasoning separated from the answer."""

    splitter: ReasoningSplitter | None = None
    text_parts: list[str] = field(default_factory=list)
    reasoning_field_parts: list[str] = field(default_factory=list)
    inline_reasoning_parts: list[str] = field(default_factory=list)
    refusal: str = ""
    tokens: list[protocol.ResponseToken] = field(default_factory=list)
    calls: dict[int, protocol.ResponseFunction] = field(default_factory=dict)
    call_ids: ToolCallIds = field(default_factory=ToolCallIds)
    finish_reason: str | None = None
    extension: protocol.ConstrainExtension = field(default_factory=protocol.ConstrainExtension)

    @property
    def output(self) -> SplitOutput:
        reasoning = "".join(self.reasoning_field_parts or self.inline_reasoning_parts)
        answer = "".join(self.text_parts)
        if self.splitter is not None and not reasoning:
            reasoning, answer = self.splitter.split_streamed_answer(answer)
        return SplitOutput(reasoning if reasoning.strip() else "", answer)

    @property
    def answer_tokens(self) -> list[protocol.ResponseToken]:
        """The tokens after the reasoning. Empty unless the server sent logprobs."""
        return select_answer_tokens(self.tokens, self.output)

    @property
    def misplaced_answer(self) -> str:
        """The reasoning of a finished choice that has no answer and no end marker.

        A masked answer arrives there if the prompt opens a reasoning section and the mask applies
        from the first token.
        """
        reasoning, answer = self.output
        is_closed = self.splitter is not None and self.splitter.has_reasoning_ended
        return (
            reasoning.strip() if self.finish_reason == "stop" and not (answer or is_closed) else ""
        )

    def add_delta(self, choice: protocol.ResponseChoice) -> Chunk:
        """Append the content of `choice`, and return it as a `Chunk`."""
        message = choice.message
        if message.reasoning:
            self.reasoning_field_parts.append(message.reasoning)
        has_reasoning_field = bool(self.reasoning_field_parts)
        delta = SplitOutput("", message.content or choice.text)
        if self.splitter is not None:
            is_final = choice.finish_reason is not None
            delta = self.splitter.split_delta(delta.answer, is_final, has_reasoning_field)
        self.text_parts.append(delta.answer)
        self.inline_reasoning_parts.append(delta.reasoning)
        self.tokens += choice.tokens or ()
        self.refusal += message.refusal
        if choice.finish_reason is not None:
            self.finish_reason = choice.finish_reason
            self.extension = choice.constrain
        deltas = tuple(map(self._add_call, message.tool_calls))
        reasoning = message.reasoning if has_reasoning_field else delta.reasoning
        return Chunk(delta.answer, (), None, reasoning, None, deltas)

    def _add_call(self, call: protocol.ResponseToolCall) -> ToolCallDelta:
        index = len(self.calls) if call.index is None else call.index
        function = call.function
        if index in self.calls:
            self.calls[index].arguments += function.arguments
            return ToolCallDelta(index, None, None, function.arguments)
        self.calls[index] = function.model_copy()
        if call.id:
            self.call_ids[index] = call.id
        return ToolCallDelta(index, self.call_ids[index], function.name, function.arguments)


class ResponseAccumulator:
    """Collects the chunks of one response, and validates them against a constraint."""

    def __init__(
        self, constraint: Constraint, options: Options, expectations: ResponseExpectations
    ) -> None:
        self._constraint = constraint
        self._processor = OutputProcessor(
            ReplySpec.from_constraint(constraint, ReplyFormat()),
            options.on_spoiled,
            options,
            expectations.model or "",
        )
        self._expectations = expectations
        self.previous_usage = expectations.previous_usage
        self.has_scalar_wrapper = expectations.wrapper_kind is not None
        self._can_truncate_prompt = expectations.can_truncate_prompt
        self._choices: dict[int, ChoiceAccumulator] = {}
        self._model = ""
        self._usage = protocol.Usage()
        self._timer = GenerationTimer()

    def add_chunk(self, response_chunk: protocol.ResponseChunk) -> list[Chunk]:
        """Accumulate `response_chunk`, and return the new content of each of its choices."""
        self._model = response_chunk.model or self._model
        self._can_truncate_prompt |= response_chunk.system_fingerprint == "fp_ollama"
        self._usage = response_chunk.usage or self._usage
        self._timer.record_token()
        for choice in response_chunk.choices:
            if choice.index not in self._choices:
                self._choices[choice.index] = ChoiceAccumulator(self._create_splitter())
        return [self._choices[choice.index].add_delta(choice) for choice in response_chunk.choices]

    def _create_splitter(self) -> ReasoningSplitter | None:
        if not self._expectations.split_content:
            return None
        constraint = self._constraint
        if isinstance(constraint, ToolsConstraint):
            constraint = constraint.answer_constraint
        is_json = constraint.is_json or self.has_scalar_wrapper
        return ReasoningSplitter(
            None if is_json or constraint.is_unconstrained else constraint, is_json
        )

    def convert_server_error(self, error_body: object) -> ConstrainError | None:
        """Convert a constrain server's `error_body` to the error that a local call would raise.

        Return None for any other error.
        """
        code = error_body.get("code") if isinstance(error_body, dict) else None
        if not isinstance(error_body, dict) or code not in ("spoiled_value", "generation_failed"):
            return None
        if "constrain" not in error_body:
            return GenerationFailed(str(error_body.get("message")))
        extension = error_body["constrain"]
        choice = {"message": extension["message"], "finish_reason": "stop", "constrain": extension}
        self._choices.clear()
        self.add_chunk(protocol.parse_response_chunk({"choices": [choice]}))
        try:
            self.get_results()
        except InvalidOutput as error:
            return error
        return GenerationFailed(str(error_body.get("message")))

    def get_results(self) -> dict[int, Generation]:
        """Return the generations by choice index. Raise if any of them is invalid."""
        if not self._choices:
            raise BackEndFailed("the server's response contains no choices")
        return {
            index: self._processor.process(self._create_raw_result(self._choices[index]))
            for index in sorted(self._choices)
        }

    def create_failure(self, error: Exception) -> Generation:
        first_choice = next(iter(self._choices.values()), ChoiceAccumulator())
        return mark_failed(self._create_raw_result(first_choice).generation, error)

    @property
    def answer_tokens(self) -> list[protocol.ResponseToken]:
        """The `answer_tokens` of the first choice."""
        return next(iter(self._choices.values()), ChoiceAccumulator()).answer_tokens

    def _has_reached_token_limit(self, choice: ChoiceAccumulator) -> bool:
        token_limit = self._expectations.unreported_token_limit
        is_exhausted = token_limit is not None and self._usage.generated_token_count >= token_limit
        return is_exhausted or choice.finish_reason == "length"

    def _create_generation(self, choice: ChoiceAccumulator) -> Generation:
        has_reached_token_limit = self._has_reached_token_limit(choice)
        resolution = self._expectations.resolution
        token_counts: dict[str, Any] = dict(self._usage.add(self.previous_usage))
        reasoning, answer = choice.output
        return Generation(
            text=answer,
            finish_reason=FinishReason.MAX_TOKENS
            if has_reached_token_limit
            else FinishReason.EOS_TOKEN,
            closed=choice.extension.closed,
            overruled=choice.extension.overruled,
            free_answer=resolution.free_answer if resolution else choice.extension.free_answer,
            spoils=tuple(distortion.to_distortion() for distortion in choice.extension.spoils),
            reasoning=reasoning or None,
            producer=Producer(self._model),
            timings=self._timer.get_timings(),
            **token_counts,
        )

    def _create_raw_result(self, choice: ChoiceAccumulator) -> RawResult:
        generation = self._create_generation(choice)
        backend_error = None
        try:
            self._validate_finish_reason(choice, generation)
            self._validate_prompt_token_count()
            if not choice.calls:
                generation = self._extract_answer(choice, generation)
                text = generation.text
                if stop := next(
                    (stop for stop in self._expectations.stop_strings if stop in text), None
                ):
                    raise GenerationFailed(
                        f"the stop string {stop!r} would truncate the output; remove it from stop",
                        text,
                    )
        except ConstrainError as error:
            backend_error = error
        calls = {
            index: RawToolCall(function.name, (function.arguments or "{}").encode())
            for index, function in choice.calls.items()
        }
        find_limit_violation = functools.partial(self._find_limit_violation, generation)
        return RawResult(
            generation,
            backend_error,
            calls,
            choice.call_ids,
            self._add_distortions,
            find_limit_violation,
        )

    def _extract_answer(self, choice: ChoiceAccumulator, generation: Generation) -> Generation:
        """Move the answer out of the reasoning or the scalar wrapper, if it arrived there."""
        text, reasoning = generation.text, generation.reasoning
        if (answer := choice.misplaced_answer) and self._is_masked_output(answer):
            text, reasoning = answer, None
        text = _unwrap_answer(text, self._expectations.wrapper_kind)
        return dataclasses.replace(generation, text=text, reasoning=reasoning)

    def _add_distortions(self, generation: Generation) -> Generation:
        resolution = self._expectations.resolution
        if resolution and (
            distortion := resolution.find_distortion(self._constraint, generation.text)
        ):
            return dataclasses.replace(generation, spoils=(*generation.spoils, distortion))
        return generation

    def _is_masked_output(self, text: str) -> bool:
        """Return True if the server can have generated `text` under the constraint's mask."""
        constraint = self._constraint
        if constraint.is_unconstrained or isinstance(constraint, ToolsConstraint):
            return False
        if constraint.is_json or self.has_scalar_wrapper:
            return True
        return constraint.is_valid(text)

    def _validate_prompt_token_count(self) -> None:
        """Raise `GenerationFailed` if the server truncated the prompt.

        Ollama does not report truncation, but a complete prompt has at least as many tokens as
        words.
        """
        word_count = (
            len(_WORD.findall(self._expectations.prompt_text)) if self._can_truncate_prompt else 0
        )
        if 0 < self._usage.input_token_count < word_count:
            raise GenerationFailed(
                f"the server read only {self._usage.input_token_count} tokens of a prompt of "
                f"{word_count} words; increase its context size, for example with "
                "OLLAMA_CONTEXT_LENGTH"
            )

    def _find_limit_violation(
        self, generation: Generation, constraint: Constraint, text: str, pointer_prefix: str
    ) -> SpoiledValue | None:
        """Return a `SpoiledValue` if `text` violates only limits that were not sent.

        A local mask would have distorted such a value. The server returns it undistorted.
        """
        if not self._expectations.has_omitted_limits or not isinstance(constraint, JsonConstraint):
            return None
        relaxed_constraint = json_schema(remove_limits(constraint.schema))
        if constraint.is_valid(text) or not relaxed_constraint.is_valid(text):
            return None
        leaves_by_pointer = {
            format_pointer(*leaf.path): leaf for leaf in iterate_leaves(text.encode())
        }
        distortions = []
        for pointer, reason in constraint.collect_validation_errors(
            json.loads(text), InvalidOutput("", text)
        ).items():
            leaf = leaves_by_pointer.get(pointer)
            is_number = leaf is not None and type(leaf.value) in (int, float)
            unconstrained_value = (
                Decimal(str(leaf.value)) if leaf and is_number else leaf and leaf.value
            )
            bounds = (
                get_numeric_bounds(constraint.get_normalized_schemas(leaf.path))
                if leaf and is_number
                else ()
            )
            distortions.append(
                Spoil(pointer_prefix + pointer, unconstrained_value, None, reason, bounds)
            )
        return SpoiledValue(dataclasses.replace(generation, spoils=tuple(distortions)), distortions)

    def _validate_finish_reason(self, choice: ChoiceAccumulator, generation: Generation) -> None:
        """Raise if `choice` is a refusal, was interrupted, or is a truncated constrained output."""
        if choice.refusal:
            raise GenerationFailed(f"the model refused: {choice.refusal}", generation.text)
        if choice.finish_reason is None:
            raise BackEndFailed(
                "the server's response ended without a finish_reason", generation.text
            )
        if generation.closed or (
            choice.finish_reason in _NORMAL_FINISH_REASONS
            and not self._has_reached_token_limit(choice)
        ):
            return
        if not self._has_reached_token_limit(choice):
            reason = f"the server ended the output with finish_reason={choice.finish_reason!r}"
            raise GenerationFailed(reason, generation.text)
        # With tools, the truncated text may be a tool call that the server could not parse.
        if not self._constraint.is_unconstrained:
            reason = "the output is unfinished; increase max_tokens or the server's context size"
            raise OutOfTokens(
                reason, generation.text, dataclasses.replace(generation, error=reason)
            )


def _unwrap_answer(text: str, wrapper_kind: WrapperKind) -> str:
    """Return the answer inside the wrapper object. Raise `InvalidOutput` if there is none."""
    if wrapper_kind is None:
        return text
    try:
        value = json.loads(text)[WRAPPER_KEY]
    except ValueError, LookupError, TypeError:
        raise InvalidOutput(f"the server ignored the schema: {text!r:.200}", text) from None
    return value if wrapper_kind == "text" and isinstance(value, str) else format_json(value)
